"""Finds the paths that the programs on PATH require, without exposing the rest of their parent directories."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from shipfold.actors.sandbox.toolchain_layouts import (
    BIN_DIRECTORY_NAMES,
    LIBRARY_DIRECTORY_NAMES,
    list_installation_paths,
)

SYSTEM_PATHS = tuple(
    map(
        Path,
        (
            *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/opt", "/sys"),
            *("/nix", "/gnu", "/snap", "/var/cache/fontconfig", "/etc/resolv.conf"),
            *("/System/Library", "/System/Volumes/Preboot", "/Library", "/Applications", "/private/var/select"),
            *("/private/var/db/timezone", "/private/var/db/dyld"),
        ),
    )
)

# The variable that names each version manager's directory, and its default relative to the home directory.
VERSION_MANAGER_DIRECTORIES = {
    "RUSTUP_HOME": ".rustup",
    "PYENV_ROOT": ".pyenv",
    "RBENV_ROOT": ".rbenv",
    "VOLTA_HOME": ".volta",
    "ASDF_DATA_DIR": ".asdf",
    "MISE_DATA_DIR": ".local/share/mise",
}
_DISTRIBUTION_DIRECTORIES = ("/usr/bin", "/usr/sbin", "/bin", "/sbin")  # SYSTEM_PATHS covers their dependencies.
_SHEBANG = re.compile(rb"#!\s*(/\S+)")
_VENV_HOME = re.compile(r"^home\s*=\s*(/.*\S)", re.MULTILINE)
_ABSOLUTE_PATH_TOKEN = re.compile(r"""(?<![^\s;&|('"])~?/[^\s;&|)'"]+""")


def find_version_managers() -> dict[str, Path]:
    """Return the directory of each installed version manager, by the variable that names it."""
    directories = {}
    for variable_name, default_path in VERSION_MANAGER_DIRECTORIES.items():
        directory = Path(os.environ.get(variable_name) or Path.home() / default_path)
        if os.path.isdir(directory):
            directories[variable_name] = directory
    return directories


def get_search_path() -> list[Path]:
    """Return the entries of PATH, followed by uv's installed Pythons, which uv would otherwise download again."""
    entries = [Path(entry) for entry in os.environ.get("PATH", os.defpath).split(os.pathsep)]
    uv_python_directory = Path(os.environ.get("UV_PYTHON_INSTALL_DIR") or Path.home() / ".local/share/uv/python")
    with suppress(OSError):
        entries += sorted(uv_python_directory.glob("*/bin"), reverse=True)
    return list(dict.fromkeys(entries))


def list_installation(directory: Path) -> list[Path]:
    """Return the executables in `directory`, and the paths that they load from their installation."""
    if _contains_user_data(directory):
        return []
    if os.path.realpath(directory) in _DISTRIBUTION_DIRECTORIES:
        return [directory]
    if directory.name == ".bin" and directory.parent.name == "node_modules":
        return [directory.parent]
    entries = sorted(directory.iterdir())
    executables = [entry for entry in entries if _is_executable(entry)]
    dependencies = _list_dependencies(directory, executables)
    if all(entry.is_symlink() for entry in set(entries).difference(executables)):
        # One rule for the directory is cheaper to enforce than one for each file, and exposes the same files.
        return [directory, *dependencies]
    return [*executables, *dependencies]


def find_withheld_libraries(program_name: str) -> list[Path]:
    """Return the library directories beside `program_name` on PATH that `find_required_paths` omits."""
    program = shutil.which(program_name)
    directory = Path(program).resolve().parent if program else None
    if not directory or directory.name not in BIN_DIRECTORY_NAMES or _contains_user_data(directory.parent):
        return []
    if directory.parent == Path.home() / ".local":
        data_directory = directory.parent / "share" / program_name
        return [data_directory] if data_directory.is_dir() else []
    readable_paths = (*SYSTEM_PATHS, *find_required_paths(directory))
    candidates = [directory.parent / name for name in LIBRARY_DIRECTORY_NAMES]
    return [path for path in candidates if path.is_dir() and not any(map(path.is_relative_to, readable_paths))]


def find_required_paths(directory: Path) -> tuple[Path, ...]:
    """Return the paths that the executables in `directory` require, or none if it is unreadable.

    Symlinks and shebangs are followed, as from a venv to its Python, or from ~/.local/bin to a tool's venv.
    """
    try:
        return _collect_required_paths(directory, os.stat(directory).st_mtime_ns)
    except OSError:
        return ()


def find_command_dependencies(commands: Iterable[str]) -> list[str]:
    """Return the paths outside SYSTEM_PATHS required by the programs that `commands` name by absolute path."""
    required_paths: set[Path] = set()
    for command in commands:
        for token in _ABSOLUTE_PATH_TOKEN.findall(command):
            program = Path(os.path.expanduser(token))
            if program.parent.name == "bin" and shutil.which(program):
                required_paths.update(filter(os.path.exists, find_required_paths(program.parent)))
    return sorted(str(path) for path in required_paths if not any(map(path.is_relative_to, SYSTEM_PATHS)))


@lru_cache(maxsize=256)
def _collect_required_paths(directory: Path, _mtime_ns: int) -> tuple[Path, ...]:
    """Compute `find_required_paths`. `_mtime_ns` is in the cache key, so a changed directory is read again."""
    if _contains_user_data(directory):
        return ()
    if os.path.realpath(directory) in _DISTRIBUTION_DIRECTORIES:
        return (directory,)
    paths = list_installation(directory)
    visited = {directory}
    pending = [entry for entry in sorted(directory.iterdir()) if _is_executable(entry)]
    for executable in pending:
        for target in _list_targets(executable):
            if target in visited or not _is_executable(target):
                continue
            visited.add(target)
            pending.append(target)
            paths.append(target)
            if "node_modules" in target.parts:
                paths.append(Path(*target.parts[: target.parts.index("node_modules") + 1]))
            elif target.parent not in visited and _list_dependencies(target.parent, [target]):
                visited.add(target.parent)
                paths += list_installation(target.parent)
    return tuple(dict.fromkeys(paths))


def _list_targets(executable: Path) -> list[Path]:
    """Return what `executable` delegates to: its symlink target, its interpreter, or its venv's base Python."""
    if executable.is_symlink():
        return [Path(os.path.normpath(executable.parent.resolve() / os.readlink(executable)))]
    with suppress(OSError):
        with open(executable, "rb") as file:
            if shebang := _SHEBANG.match(file.readline(512)):
                return [Path(os.fsdecode(shebang[1]))]
        if executable.name.startswith("python"):  # Copied by `venv --copies`.
            venv_config = (executable.parent.parent / "pyvenv.cfg").read_text(errors="replace")
            return [Path(home, executable.name) for home in _VENV_HOME.findall(venv_config)]
    return []


def _list_dependencies(directory: Path, executables: list[Path]) -> list[Path]:
    """Return the installation paths that `executables` load, unless the installation prefix holds user data."""
    prefix = directory.parent if directory.name in BIN_DIRECTORY_NAMES else directory
    return [] if _contains_user_data(prefix) else list_installation_paths(directory, executables)


def _is_executable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def _contains_user_data(directory: Path) -> bool:
    """Return whether `directory` is or contains the home or temporary directory, even if it is on PATH."""
    real_directory = Path(os.path.realpath(directory))
    data_directories = (Path.home(), tempfile.gettempdir())
    return any(Path(os.path.realpath(path)).is_relative_to(real_directory) for path in data_directories)
