"""The state of a run. Only `fold.py` modifies it."""

from dataclasses import dataclass, field

from shipfold.events.results import (
    CheckResult,
    DeliveryResult,
    DiagnosisResult,
    DocumentResult,
    GateRun,
    PlanResult,
    PublicationResult,
    TaskResult,
)
from shipfold.events.run import (
    TRUNK,
    HaltRequested,
    IssuesAccepted,
    LifecycleState,
    RunStarted,
    RunStopped,
    StepAnnounced,
    TaskEvaluated,
    TaskRequested,
    UserInputRequested,
)
from shipfold.events.settings import Gates, HostRequirements, Settings
from shipfold.events.value_objects import Criterion, Decision, Item, Spend
from shipfold.events.workflow import Stage
from shipfold.projections.state.findings import ReviewState
from shipfold.projections.state.identifiers import StepId, TaskId, build_step_id, build_task_id
from shipfold.projections.state.reservations import ReservationTable
from shipfold.projections.state.rounds import LoopState
from shipfold.projections.state.workflow_index import WorkflowIndex, has_work_branch


@dataclass
class TaskState:
    """The state of one task, or of one user input request."""

    id: TaskId
    stage: Stage
    items: tuple[Item, ...]  # One for each item id, outermost first.
    request: TaskRequested | UserInputRequested  # The latest request.
    start_time: float
    is_retry: bool = False  # The previous task of the same step produced no result.
    end_time: float | None = None
    result: TaskResult | None = None
    evaluation: TaskEvaluated | None = None
    retry_if_failed: bool = False  # The run was resumed before `evaluation` was recorded.
    spend: Spend = field(default_factory=Spend)
    models: dict[str, Spend] = field(default_factory=dict)
    allocated_usd: float = 0.0
    allocated_tokens: int = 0

    @property
    def step(self) -> StepId:
        return self.id.step

    @property
    def item_ids(self) -> tuple[str, ...]:
        return self.step.item_ids

    @property
    def is_cap_request(self) -> bool:
        """Whether this asks the user how to continue a loop that reached its round cap."""
        return self.step.is_cap_step

    @property
    def round(self) -> int:
        return self.id.round

    @property
    def work_branch(self) -> str:
        """The name of the task's work branch, or "" for a user input request."""
        return self.request.work_branch if isinstance(self.request, TaskRequested) else ""


@dataclass
class WorkBranch:
    """A range of commits: the trunk, or the work of one group."""

    base: str
    head: str
    merged_by: StepId | None = None


@dataclass
class RunState:
    """The result of folding a run's events. A dict with None values is an ordered set."""

    start_event: RunStarted = field(init=False)
    workflow_index: WorkflowIndex = field(init=False)
    settings: Settings = field(init=False)
    gates: Gates = field(init=False)
    detected_gate_kinds: tuple[str, ...] = ()  # The kinds of `gates` that the user has not set.
    id: str = ""  # Empty until `run.started` is applied.
    state: LifecycleState = "running"
    pool: str = ""
    host_settings: HostRequirements | None = None  # None for a format-1 run, which did not record them.
    epoch: int = 0
    update_time: float = 0.0
    halt: HaltRequested | None = None
    stop_event: RunStopped | None = None
    fold_error: str = ""  # Why an event could not be applied. All later events are ignored.

    # Workflow progress. A new round deletes the entries of the steps that it reruns.
    steps: dict[StepId, TaskState] = field(default_factory=dict)  # The current task of each step.
    unevaluated_tasks: dict[StepId, TaskState] = field(default_factory=dict)  # `passes` has no recorded value.
    skipped_steps: dict[StepId, None] = field(default_factory=dict)
    announced_steps: dict[StepId, None] = field(default_factory=dict)
    items_by_step: dict[StepId, dict[str, Item]] = field(default_factory=dict)
    completed_steps: dict[StepId, None] = field(default_factory=dict)  # Reservation holders that passed.
    waived_steps: dict[StepId, None] = field(default_factory=dict)  # Failed, but accepted by the user.
    feedback: dict[StepId, str] = field(default_factory=dict)
    loops: dict[StepId, LoopState] = field(default_factory=dict)
    extra_rounds: int = 0
    work_branches: dict[str, WorkBranch] = field(default_factory=dict)  # By TRUNK or the step id of a group.
    reservations: ReservationTable = field(default_factory=ReservationTable)

    # History. A new round deletes nothing here.
    tasks: dict[str, TaskState] = field(default_factory=dict)
    open_tasks: dict[str, TaskState] = field(default_factory=dict)  # Tasks and input requests without a result.
    attempt_counts: dict[str, int] = field(default_factory=dict)  # By step id.
    finished_task_spend: Spend = field(default_factory=Spend)
    criteria: dict[str, Criterion] = field(default_factory=dict)
    criterion_sources: dict[str, StepId] = field(default_factory=dict)  # Only for criteria that a step wrote.
    has_build_started: bool = False  # If true, existing criteria and gates can no longer change.
    documents: dict[StepId, DocumentResult | PlanResult] = field(default_factory=dict)  # The latest of each step.
    diagnoses: list[DiagnosisResult] = field(default_factory=list)
    merge_tasks: list[TaskState] = field(default_factory=list)  # Only those that succeeded.
    baseline: CheckResult | None = None
    gate_runs: dict[str, GateRun] = field(default_factory=dict)  # The latest for each cache key.
    review: ReviewState = field(default_factory=ReviewState)
    accepted_issues: list[IssuesAccepted] = field(default_factory=list)
    announcements: list[StepAnnounced] = field(default_factory=list)
    steers: list[str] = field(default_factory=list)
    delivery: DeliveryResult | None = None
    partial_delivery: DeliveryResult | None = None
    publications: list[PublicationResult] = field(default_factory=list)
    deployment_url: str = ""
    pauses: list[tuple[float, float]] = field(default_factory=list)  # Pairs of stop time and resume time.

    @property
    def is_active(self) -> bool:
        return self.state in ("running", "waiting")

    @property
    def is_finished(self) -> bool:
        """Whether the run has ended with a delivery. A halted or cancelled run is neither finished nor active."""
        return self.state in ("delivered", "unverified")

    @property
    def trunk_head(self) -> str:
        return self.work_branches[TRUNK].head

    @property
    def spend(self) -> Spend:
        return sum((task.spend for task in self.open_tasks.values()), self.finished_task_spend)

    @property
    def input_requests(self) -> list[UserInputRequested]:
        """The unanswered input requests."""
        return [task.request for task in self.open_tasks.values() if isinstance(task.request, UserInputRequested)]

    @property
    def task_requests(self) -> list[TaskRequested]:
        """The latest request of each unfinished task."""
        return [task.request for task in self.open_tasks.values() if isinstance(task.request, TaskRequested)]

    @property
    def decisions(self) -> list[Decision]:
        """The distinct decisions in all task results, in task order."""
        results = (task.result for task in self.tasks.values() if task.result)
        return list(dict.fromkeys(decision for result in results for decision in result.decisions))

    def get_elapsed_seconds(self, time: float) -> float:
        """Return the seconds between the start of the run and `time`, excluding pauses."""
        paused_seconds = sum(min(time, end) - start for start, end in self.pauses if start < time)
        return max(0.0, time - self.start_event.time - paused_seconds)

    def is_task_active(self, request: TaskRequested) -> bool:
        """Return whether a worker should be executing `request` now."""
        task = self.open_tasks.get(request.task_id)
        if request.epoch != self.epoch or not task or task.request.id != request.id:
            return False
        if self.state != "running":  # The user can request a merge or a push after the run has ended.
            return task.stage.destination == "out" and self.is_finished
        return self.halt is None or task.stage.destination == "partial"

    def get_next_task_id(self, step: str) -> str:
        """Return the stored spelling of the id for the next task of `step`."""
        return str(build_task_id(step, self.attempt_counts.get(step, 0) + 1))

    def get_step_items(self, stage_name: str, item_ids: tuple[str, ...]) -> tuple[Item, ...]:
        """Return the item for each of `item_ids`, outermost first."""
        iterating_stages = self.workflow_index.list_iterating_stages(stage_name)[: len(item_ids)]
        items = []
        for depth, stage in enumerate(iterating_stages):
            items_by_id = self.items_by_step[build_step_id(stage.name, item_ids[:depth])]
            items.append(items_by_id[item_ids[depth]])
        return tuple(items)

    def list_work_branch_chain(self, stage_name: str, item_ids: tuple[str, ...]) -> list[str]:
        """Return the name of a step's work branch, followed by its unmerged ancestors, ending with the trunk."""
        names = []
        for group, step in self.workflow_index.list_enclosing_groups(stage_name, item_ids):
            branch = self.work_branches.get(step)
            if has_work_branch(group) and branch and not branch.merged_by:
                names.append(str(step))
        return [*names, TRUNK]

    def get_task_criteria(self, task: TaskState) -> list[Criterion]:
        """Return the criteria that `task` is responsible for."""
        return [] if task.stage.build_options.skips_criteria else self.get_item_criteria(task.items)

    def get_item_criteria(self, items: tuple[Item, ...]) -> list[Criterion]:
        """Return the criteria of the innermost of `items` that has criteria or paths.

        If there is no such item, return all criteria except the inherited ones, which are judged at delivery.
        """
        for depth in range(len(items), 0, -1):
            item = items[depth - 1]
            item_ids = tuple(ancestor.id for ancestor in items[:depth])
            criterion_ids = set(item.criteria)
            criterion_ids.update(key for key, step in self.criterion_sources.items() if step.item_ids == item_ids)
            if criterion_ids or item.paths:
                return [criterion for criterion in self.criteria.values() if criterion.id in criterion_ids]
        inherited_ids = {criterion.id for criterion in self.start_event.spec.inherited}
        return [criterion for criterion in self.criteria.values() if criterion.id not in inherited_ids]

    def has_accepted_issues(self, item_ids: tuple[str, ...]) -> bool:
        """Return whether the user accepted known issues in the item `item_ids`; in any item if that is empty."""
        accepted_steps = (StepId(step) for event in self.accepted_issues for step in event.steps)
        return any(step.has_item_prefix(item_ids) for step in accepted_steps)
