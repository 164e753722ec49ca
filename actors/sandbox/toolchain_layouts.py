"""Maps a directory of executables to the paths of its installation that those executables load.

Only a recognised layout exposes anything beside the executables, because the parent of a directory on PATH is
often an unrelated project with keys and source code in it.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

BIN_DIRECTORY_NAMES = ("bin", "sbin", "shims", "condabin")
LIBRARY_DIRECTORY_NAMES = ("lib", "lib64", "libexec", "include", "share")

_BINARY_MAGIC_NUMBERS = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")  # ELF, Mach-O, universal Mach-O
_PROJECT_MARKERS = (
    *(".git", ".hg", ".jj", ".env", "pyproject.toml", "setup.py", "requirements.txt", "package.json", "Gemfile"),
    *("go.mod", "Cargo.toml", "Makefile", "CMakeLists.txt", "pom.xml", "build.gradle*", "mix.exs"),
)
_PREFIX_PATTERNS = ("bin", "sbin", *LIBRARY_DIRECTORY_NAMES)
_ENTIRE_PREFIX = (".",)
# Not `var`, `pkgs`, `.condarc`, `conda-meta/state` or `etc/conda`: they hold databases, tokens and variables.
_CONDA_PATTERNS = (
    *(*_PREFIX_PATTERNS, "condabin", "conda-meta/history", "compiler_compat", "*-conda*-linux-gnu", "go", "opt"),
    *("targets", "nvvm", "plugins", "fonts", "etc/fonts", "etc/profile.d", "etc/jupyter"),
    *("ssl/cacert.pem", "ssl/cert.pem", "ssl/openssl.cnf"),
)
_HOMEBREW_PATTERNS = (
    *(*_PREFIX_PATTERNS, "Cellar", "Caskroom", "opt", "Frameworks", "Homebrew", "Library", "etc/fonts"),
    *("etc/ld.so.*", "etc/ca-certificates", "etc/openssl*/cert.pem", "etc/openssl*/openssl.cnf"),
)


@dataclass(frozen=True)
class Layout:
    """A kind of installation. All patterns are globs relative to its prefix."""

    marker_patterns: tuple[str, ...]  # Each must match.
    readable_patterns: tuple[str, ...]
    applies_to_projects: bool = True  # False where an application's source tree could match the markers too


_LAYOUTS = (
    Layout(("pyvenv.cfg",), ("pyvenv.cfg", *_PREFIX_PATTERNS, "etc/jupyter"), applies_to_projects=False),
    Layout(("pyvenv.cfg",), ("pyvenv.cfg", "bin", "lib*/python*", "lib*/pypy*")),  # A venv in a project's root.
    Layout(("conda-meta",), (*_CONDA_PATTERNS, *(f"envs/*/{pattern}" for pattern in _CONDA_PATTERNS))),
    Layout(("Cellar",), _HOMEBREW_PATTERNS),
    Layout(("pkg/tool/*/compile",), _ENTIRE_PREFIX),  # Go
    Layout(("lib/jvm.cfg",), _ENTIRE_PREFIX),  # JDK
    Layout(("jre/lib/rt.jar",), _ENTIRE_PREFIX),  # JDK 8
    Layout(("bin/cache/dart-sdk",), _ENTIRE_PREFIX),  # Flutter
    Layout(("lib/elixir/ebin",), _PREFIX_PATTERNS),
    Layout(("shims", "versions"), _ENTIRE_PREFIX),  # pyenv, rbenv, nodenv and their clones
    Layout(("shims", "installs"), _ENTIRE_PREFIX),  # asdf, mise
    Layout(("libexec/tfenv-exec",), (*_PREFIX_PATTERNS, "versions", "version")),
    Layout(("libexec/bats-core",), _PREFIX_PATTERNS),
    Layout(("bin/yarn.js", "lib/cli.js"), ("bin", "lib", "package.json")),
    Layout(("host/fxr",), ("dotnet", "host", "sdk*", "shared", "packs", "templates", "metadata")),
    Layout(("lib/std/std.zig",), ("zig", "lib")),
    Layout(("global/*/.pnpm",), ("global", ".tools", "nodejs")),
    Layout((".tools/*pnpm*",), ("global", ".tools", "nodejs")),
    # Maven, Gradle, Ant, Kotlin
    Layout(("lib/*.jar",), ("bin", "lib", "boot", "conf/logging", "build.txt"), applies_to_projects=False),
)


def list_installation_paths(directory: Path, executables: Iterable[Path]) -> list[Path]:
    """Return the paths that `executables`, which are in `directory`, load from their installation."""
    prefix = directory.parent if directory.name in BIN_DIRECTORY_NAMES else directory
    if prefix == Path.home() / ".local":  # Its `share` holds the user's data.
        return _expand_patterns(prefix, ("lib", "libexec"))
    is_project = bool(_expand_patterns(prefix, _PROJECT_MARKERS))
    for layout in _LAYOUTS:
        is_match = all(_expand_patterns(prefix, [pattern]) for pattern in layout.marker_patterns)
        if is_match and (layout.applies_to_projects or not is_project):
            return _expand_patterns(prefix, layout.readable_patterns)
    if is_project or not any(map(_is_binary, executables)):
        return []
    # Compiled programs outside any project: the result of `make install`, or an unpacked Node.js or CPython.
    if prefix == directory:
        return _expand_patterns(prefix, ("lib", "lib64", "*.so", "*.so.*", "*.dylib"))
    return _expand_patterns(prefix, LIBRARY_DIRECTORY_NAMES)


def list_applications(directory: Path) -> list[Path]:
    """Return the checkouts and deployed applications directly in `directory`, which hold keys and source code."""
    marker_patterns = (".git", ".hg", ".jj", ".env", ".env.*", "*compose.y*ml")
    return [path for path in _expand_patterns(directory, ["*"]) if _expand_patterns(path, marker_patterns)]


def _expand_patterns(prefix: Path, patterns: Iterable[str]) -> list[Path]:
    """Return the existing paths under `prefix` that match `patterns`."""
    paths = []
    for pattern in patterns:
        paths += sorted(prefix.glob(pattern)) if "*" in pattern else [prefix / pattern]
    return [path for path in paths if os.path.exists(path)]


def _is_binary(executable: Path) -> bool:
    """Return whether `executable` is an ELF or Mach-O file, and not a script or a symlink."""
    with suppress(OSError), open(executable, "rb") as file:
        return not executable.is_symlink() and file.read(4) in _BINARY_MAGIC_NUMBERS
    return False
