"""The package of a monorepo that a run was started in."""

from msgspec import Struct, field

from shipfold.events.settings import Gates


class Package(Struct, frozen=True, omit_defaults=True):
    """A package and the gates around it. Directories are relative to the repository's root, which is ""."""

    directory: str
    gate_directory: str = ""  # The directory that the run's gates test.
    # By directory. These gates also run on a commit that changes a file for which they are the nearest.
    other_gates: dict[str, Gates] = field(default_factory=dict)
