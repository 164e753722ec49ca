"""Computes the cache key of a setup from its inputs."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from shipfold.actors.git.objects import DIRECTORY_MODE, TreeEntry
from shipfold.events.value_objects import compute_digest

# Manifests, lock files, and the config and hook files of installers. Adding one changes the key too.
_MANIFEST_PATH = re.compile(
    r"(^|/)(package\.json|npm-shrinkwrap\.json|pnpm-workspace\.yaml|\.(npm|yarn|nvm)rc[^/]*|\.pnpmfile\.[^/]*"
    r"|bunfig\.toml|binding\.gyp|\.yarn/.*|pyproject\.toml|setup\.(py|cfg)|MANIFEST\.in|(pdm|hatch)_build\.py"
    r"|(requirements|constraints)[^/]*|(uv|poetry|hatch)\.toml|go\.(mod|sum|work|work\.sum)|Cargo\.toml"
    r"|\.cargo/config(\.toml)?|rust-toolchain(\.toml)?|\.?mise\.toml|\.[a-z]+-versions?"
    r"|[^/]*[.-]lock(b|\.json|\.yaml)?)$"
)

# "manifests": the content of manifests and of `SetupInputs.paths`.
# "package_layout": also the names from which a Python build backend discovers packages and modules.
# "tree": the content of every file.
type InputScope = Literal["manifests", "package_layout", "tree"]


class SetupInputs(NamedTuple):
    """The project files that a setup depends on."""

    scope: InputScope = "tree"
    paths: tuple[str, ...] = ()  # Files that commands or manifests name. They need not exist.


def is_manifest(path: str) -> bool:
    return bool(_MANIFEST_PATH.search(path))


def compute_setup_key(
    inputs: SetupInputs, listing: dict[str, TreeEntry], commands: Iterable[str], host_inputs: Iterable[str]
) -> str:
    """Return a digest of `commands`, `host_inputs` and the entries of `listing` that `inputs` selects."""
    named_paths = set(inputs.paths)
    records = []
    for path, (mode, object_id) in listing.items():
        is_directory = mode == DIRECTORY_MODE
        if not is_directory and (inputs.scope == "tree" or path in named_paths or is_manifest(path)):
            records.append(f"{path!a} {mode} {object_id}")
        elif inputs.scope == "package_layout" and (is_directory or _is_discoverable_module(path, listing)):
            records.append(f"{path!a} {mode}")
    return compute_digest(*commands, *map(ascii, host_inputs), *records)


def _is_discoverable_module(path: str, listing: dict[str, TreeEntry]) -> bool:
    """Return whether `path` is an `__init__.py`, or a module directly in a project directory or in its `src`."""
    directory, separator, name = path.rpartition("/")
    if not name.endswith(".py"):
        return False
    project_prefix = (directory + separator).removesuffix("src/")
    return name == "__init__.py" or f"{project_prefix}pyproject.toml" in listing
