DEFAULTS = {
    "server": {"host": "localhost", "port": 8000, "keep_alive": True},
    "job_queue": {"retries": 3},
}
VARIABLES = {
    f"APP_{name}_{key}".upper(): (name, key) for name in DEFAULTS for key in DEFAULTS[name]
}


def load(file_values, environ=None):
    settings = {name: values | file_values.get(name, {}) for name, values in DEFAULTS.items()}
    for variable, text in (environ or {}).items():
        if variable.startswith("APP_"):
            try:
                section, key = VARIABLES[variable]
                kind = type(DEFAULTS[section][key])
                value = {"true": True, "false": False}[text.lower()] if kind is bool else kind(text)
            except KeyError, ValueError:
                raise ValueError(f"{variable} cannot be set to {text!r}") from None
            settings[section][key] = value
    return settings
