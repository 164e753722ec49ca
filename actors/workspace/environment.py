"""Builds the environment of a workspace's commands: variables, sandbox policy and symlinks to granted files."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from shipfold.actors.host_config import SandboxSettings
from shipfold.actors.sandbox import toolchains
from shipfold.actors.sandbox.network.allowlist import build_allowlist
from shipfold.actors.sandbox.policy import Policy, list_private_files
from shipfold.actors.sandbox.toolchain_layouts import list_applications
from shipfold.actors.workspace.installed_copies import find_installed_copies

# Commands inherit these variables, unless the value is a URL with credentials.
_INHERITED_VARIABLE = re.compile(
    r"LANG|LANGUAGE|LC_\w+|TZ|USER|LOGNAME|CC|CXX|(C|CXX|CPP|LD)FLAGS|PKG_CONFIG_PATH|(LD_)?LIBRARY_PATH|CPATH"
    r"|SDKROOT|DEVELOPER_DIR|JAVA_HOME|CONDA_PREFIX|(PYENV|RBENV)_VERSION|RUSTUP_(TOOLCHAIN|AUTO_INSTALL|DIST_SERVER)"
    r"|(?i:(https?|all|no)_proxy|npm_config_(registry|cafile|strict_ssl|(https_|no)?proxy))"
    r"|PIP_((EXTRA_)?INDEX_URL|NO_INDEX|TRUSTED_HOST|(DEFAULT_)?TIMEOUT|RETRIES)"
    r"|UV_((EXTRA_)?INDEX(_URL)?|DEFAULT_INDEX|NATIVE_TLS|SYSTEM_CERTS|OFFLINE|HTTP_TIMEOUT|PYTHON_INSTALL_MIRROR)"
    r"|GO(PROXY|PRIVATE|NOPROXY|NOSUMDB|SUMDB|FLAGS|TOOLCHAIN|INSECURE)|CGO_\w+|YARN_(NPM_)?REGISTRY(_SERVER)?"
    r"|COREPACK_(NPM_REGISTRY|ENABLE_\w+)|CARGO_(HTTP_(PROXY|TIMEOUT)|NET_\w+|REGISTRIES_\w+_INDEX)"
)
# Commands inherit these variables, and can read the paths in their values.
_PATH_VARIABLES = (
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "PIP_CERT"),
    *("GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO", "NIX_SSL_CERT_FILE", "PIP_FIND_LINKS", "UV_FIND_LINKS", "GOROOT"),
    "PLAYWRIGHT_BROWSERS_PATH",
)
# Relative to the user's home directory.
INSTALLER_CONFIG_FILES = (
    *(".config/pip/pip.conf", ".pip/pip.conf", ".config/uv/uv.toml", ".npmrc", ".yarnrc", ".yarnrc.yml"),
    *(".cargo/config.toml", ".config/go/env", ".m2/settings.xml", ".tool-versions", ".config/mise/config.toml"),
    "Library/Application Support/pip/pip.conf",
)
CONFIG_DIRECTORY = Path("/etc")
ADD_ON_DIRECTORY = Path("/opt")

_URL_CREDENTIALS = re.compile(r"://[^/\s]*@|://\S*\?\S*=")
_CREDENTIAL = re.compile(rf"{_URL_CREDENTIALS.pattern}|token|passw|passphrase|auth|secret|key\b", re.IGNORECASE)
_SITECUSTOMIZE_DIRECTORY = Path(__file__).resolve().parent / "site"


@dataclass(frozen=True)
class WorkspacePaths:
    """The directories of one workspace."""

    work_tree: Path
    home_directory: Path
    temp_directory: Path
    cache_directory: Path
    user_checkout: Path | None  # None if the repository is not on this host.


def build_workspace_paths(repo: str, directory: Path, shared_cache: Path | None = None) -> WorkspacePaths:
    """Return the paths of the workspace in `directory`, for the repository with the path or URL `repo`."""
    user_checkout = Path(repo) if os.path.isabs(repo) and os.path.isdir(repo) else None
    cache_directory = shared_cache or directory / "cache"
    return WorkspacePaths(
        directory / "tree", directory / "home", directory / "tmp", cache_directory, user_checkout
    )


def list_withheld_variables(settings: SandboxSettings) -> list[str]:
    """Return the variables that commands would inherit if their values did not contain credentials."""
    return [
        name
        for name, value in os.environ.items()
        if _INHERITED_VARIABLE.fullmatch(name) and _URL_CREDENTIALS.search(value) and name not in settings.env
    ]


def contains_credentials(file: Path) -> bool:
    """Return whether the text of `file` appears to contain a credential. Return False if it is unreadable."""
    with suppress(OSError):
        return bool(_CREDENTIAL.search(file.read_text(errors="replace")))
    return False


def build_variables(settings: SandboxSettings, paths: WorkspacePaths) -> dict[str, str]:
    """Return the environment variables of commands in the workspace at `paths`."""
    withheld_names = list_withheld_variables(settings)
    variables = {
        name: value
        for name, value in os.environ.items()
        if (_INHERITED_VARIABLE.fullmatch(name) or name in _PATH_VARIABLES) and name not in withheld_names
    }
    cache_directory = paths.cache_directory
    fixed_variables: dict[str, object] = {
        "PATH": os.pathsep.join(map(str, (paths.work_tree / ".venv/bin", *_map_search_path(paths)))),
        "HOME": paths.home_directory,
        "TMPDIR": paths.temp_directory,
        "XDG_CACHE_HOME": cache_directory,
        "PIP_CACHE_DIR": cache_directory / "pip",
        "PIP_DISABLE_PIP_VERSION_CHECK": 1,
        "UV_CACHE_DIR": cache_directory / "uv",
        "UV_LINK_MODE": "copy",  # With hard links, an edit in a venv would modify the cache.
        "POETRY_VIRTUALENVS_IN_PROJECT": "true",
        "npm_config_cache": cache_directory / "npm",
        "npm_config_logs_max": 0,
        "npm_config_update_notifier": "false",
        "GOCACHE": cache_directory / "go-build",
        "GOMODCACHE": cache_directory / "go-mod",
        "CI": "true",
        "PAGER": "cat",
        "GIT_TERMINAL_PROMPT": 0,
        **toolchains.find_version_managers(),
    }
    variables |= {name: str(value) for name, value in fixed_variables.items()}
    variables |= {name: os.environ[name] for name in settings.env if name in os.environ}
    variables["JAVA_TOOL_OPTIONS"] = _build_jvm_options(paths, variables.get("JAVA_TOOL_OPTIONS", ""))
    if paths.user_checkout:
        python_path = (str(_SITECUSTOMIZE_DIRECTORY), variables.get("PYTHONPATH"))
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, python_path))
        variables["SHIPFOLD_CHECKOUT"] = str(paths.user_checkout)
        variables["SHIPFOLD_TREE"] = str(paths.work_tree)
    return variables


def _build_jvm_options(paths: WorkspacePaths, granted_options: str) -> str:
    """Return the options that give a JVM the private directories, followed by `granted_options`.

    A JVM ignores $HOME and $TMPDIR: it takes `user.home` from the user database, and `java.io.tmpdir` is /tmp.
    """
    options = [f"-Duser.home={paths.home_directory}", f"-Djava.io.tmpdir={paths.temp_directory}"]
    return f"{shlex.join(options)} {granted_options}".rstrip()


def build_policy(
    settings: SandboxSettings, paths: WorkspacePaths, shipfold_home: Path, *extra_read_paths: Path
) -> Policy:
    """Return the sandbox policy of commands in the workspace at `paths`."""
    user_checkout = paths.user_checkout
    read_paths = (
        *toolchains.SYSTEM_PATHS,
        *_list_toolchain_paths(paths),
        *toolchains.find_version_managers().values(),
        _SITECUSTOMIZE_DIRECTORY,
        *_list_installer_config_files(),
        *_list_variable_paths(),
        *resolve_granted_paths(settings.read, user_checkout),
        *extra_read_paths,
    )
    return Policy(
        read_paths=read_paths,
        write_paths=(
            paths.work_tree,
            paths.home_directory,
            paths.temp_directory,
            paths.cache_directory,
            *resolve_granted_paths(settings.write, user_checkout),
        ),
        hidden_paths=_list_hidden_paths(shipfold_home, user_checkout),
        network=settings.network,
        allowed_addresses=build_allowlist(settings),
        temp_directory=paths.temp_directory,
        installed_copies=find_installed_copies(read_paths, user_checkout) if user_checkout else (),
    )


def list_host_inputs(settings: SandboxSettings, paths: WorkspacePaths) -> Iterator[str]:
    """Yield the setup inputs that are outside the project: variables, and the mtimes of toolchains and grants.

    Installing a program changes the mtime of its directory on PATH.
    """
    for name, value in sorted(build_variables(settings, paths).items()):
        yield f"{name}={value}"
    granted_paths = resolve_granted_paths(settings.read, paths.user_checkout)
    for path in (*toolchains.get_search_path(), *_list_installer_config_files(), *granted_paths):
        with suppress(OSError):
            yield f"{path} {os.stat(path).st_mtime_ns}"


def resolve_granted_paths(grants: Iterable[str], user_checkout: Path | None) -> list[Path]:
    """Return `grants` as absolute paths. A relative one is in `user_checkout`, and is dropped if that is None."""
    paths = [Path(os.path.expanduser(grant)) for grant in grants]
    if user_checkout:
        paths = [user_checkout / path for path in paths]
    return [Path(os.path.normpath(path)) for path in paths if path.is_absolute()]


def list_symlinks(settings: SandboxSettings, paths: WorkspacePaths) -> dict[Path, Path]:
    """Return the target of each symlink to create, so that programs find granted files at their usual paths."""
    directory_pairs = ((paths.user_checkout, paths.work_tree), (Path.home(), paths.home_directory))
    granted_paths = resolve_granted_paths((*settings.read, *settings.write), paths.user_checkout)
    symlinks = {}
    for target in (*_list_installer_config_files(), *granted_paths):
        for user_directory, workspace_directory in directory_pairs:
            if user_directory and user_directory in target.parents and os.path.exists(target):
                symlinks[workspace_directory / target.relative_to(user_directory)] = target
                break
    for name in ("registry", "git"):  # Cargo has no variable that moves only its cache.
        symlinks[paths.home_directory / ".cargo" / name] = paths.cache_directory / f"cargo-{name}"
    return symlinks


def _list_installer_config_files() -> list[Path]:
    """Return the user's installer config files that contain no credentials."""
    files = [Path.home() / name for name in INSTALLER_CONFIG_FILES]
    return [file for file in files if os.path.isfile(file) and not contains_credentials(file)]


def _list_variable_paths() -> list[Path]:
    """Return the absolute paths in the values of `_PATH_VARIABLES`."""
    values = " ".join(os.environ.get(name, "") for name in _PATH_VARIABLES)
    return [Path(value) for value in re.split(r"[:\s,]", values) if os.path.isabs(value)]


def _list_toolchain_paths(paths: WorkspacePaths) -> list[Path]:
    """Return the paths that programs on PATH require. In the user's checkout, only virtual environments count."""
    required_paths: list[Path] = []
    for directory in _map_search_path(paths):
        if directory.is_absolute() and not directory.is_relative_to(paths.work_tree):
            required_paths += toolchains.find_required_paths(directory)
    return [path for path in required_paths if not _is_project_path(path, paths.user_checkout)]


def _list_hidden_paths(shipfold_home: Path, user_checkout: Path | None) -> tuple[Path, ...]:
    """Return the paths that commands cannot read, even if an ancestor is readable."""
    config_path = Path(os.environ.get("SHIPFOLD_CONFIG") or platformdirs.user_config_path("shipfold"))
    hidden_paths = [Path.home(), shipfold_home, config_path]
    for name, value in os.environ.items():
        if name.startswith("NATS_") and value.startswith("/"):  # A credentials or key file.
            hidden_paths.append(Path(value))
    if user_checkout:
        hidden_paths.append(user_checkout)
    return (*hidden_paths, *list_private_files(CONFIG_DIRECTORY), *list_applications(ADD_ON_DIRECTORY))


def _map_search_path(paths: WorkspacePaths) -> Iterator[Path]:
    """Yield the directories on PATH, with each project directory mapped from the checkout to the work tree."""
    for directory in toolchains.get_search_path():
        if paths.user_checkout and _is_project_path(directory, paths.user_checkout):
            yield paths.work_tree / directory.relative_to(paths.user_checkout)
        else:
            yield directory


def _is_project_path(path: Path, user_checkout: Path | None) -> bool:
    """Return whether `path` is in `user_checkout` and outside every venv and conda environment there."""
    if not (user_checkout and path.is_relative_to(user_checkout)):
        return False
    directories = [directory for directory in (path, *path.parents) if directory.is_relative_to(user_checkout)]
    markers = ("pyvenv.cfg", "conda-meta")
    return not any(os.path.exists(directory / marker) for directory in directories for marker in markers)
