"""The result type of every check that looks for changes to tests or to their configuration."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DetectedChange:
    """A change to a test or to gate configuration. It is rejected unless it was declared in `changes_checks`."""

    path: str
    description: str  # Part of `CheckChange.id`, so a reworded description is reviewed again in a resumed run.
    test_name: str = ""  # Empty if the change does not concern a single test.
    # Whether the changed check was written in this run. If None, the base commit determines it.
    is_authored_in_run: bool | None = None
