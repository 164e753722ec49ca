DEFAULTS = {
    "server": {"host": "localhost", "port": 8000, "keep_alive": True},
    "job_queue": {"retries": 3},
}


def merge(settings, overrides):
    for section, values in overrides.items():
        for key, value in values.items():
            settings[section][key] = value or settings[section][key]
    return settings


def load(file_values):
    return merge(dict(DEFAULTS), file_values)
