"""The ports and named resources that are claimed on a host.

Claims are granted atomically and in log order, which prevents both starvation and deadlock.
"""

from dataclasses import dataclass, field
from typing import assert_never

from shipfold.events.base import InvalidMessageSkipped
from shipfold.events.host import HostEvent, ResourcesReleased, ResourcesRequested
from shipfold.projections.state.run import RunState, TaskState


@dataclass
class HostResourceState:
    """The result of folding a host's events."""

    active_claims: dict[str, ResourcesRequested] = field(default_factory=dict)  # By event id, oldest first.

    def list_blocking_claims(self, claim: ResourcesRequested) -> list[ResourcesRequested]:
        """Return the earlier claims that share a resource with `claim`. If there are none, it is granted."""
        return [
            other
            for other in self.active_claims.values()
            if other.position < claim.position and set(other.resource_names) & set(claim.resource_names)
        ]

    def build_release_event(self, claim_id: str) -> ResourcesReleased | None:
        """Return the event that releases `claim_id`, or None if that claim is not active."""
        if claim_id not in self.active_claims:
            return None
        return ResourcesReleased(claim_id, is_host_idle=len(self.active_claims) == 1)


def apply_host_event(state: HostResourceState, event: HostEvent) -> None:
    """Apply `event` to `state`. A new claim replaces the claim of the same task's previous worker."""
    match event:
        case ResourcesRequested():
            for claim_id, claim in list(state.active_claims.items()):
                if claim.run_id == event.run_id and claim.task_id == event.task_id:
                    del state.active_claims[claim_id]
            state.active_claims[event.id] = event
        case ResourcesReleased():
            state.active_claims.pop(event.claim_id, None)
        case InvalidMessageSkipped():
            pass
        case _:
            assert_never(event)


def list_required_resources(run: RunState, task: TaskState) -> tuple[str, ...]:
    """Return the sorted, case-folded names of the resources that `task` must claim."""
    if task.stage.kind in ("write", "plan") or task.stage.destination == "partial":
        return ()
    items = list(task.items)
    if task.stage.kind in ("check", "deliver"):  # Gates also run the tests of the items that are already merged.
        items += [item for merge_task in run.merge_tasks for item in merge_task.items]
    return tuple(sorted({name.casefold() for item in items for name in item.resources}))
