"""An index of a workflow's stage tree: the ancestors, dependencies and item nesting of each stage."""

from collections.abc import Iterator

from shipfold.events.workflow import PARTIAL_DELIVERY_STAGE, PUBLISH_STAGE, Stage, Workflow
from shipfold.projections.state.identifiers import StepId, build_step_id


def iterate_stage_tree(stage: Stage) -> Iterator[Stage]:
    """Yield `stage` and all of its descendants, in preorder."""
    yield stage
    for child in stage.stages:
        yield from iterate_stage_tree(child)


def contains_build_stage(stage: Stage) -> bool:
    return any(descendant.kind == "build" for descendant in iterate_stage_tree(stage))


def has_work_branch(stage: Stage) -> bool:
    """Return whether the group `stage` has a separate work branch, which one of its children merges."""
    return any(child.is_merge for child in stage.stages)


class WorkflowIndex:
    """Looks up the stages of a workflow by name, including the two implicit delivery stages."""

    def __init__(self, workflow: Workflow) -> None:
        self.stages: dict[str, Stage] = {}  # In file order.
        self.parents: dict[str, tuple[Stage, ...]] = {}  # Outermost first.
        self.dependencies: dict[str, tuple[str, ...]] = {}
        self._add_stages(workflow.stages, ())
        self._add_stages((PARTIAL_DELIVERY_STAGE, PUBLISH_STAGE), ())

    def _add_stages(self, stages: tuple[Stage, ...], parents: tuple[Stage, ...]) -> None:
        default_dependencies: tuple[str, ...] = ()
        for stage in stages:
            self.stages[stage.name] = stage
            self.parents[stage.name] = parents
            self.dependencies[stage.name] = default_dependencies if stage.needs is None else stage.needs
            if stage.kind != "diagnose":
                default_dependencies = (stage.name,)
            self._add_stages(stage.stages, (*parents, stage))

    def list_iterating_stages(self, stage_name: str) -> list[Stage]:
        """Return the stage and its ancestors that have an `each`, outermost first. Each adds one item id."""
        return [stage for stage in (*self.parents[stage_name], self.stages[stage_name]) if stage.each]

    def count_shared_item_levels(self, first_name: str, second_name: str) -> int:
        """Return how many leading item ids two stages share. Equal `each` expressions yield the same items."""
        first_stages = self.list_iterating_stages(first_name)
        second_stages = self.list_iterating_stages(second_name)
        level_count = 0
        for first, second in zip(first_stages, second_stages, strict=False):
            if first.each != second.each:
                break
            level_count += 1
        return level_count

    def get_item_depth(self, stage_name: str) -> int:
        """Return the number of the stage's ancestors that have an `each`."""
        return sum(1 for parent in self.parents[stage_name] if parent.each)

    def list_enclosing_groups(self, stage_name: str, item_ids: tuple[str, ...]) -> list[tuple[Stage, StepId]]:
        """Return each group that encloses a step, with the group's step id, innermost first."""
        groups = []
        for group in reversed(self.parents[stage_name]):
            level_count = len(self.list_iterating_stages(group.name))
            groups.append((group, build_step_id(group.name, item_ids[:level_count])))
        return groups

    def list_downstream_stages(self, stage_name: str, siblings: tuple[Stage, ...]) -> list[Stage]:
        """Return the stage `stage_name` and all `siblings` that transitively depend on it."""
        downstream_names = {stage_name}
        for stage in siblings:
            if downstream_names.intersection(self.dependencies[stage.name]):
                downstream_names.add(stage.name)
        return [stage for stage in siblings if stage.name in downstream_names]

    def list_earlier_stage_names(self, stage_name: str) -> tuple[str, ...]:
        """Return the names of the stages that precede `stage_name` in file order."""
        names = list(self.stages)
        return tuple(names[: names.index(stage_name)])
