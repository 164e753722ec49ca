"""Determines the criteria, open findings and declared changes that a judge must review."""

from dataclasses import dataclass

from shipfold.actors.gates.diff_partitions import find_partition
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.diff import read_diff
from shipfold.actors.project_docs.qa_scenarios import list_pending_scenarios
from shipfold.actors.review.citations import list_unproven_criteria
from shipfold.actors.review.required_tests import list_live_test_criteria, list_planned_test_criteria
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.bus.blobs import BlobStore
from shipfold.events.results import FULL_DIFF_PARTITION, CheckResult
from shipfold.events.value_objects import CheckChange, Criterion, Finding
from shipfold.projections.state.findings import FindingRecord
from shipfold.projections.state.run import RunState, TaskState


@dataclass(frozen=True)
class ReviewScope:
    """The input of a judge that reviews the change from `base` to `commit`."""

    base: str
    commit: str
    criteria: list[Criterion]
    findings: list[Finding]  # Only open findings.
    changes: list[CheckChange]  # Declared changes that no judge has allowed yet.
    is_code_review: bool = True
    verifies_findings: bool = False  # Whether `findings` are another judge's, which this judge tries to disprove.

    @property
    def has_pending_items(self) -> bool:
        return bool(self.criteria or self.findings or self.changes)


async def build_stage_scope(context: TaskContext) -> ReviewScope:
    """Return the scope of the judge stage that `context` executes."""
    run = context.run
    request = context.request
    options = context.stage.judge_options
    subject_stage = run.workflow_index.stages.get(options.subject_stage)
    verifies_findings = subject_stage is not None and subject_stage.kind == "judge"
    is_in_scope = _is_subject_finding if verifies_findings else _is_assigned_finding
    findings = [
        record.finding for record in run.review.list_open_findings() if is_in_scope(run, context.task, record)
    ]

    criteria = run.get_task_criteria(context.task) if options.verifies_criteria else []
    if options.scenario_directory:
        criteria += await list_pending_scenarios(context.store, run, request.base, request.head)
    if options.verifies_item_tests and context.item:
        criteria += list_planned_test_criteria(context.item)
    if options.verifies_live_tests and _is_first_judge(run, context.task):
        criteria += list_live_test_criteria(await read_diff(context.store, request.base, request.head))

    changes = []
    if subject_stage is None and options.role == "verifier":
        declared_changes = _get_declared_changes(run, request.work_branch, request.head)
        changes = [change for change in declared_changes if change.id not in run.review.allowed_changes]
    is_code_review = subject_stage is None or verifies_findings
    return ReviewScope(request.base, request.head, criteria, findings, changes, is_code_review, verifies_findings)


async def build_final_scope(store: CommitStore, blobs: BlobStore, run: RunState, commit: str) -> ReviewScope:
    """Return everything that no judge has resolved for `commit`, regardless of the workflow's stages."""
    review = run.review
    changes = [
        change for change_id, change in review.check_changes.items() if change_id not in review.allowed_changes
    ]
    findings = [record.finding for record in review.list_open_findings()]
    base = run.start_event.base
    criteria = await list_unproven_criteria(store, blobs, run, commit)
    criteria += await list_pending_scenarios(store, run, base, commit)
    return ReviewScope(base, commit, criteria, findings, changes)


def _get_declared_changes(run: RunState, work_branch: str, commit: str) -> tuple[CheckChange, ...]:
    """Return the declared changes from the latest check of `commit` on `work_branch`."""
    for task in reversed(run.tasks.values()):
        if (
            task.work_branch == work_branch
            and isinstance(task.result, CheckResult)
            and task.result.commit == commit
        ):
            return task.result.check_changes
    return ()


def _is_first_judge(run: RunState, task: TaskState) -> bool:
    """Return whether `task` is its stage's only or first judge, which reviews requirements on the whole change."""
    if not task.stage.each:
        return True
    sibling_ids = list(run.items_by_step[task.step.parent])
    return not sibling_ids or sibling_ids[0] == task.item_ids[-1]


def _is_assigned_finding(run: RunState, task: TaskState, record: FindingRecord) -> bool:
    """Return whether `task` is responsible for closing `record`.

    Partitions change in each round, so a finding belongs to the partition of its file, or else to the first.
    """
    partition = find_partition(task.items)
    if not partition or task.items[-1] is not partition:
        return record.step == task.step
    if record.step.parent != task.step.parent or not record.step.item_ids:
        return False
    partitions = run.items_by_step[task.step.parent].values()
    owner_ids = (candidate.id for candidate in partitions if record.finding.file in candidate.goal.splitlines())
    return next(owner_ids, FULL_DIFF_PARTITION.id) == partition.id


def _is_subject_finding(run: RunState, task: TaskState, record: FindingRecord) -> bool:
    """Return whether the subject stage of `task` raised `record` for the same item, and `task` must verify it."""
    if task.stage.each and task.items[-1].id != record.finding.id.lower():
        return False
    depth = run.workflow_index.get_item_depth(task.stage.name)
    is_same_item = record.step.item_ids[:depth] == task.item_ids[:depth]
    return record.step.stage_name == task.stage.judge_options.subject_stage and is_same_item
