"""Selects the gates that a run in a package's directory also needs, for its changes outside that package."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from msgspec.structs import replace

from shipfold.actors.analysis import file_types
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.package import Package
from shipfold.events.settings import Gates

_COMBINED_GATE_KINDS = ("setup", "format", "build", "test", "browser")


async def find_extended_gates(context: TaskContext, commit: str) -> Gates | None:
    """Return the run's gates plus those of other directories that `commit` changes. None means no others."""
    run = context.run_log.state
    package = run.start_event.package
    if not (package and package.other_gates and commit):
        return None
    changed_paths = await context.store.list_changed_paths(run.start_event.base, commit)
    directories = {
        _find_gate_directory(package, path) for path in changed_paths if not file_types.is_documentation(path)
    }
    gate_tables = [gates for directory, gates in package.other_gates.items() if directory in directories]
    if not gate_tables:
        return None
    commands_by_kind = {
        kind: tuple(
            dict.fromkeys(command for gates in (run.gates, *gate_tables) for command in getattr(gates, kind))
        )
        for kind in _COMBINED_GATE_KINDS
    }
    # The package's scoped commands select only its own tests.
    return replace(run.gates, scoped=(), **commands_by_kind)


def list_ungated_code(package: Package | None, paths: Iterable[str]) -> list[str]:
    """Return the source files among `paths` that are outside every directory with gates."""
    if package is None:
        return []
    return [path for path in paths if file_types.is_code(path) and _find_gate_directory(package, path) is None]


def _find_gate_directory(package: Package, path: str) -> str | None:
    """Return the nearest ancestor of `path` that has gates, which is "" for the root, or None."""
    ancestors = [*map(str, PurePosixPath(path).parents[:-1]), ""]
    return next(
        (name for name in ancestors if name == package.gate_directory or name in package.other_gates), None
    )
