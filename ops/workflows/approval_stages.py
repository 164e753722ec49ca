"""Adds the `ask` stages that `--approve-plan` and `--autonomous` require to a workflow, before a run stores it."""

from itertools import takewhile

from msgspec.structs import replace

from shipfold.events.settings import Settings
from shipfold.events.stage_options import AskOptions
from shipfold.events.workflow import Stage, Workflow
from shipfold.projections.state.workflow_index import contains_build_stage, iterate_stage_tree

MAX_PLAN_APPROVAL_ROUNDS = 10


def add_approval_stages(workflow: Workflow, settings: Settings) -> Workflow:
    """Return a copy of `workflow` with the stages that `settings.autonomous` and `settings.approve_plan` need."""
    stages = workflow.stages
    all_stages = [descendant for stage in stages for descendant in iterate_stage_tree(stage)]
    used_names = {stage.name for stage in all_stages}
    if settings.autonomous and not any(stage.ask_options.questions for stage in all_stages):
        name = _allocate_stage_name("open_questions", used_names)
        stages = _insert_before_first_build(stages, Stage(name, AskOptions(questions="questions")))
    if settings.approve_plan:
        stages = _add_plan_approvals(stages, used_names, is_top_level=True)
    return workflow.replace_stages(stages)


def _add_plan_approvals(
    stages: tuple[Stage, ...], used_names: set[str], *, is_top_level: bool
) -> tuple[Stage, ...]:
    """Add an approval before the first build at the top level, and in each group that has its own plan."""
    stages = tuple(
        replace(stage, stages=_add_plan_approvals(stage.stages, used_names, is_top_level=False))
        for stage in stages
    )
    leading_stages = list(takewhile(lambda stage: not contains_build_stage(stage), stages))
    candidates = [descendant for stage in leading_stages for descendant in iterate_stage_tree(stage)]
    last_plan = [stage for stage in candidates if stage.kind == "plan"][-1:]
    if not last_plan and not is_top_level:
        return stages

    reviewed_stages = [
        stage for stage in candidates if stage in last_plan or (stage.kind == "write" and stage.proposes_criteria)
    ]
    # A rejection is routed to the plan. If the plan is conditional, it is routed to a stage that always runs.
    targets = [stage for stage in (*reviewed_stages, *last_plan) if not stage.when] or reviewed_stages
    on_fail = ""
    if targets:
        on_fail = next(stage.name for stage in leading_stages if targets[-1] in iterate_stage_tree(stage))
    approval = Stage(
        _allocate_stage_name("plan_approval", used_names),
        AskOptions(),
        prompt="Approve this plan?" if reviewed_stages else "This workflow makes no plan. Approve building?",
        reads=tuple(stage.name for stage in reviewed_stages),
        on_fail=on_fail,
        rounds=MAX_PLAN_APPROVAL_ROUNDS,
    )
    return _insert_before_first_build(stages, approval)


def _insert_before_first_build(stages: tuple[Stage, ...], new_stage: Stage) -> tuple[Stage, ...]:
    """Insert `new_stage` so that it depends on all earlier stages, and every later build depends on it."""
    index = next((index for index, stage in enumerate(stages) if contains_build_stage(stage)), None)
    if index is None:
        return stages
    dependencies = tuple(stage.name for stage in stages[:index] if stage.kind != "diagnose")
    later_stages = []
    for stage in stages[index:]:
        if contains_build_stage(stage) and stage.needs is not None:
            later_stages.append(replace(stage, needs=(*stage.needs, new_stage.name)))
        else:
            later_stages.append(stage)
    return (*stages[:index], replace(new_stage, needs=dependencies), *later_stages)


def _allocate_stage_name(base_name: str, used_names: set[str]) -> str:
    """Return `base_name`, with a numeric suffix if it is in `used_names`, and add the result to `used_names`."""
    name = base_name
    suffix = 1
    while name in used_names:
        suffix += 1
        name = f"{base_name}_{suffix}"
    used_names.add(name)
    return name
