"""Step and task ids, and the only code that parses or builds them.

Both types subclass `str`, so an id compares and hashes equal to its stored spelling in an event. Encode values
that contain them with `codec.encode_json`.
"""

from collections.abc import Collection
from functools import cached_property

_CAP_SEGMENT = "_cap"  # Not a valid item id, so it cannot collide with one.


class StepId(str):
    """One stage for one item: `stage/item/...`, with one item id for each enclosing `each`, outermost first."""

    @cached_property
    def _segments(self) -> tuple[str, ...]:
        return tuple(self.split("/"))

    @property
    def stage_name(self) -> str:
        return self._segments[0]

    @property
    def item_ids(self) -> tuple[str, ...]:
        return self._segments[1:]

    @property
    def parent(self) -> StepId:
        """This step without its last item id: the step under which its sibling items are listed."""
        return build_step_id(self.stage_name, self.item_ids[:-1])

    @property
    def cap_step(self) -> StepId:
        """The step that asks the user how to continue when this step's loop reaches its round cap."""
        return self.append_item(_CAP_SEGMENT)

    @property
    def is_cap_step(self) -> bool:
        return self.item_ids[-1:] == (_CAP_SEGMENT,)

    def append_item(self, item_id: str) -> StepId:
        """Return the step for the item `item_id` of this step."""
        return StepId(f"{self}/{item_id}")

    def has_item_prefix(self, item_ids: tuple[str, ...]) -> bool:
        """Return whether this step belongs to the item `item_ids`, or to an item nested in it."""
        return self.item_ids[: len(item_ids)] == item_ids

    def is_within(self, stage_names: Collection[str], item_ids: tuple[str, ...]) -> bool:
        """Return whether this step's stage is in `stage_names` and its item ids start with `item_ids`."""
        return self.stage_name in stage_names and self.has_item_prefix(item_ids)


class TaskId(str):
    """One execution of a step: `step#1`, `step#2` and so on."""

    @cached_property
    def step(self) -> StepId:
        return StepId(self.partition("#")[0])

    @property
    def round(self) -> int:
        """The one-based number of this task among the tasks of its step."""
        return int(self.partition("#")[2])


def build_step_id(stage_name: str, item_ids: tuple[str, ...] = ()) -> StepId:
    return StepId("/".join((stage_name, *item_ids)))


def build_task_id(step: str, round_number: int) -> TaskId:
    return TaskId(f"{step}#{round_number}")
