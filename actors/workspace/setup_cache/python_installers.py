"""The declared inputs of pip, uv and Poetry. Each function raises UndeclaredInputsError if there may be others."""

import os
import re
import tomllib
from collections.abc import Iterator
from typing import Any

from shipfold.actors.workspace.setup_cache.collector import (
    InputCollector,
    UndeclaredInputsError,
    require_known_options,
)

# Writes the dependencies in pyproject.toml to a requirements file, for a project that is not a package.
# It runs at each setup, so that a dependency which an agent adds is installed too.
EXPORT_DEPENDENCIES_COMMAND = (
    ".venv/bin/python -c \"import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; "
    "print(*project.get('dependencies', []), sep=chr(10))\" > .venv/dependencies.txt"
)
_EXPORTED_REQUIREMENTS_FILE = ".venv/dependencies.txt"

_PIP_FLAGS = {
    *("-q", "-qq", "--quiet", "-U", "--upgrade", "--pre", "--no-deps", "--no-cache-dir", "--no-input"),
    *("--require-hashes", "--prefer-binary", "--disable-pip-version-check"),
}
_PIP_VALUE_OPTIONS = {"--python", "--hash", "--only-binary", "--no-binary", "--trusted-host"}
_PIP_INDEX_OPTIONS = {"-i", "--index-url", "--extra-index-url", "-f", "--find-links"}
_SYNC_VALUE_OPTIONS = {"--extra", "--extras", "-E", "--group", "--with", "--without", "--only", "--python"}
_SYNC_FLAGS = {
    *("-q", "--quiet", "--frozen", "--locked", "--dev", "--no-dev", "--all-extras", "--all-groups"),
    *("-n", "--no-interaction", "--no-ansi", "--sync"),
}
_NO_PROJECT_FLAGS = {"--no-root", "--no-install-project"}
_REMOTE_REQUIREMENT = re.compile(
    r"[A-Za-z0-9][\w.-]*\s*(\[[\w,\s.-]*\])?\s*([<>=!~(;].*|@\s*(\w+\+)?(https?|ssh)://.*)?"
    r"|(\w+\+)?(https?|ssh)://.*"
)
_LOCAL_REFERENCE = re.compile(r"\bfile:|\{root:|@\s*[./]")
_LOCAL_SOURCE_KEYS = {"path", "sources", "workspace", "find-links", "index", "no-editable", "config-settings"}

# These backends make an editable install by pointing to the source directories.
_EDITABLE_BACKENDS = {
    *("setuptools.build_meta", "hatchling.build", "flit_core.buildapi", "poetry.core.masonry.api"),
    *("pdm.backend", "uv_build"),
}
_VCS_VERSION_PLUGINS = {"setuptools-scm", "hatch-vcs"}
_BUILD_REQUIREMENTS = {
    *("setuptools", "wheel", "hatchling", "flit-core", "poetry-core", "pdm-backend", "uv-build"),
    *_VCS_VERSION_PLUGINS,
}
_BUILD_SCRIPTS = ("setup.py", "pdm_build.py", "hatch_build.py", "hatch.toml")
# With one of these keys, an editable install runs the project's code, compiles it or copies its files.
_BUILD_HOOK_KEYS = {
    "setuptools": {"cmdclass", "ext-modules", "script-files", "data-files"},
    "hatch": {"hooks", "force-include", "shared-data", "shared-scripts", "dev-mode-exact", "extra-metadata"},
    "poetry": {"build", "reference"},
    "flit": {"external-data"},
    "pdm": {"custom-hook", "run-setuptools", "wheel-data", "editable-backend"},
    "uv": {"data"},
}


def collect_pip_inputs(collector: InputCollector, directory: str, arguments: list[str]) -> None:
    """Collect the inputs of `pip install` with `arguments`, run in `directory`."""
    _collect_requirements(collector, directory, directory, arguments, ())


def collect_sync_inputs(collector: InputCollector, directory: str, arguments: list[str]) -> None:
    """Collect the inputs of `uv sync` or `poetry install` with `arguments`, run in `directory`."""
    previous_arguments = ["", *arguments]
    options = [
        argument
        for previous_argument, argument in zip(previous_arguments, arguments, strict=False)
        if previous_argument not in _SYNC_VALUE_OPTIONS
    ]
    require_known_options(options, _SYNC_FLAGS | _SYNC_VALUE_OPTIONS | _NO_PROJECT_FLAGS)
    read_pyproject(collector, directory)
    if _NO_PROJECT_FLAGS.isdisjoint(options):
        _collect_editable_inputs(collector, directory)


def read_pyproject(collector: InputCollector, directory: str) -> dict[str, Any]:
    """Return the pyproject.toml in `directory`, which must exist and have no dependency on a local path."""
    text = collector.read_input(directory, "pyproject.toml")
    if text is None or collector.read_input(directory, "uv.toml") is not None:
        raise UndeclaredInputsError(f"{directory} has no pyproject.toml, or has a uv.toml")
    pyproject = tomllib.loads(text)
    tools = pyproject.get("tool", {})
    installer_keys = {key for name in ("uv", "poetry") for key, _ in _walk_table(tools.get(name))}
    if _LOCAL_REFERENCE.search(text) or installer_keys & _LOCAL_SOURCE_KEYS:
        raise UndeclaredInputsError(f"the project in {directory} may depend on a local path")
    return pyproject


def _collect_requirements(
    collector: InputCollector, cwd: str, file_directory: str, arguments: list[str], parent_files: tuple[str, ...]
) -> None:
    """Collect the inputs of pip `arguments` from a command, or from the last of the nested `parent_files`.

    pip resolves `-r` and `-c` against `file_directory`, and every other path against `cwd`.
    """
    tokens = iter([part for argument in arguments for part in _split_option(argument)])
    for token in tokens:
        if token in ("-r", "--requirement", "-c", "--constraint"):
            path = collector.resolve_path(file_directory, next(tokens, ""))
            _collect_requirements_file(collector, cwd, path, parent_files)
        elif token in ("-e", "--editable"):
            project_path = next(tokens, "").partition("[")[0]
            _collect_editable_inputs(collector, collector.resolve_path(cwd, project_path))
        elif token == "--group" and ":" not in next(tokens, ""):  # PATH:NAME would select another file.
            read_pyproject(collector, cwd)
        elif token in _PIP_INDEX_OPTIONS and next(tokens, "").startswith(("http://", "https://")):
            continue
        elif token in _PIP_VALUE_OPTIONS:
            next(tokens, "")
        elif _REMOTE_REQUIREMENT.fullmatch(token):
            collector.add_path(cwd, token)  # The name of an archive has the same syntax.
        elif token not in _PIP_FLAGS:
            raise UndeclaredInputsError(f"unknown pip argument or local requirement: {token}")


def _collect_requirements_file(
    collector: InputCollector, cwd: str, path: str, parent_files: tuple[str, ...]
) -> None:
    text = collector.read_input(".", path)
    if text is None and path == collector.resolve_path(cwd, _EXPORTED_REQUIREMENTS_FILE):
        read_pyproject(collector, cwd)
        return
    if text is None or path in parent_files:
        raise UndeclaredInputsError(f"the requirements file {path} is untracked or includes itself")
    for raw_line in text.replace("\\\n", " ").splitlines():
        line = re.sub(r"(^|\s)#.*", "", raw_line).strip()
        if not line:
            continue
        arguments = line.split() if line.startswith("-") else [line.partition(" --")[0].strip()]
        _collect_requirements(collector, cwd, os.path.dirname(path), arguments, (*parent_files, path))


def _collect_editable_inputs(collector: InputCollector, directory: str) -> None:
    """Collect the inputs of an editable install of the project in `directory`, which must be pure Python."""
    pyproject = read_pyproject(collector, directory)
    tools = pyproject.get("tool", {})
    build_system = pyproject.get("build-system", {})
    build_requirements = {
        re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")
        for requirement in build_system.get("requires", [])
    }
    if (
        build_system.get("build-backend", "setuptools.build_meta") not in _EDITABLE_BACKENDS
        or "backend-path" in build_system
        or not build_requirements <= _BUILD_REQUIREMENTS
    ):
        raise UndeclaredInputsError(f"the project in {directory} has an unknown build backend or plugin")

    has_script = any(collector.read_input(directory, name) is not None for name in _BUILD_SCRIPTS)
    has_setup_cfg = re.search(r"(?m)^\[(metadata|options)", collector.read_input(directory, "setup.cfg") or "")
    has_hook = any(
        key in keys for name, keys in _BUILD_HOOK_KEYS.items() for key, _ in _walk_table(tools.get(name))
    )
    if has_script or has_setup_cfg or has_hook:
        raise UndeclaredInputsError(f"the project in {directory} has a build script or hook")

    hatch_version = tools.get("hatch", {}).get("version", {})
    dynamic_fields = set(pyproject.get("project", {}).get("dynamic", []))
    if build_requirements & _VCS_VERSION_PLUGINS or ("path" in hatch_version and "source" not in hatch_version):
        dynamic_fields.discard("version")
    if dynamic_fields:
        raise UndeclaredInputsError(f"the project in {directory} has dynamic metadata: {sorted(dynamic_fields)}")

    # The backend reads the files that these tables name, such as the readme and the file with the version.
    for _, value in _walk_table([pyproject.get("project"), tools.get("poetry"), hatch_version]):
        if isinstance(value, str):
            collector.add_path(directory, value)
    collector.scope = "package_layout"


def _split_option(argument: str) -> list[str]:
    """Split `--option=value` into two arguments."""
    return argument.split("=", 1) if argument.startswith("--") else [argument]


def _walk_table(value: object, key: str = "") -> Iterator[tuple[str, object]]:
    """Yield `value` and every value nested in it, each with its key. An array element has the array's key."""
    yield key, value
    if isinstance(value, dict):
        for child_key, child in value.items():
            yield from _walk_table(child, child_key)
    elif isinstance(value, list):
        for child in value:
            yield from _walk_table(child, key)
