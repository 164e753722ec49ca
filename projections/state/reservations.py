"""The paths and resources that each step of a run has reserved, and conflict detection between reservations."""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache

from shipfold.events.value_objects import Item
from shipfold.projections.state.identifiers import StepId

ALL_PATHS = ("**",)


@dataclass(frozen=True)
class Reservation:
    """Path patterns and resource names that one step uses exclusively."""

    paths: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()

    def conflicts_with(self, other: Reservation) -> bool:
        """Return whether the two reservations share a resource, or could match the same file."""
        if set(self.resources) & set(other.resources):
            return True
        return any(can_patterns_overlap(path, other_path) for path in self.paths for other_path in other.paths)


def get_required_reservation(item: Item) -> Reservation:
    """Return the reservation that `item` needs. An item without `paths` reserves all paths."""
    return Reservation(item.paths or ALL_PATHS, item.resources)


@lru_cache(maxsize=65536)
def can_patterns_overlap(first_pattern: str, second_pattern: str) -> bool:
    """Return whether some path could match both patterns. It can err only towards True."""
    for first, second in zip(_split_pattern(first_pattern), _split_pattern(second_pattern), strict=False):
        if "**" in first or "**" in second:
            return True
        if not _can_segments_overlap(first, second):
            return False
    return True


@lru_cache(maxsize=4096)
def _split_pattern(pattern: str) -> tuple[str, ...]:
    return tuple(segment for segment in pattern.casefold().split("/") if segment not in ("", "."))


def _can_segments_overlap(first: str, second: str) -> bool:
    """Return whether some file name could match both path segments, which may contain `*` and `?`."""
    first_literals = re.split(r"[*?]", first)
    second_literals = re.split(r"[*?]", second)
    if len(first_literals) == len(second_literals) == 1:  # Avoids compiling a pattern for each literal name.
        return first == second
    if len(first_literals) == 1:
        return _matches_segment(first, second)
    if len(second_literals) == 1:
        return _matches_segment(second, first)
    short_prefix, long_prefix = sorted((first_literals[0], second_literals[0]), key=len)
    short_suffix, long_suffix = sorted((first_literals[-1], second_literals[-1]), key=len)
    return long_prefix.startswith(short_prefix) and long_suffix.endswith(short_suffix)


def _matches_segment(name: str, pattern: str) -> bool:
    # Brackets are literal, because web frameworks use them in the file names of routes.
    return fnmatchcase(name, pattern.replace("[", "[[]"))


def _are_siblings(first: StepId, second: StepId) -> bool:
    """Return whether two different steps have the same parent item.

    Only siblings conflict: features with features, and slices with the slices of the same feature. A slice
    that waited for another feature while its parent feature held a reservation could deadlock.
    """
    return first != second and first.item_ids[:-1] == second.item_ids[:-1]


@dataclass
class ReservationTable:
    """The reservations of a run, by the step that holds them."""

    active: dict[StepId, Reservation] = field(default_factory=dict)
    suspended: dict[StepId, Reservation] = field(default_factory=dict)

    def suspend_all(self) -> None:
        """Release all reservations when the run halts or is cancelled, and retain them for `restore_all`."""
        self.suspended = self.suspended | self.active
        self.active = {}

    def restore_all(self) -> None:
        """Reactivate the suspended reservations, because open tasks continue as soon as the run resumes."""
        self.active = self.active | self.suspended
        self.suspended = {}

    def grant_reservation(self, holder: StepId, addition: Reservation) -> None:
        """Add `addition` to the reservation of `holder`."""
        existing = self.active.get(holder, Reservation())
        self.active[holder] = Reservation(existing.paths + addition.paths, existing.resources + addition.resources)

    def find_conflicting_holder(self, holder: str, requested: Reservation) -> StepId | None:
        """Return a sibling of the step `holder` whose reservation conflicts with `requested`, or None."""
        step = StepId(holder)
        for other_holder, reservation in self.active.items():
            if _are_siblings(step, other_holder) and requested.conflicts_with(reservation):
                return other_holder
        return None
