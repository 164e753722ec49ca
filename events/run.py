"""The events of a run's history.

A *step* is one stage for one item, with the id `stage/item/...`. Its tasks have the ids `step#1`, `step#2` and
so on. A *work branch* is a sequence of commits: the run's trunk, or the unmerged work of one group.
"""

from typing import Literal

from msgspec import field

from shipfold.events.base import Event, InvalidMessageSkipped, ValueObject
from shipfold.events.package import Package
from shipfold.events.results import AnswerResult, GateRun, TaskResult
from shipfold.events.settings import Gates, HostRequirements, Settings
from shipfold.events.value_objects import AcceptanceFile, CheckChange, Item, Question, Role, Spec, Spend
from shipfold.events.workflow import Workflow

LifecycleState = Literal["running", "waiting", "delivered", "unverified", "halted", "cancelled"]
TRUNK = "trunk"


class RunStarted(Event, frozen=True, tag="run.started"):
    """The first event of a run. It stores the spec, the workflow and the settings."""

    run_id: str = field(name="run")
    repo: str
    base: str  # A commit id.
    spec: Spec
    workflow: Workflow
    settings: Settings
    pool: str = "default"
    host: str = ""  # The id of the host that has `repo`, if `repo` is a path.
    base_branch: str = ""
    author: str = "shipfold <shipfold@localhost>"
    traceparent: str = ""
    notices: tuple[str, ...] = ()  # Messages for the user about the run's configuration.
    previous_run_id: str = field(default="", name="follows")  # Set in a follow-up run.
    # If true, publication follows delivery. Only host settings define its steps; the log never does.
    publishes: bool = field(default=False, name="ships")
    acceptance: tuple[AcceptanceFile, ...] = ()
    copied_event_count: int = field(default=0, name="copied")  # In a fork, including this event.
    host_settings: HostRequirements | None = None  # None in format 1, which did not record them.
    detected_gate_kinds: tuple[str, ...] = ()  # The kinds that the user did not set, which a planner may repair.
    detection_key: str = ""  # A digest of the gates as detected, under which a repair is stored for later runs.
    history_blob: str = ""  # The commits and tags before `base`, for hosts that lack the repository.
    package: Package | None = None  # None if the run was started in the repository's root.


class RunResumed(Event, frozen=True, tag="run.resumed"):
    """Open tasks are requested again in `pool`. The other fields are the user's overrides."""

    pool: str
    rounds: int = 0  # Added to every round cap.
    settings: Settings | None = None
    gates: Gates | None = None
    host_settings: HostRequirements | None = None
    host: str = ""  # The new id of the host that has the repository, if a restore lost the old id.


class RunForked(Event, frozen=True, tag="run.forked"):
    """All earlier events are copied from the source run, up to the fork event."""

    source_run_id: str = field(name="source")
    fork_event_id: str = field(name="at")


class RunSteered(Event, frozen=True, tag="run.steered"):
    """An instruction from the user, which agents receive at their next turn."""

    text: str


class CappedLoop(ValueObject, frozen=True):
    """A loop that reached its round cap, with its failure report."""

    loop: str
    report: str


class HaltRequested(Event, frozen=True, tag="halt.called"):
    """Cancels the running tasks. The run halts after the merged work is delivered as a partial branch."""

    reason: str
    resume_flags: str = field(default="", name="flags")  # Suggested flags for `shipfold resume`.
    is_bug: bool = field(default=False, name="bug")
    capped_loops: tuple[CappedLoop, ...] = field(default=(), name="caps")  # The user chooses how each continues.


class RunStopped(Event, frozen=True, kw_only=True):
    """Base class of the stop events. It has a summary of the run, so that listing runs reads no other event."""

    title: str
    repo: str
    start_time: float = field(name="began")
    spend: Spend
    reason: str = ""
    branch: str = ""
    commit: str = ""
    met_criterion_count: int = field(default=0, name="met")
    criterion_count: int = field(default=0, name="criteria")


class RunWaiting(RunStopped, frozen=True, tag="run.waiting"):
    """No task can start until the user answers an input request."""


class RunDelivered(RunStopped, frozen=True, tag="run.delivered"):
    """The workflow passed, and the branch is delivered."""


class RunUnverified(RunStopped, frozen=True, tag="run.unverified"):
    """The branch is delivered with known issues that the user accepted."""


class RunHalted(RunStopped, frozen=True, tag="run.halted"):
    """The run cannot continue without user action."""


class RunCancelled(RunStopped, frozen=True, tag="run.cancelled"):
    """The user cancelled the run."""


STATE_BY_STOP_EVENT: dict[type[RunStopped], LifecycleState] = {
    RunWaiting: "waiting",
    RunDelivered: "delivered",
    RunUnverified: "unverified",
    RunHalted: "halted",
    RunCancelled: "cancelled",
}


class TaskRequested(Event, frozen=True, tag="task.requested"):
    """Enqueues a task for a worker of `role` in `pool`."""

    task_id: str = field(name="task")
    role: Role
    pool: str
    work_branch: str = field(name="lane")
    base: str  # The commit at which the work branch diverged from its parent branch.
    head: str
    epoch: int = 0  # The run's resume count. A request from an earlier epoch is obsolete.
    merge_target: str = field(default="", name="onto")  # For a merge task, the parent work branch.
    feedback: str = ""  # The report of the failure that the task must address.


class TaskFinished(Event, frozen=True, tag="task.finished"):
    """The result and the total spend of a task."""

    task_id: str = field(name="task")
    result: TaskResult
    spend: Spend
    models: dict[str, Spend] = field(default_factory=dict)  # `spend`, broken down by model.


class TaskEvaluated(Event, frozen=True, tag="task.evaluated"):
    """The value of the stage's `passes` for a finished task. If the expression raised `error`, the task failed."""

    task_id: str = field(name="task")
    passed: bool
    error: str = ""


class BudgetAllocated(Event, frozen=True, tag="allowance.set"):
    """Sets the total that a task may spend before it must request more of the run's budget."""

    task_id: str = field(name="task")
    usd: float
    tokens: int
    spent: Spend


class GateRan(Event, frozen=True, tag="gate.ran"):
    """The result of one gate command."""

    task_id: str = field(name="task")
    gate: GateRun


class ChecksChanged(Event, frozen=True, tag="checks.changed"):
    """Declared check changes that will be merged into the trunk. A verifier must allow each before delivery."""

    task_id: str = field(name="task")
    changes: tuple[CheckChange, ...]


class StepSkipped(Event, frozen=True, tag="step.skipped"):
    """The stage's `when` is false, or an `ask` stage has no questions."""

    step: str


class StepAnnounced(Event, frozen=True, tag="step.announced"):
    """The step passed. `text` is its rendered `announce` template."""

    step: str
    text: str


class ItemsListed(Event, frozen=True, tag="items.listed"):
    """The value of the stage's `each` expression."""

    step: str
    items: tuple[Item, ...]


class WorkBranchCreated(Event, frozen=True, tag="lane.opened"):
    """Creates a work branch at the commit `base`."""

    work_branch: str = field(name="lane")
    base: str


class ReservationGranted(Event, frozen=True, tag="reservation.granted"):
    """Reserves `paths` and `resources` for `holder`, in addition to any existing reservation."""

    holder: str
    paths: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()


class ReservationReleased(Event, frozen=True, tag="reservation.released"):
    """Releases the reservation of `holder`, whose step has passed or failed."""

    holder: str
    is_completed: bool = field(default=False, name="done")


class RoundStarted(Event, frozen=True, tag="round.started"):
    """`loop` failed, so execution returns to the target step, and the listed stages run again."""

    loop: str
    target_step: str = field(name="to")
    round: int
    cap: int
    feedback: str
    rerun_stages: tuple[str, ...] = field(name="redo")
    reset_loop_stages: tuple[str, ...] = field(default=(), name="recount")  # Their round counters are reset.
    passed_gate_count: int = field(default=0, name="reached")
    failure_count: int = field(default=0, name="failures")
    # If not empty, only these items of `target_step` run again. The results of the others are retained.
    rerun_item_ids: tuple[str, ...] = field(default=(), name="only")


class RoundsGranted(Event, frozen=True, tag="rounds.granted"):
    """The user raised the round cap of `loop` by `rounds`."""

    loop: str
    rounds: int


class IssuesAccepted(Event, frozen=True, tag="issues.accepted"):
    """The user chose to deliver although `steps` failed."""

    loop: str
    steps: tuple[str, ...]
    issues: str


class FindingsDeferred(Event, frozen=True, tag="findings.filed"):
    """A `lenient` judge passed the work with these major findings open, so they are deferred."""

    step: str
    finding_ids: tuple[str, ...] = field(name="findings")


class UserInputRequested(Event, frozen=True, tag="person.asked"):
    """Requests answers to `questions` from the user, or an approval if there are no questions."""

    task_id: str = field(name="task")
    text: str
    questions: tuple[Question, ...] = ()
    commit: str = ""  # If set, the approval is valid only for this commit.


class UserInputReceived(Event, frozen=True, tag="person.answered"):
    """The user's response to an input request."""

    task_id: str = field(name="task")
    answer: AnswerResult


RunEvent = (
    RunStarted
    | RunResumed
    | RunForked
    | RunSteered
    | HaltRequested
    | RunWaiting
    | RunDelivered
    | RunUnverified
    | RunHalted
    | RunCancelled
    | TaskRequested
    | TaskFinished
    | TaskEvaluated
    | BudgetAllocated
    | GateRan
    | ChecksChanged
    | StepSkipped
    | StepAnnounced
    | ItemsListed
    | WorkBranchCreated
    | ReservationGranted
    | ReservationReleased
    | RoundStarted
    | RoundsGranted
    | IssuesAccepted
    | FindingsDeferred
    | UserInputRequested
    | UserInputReceived
    | InvalidMessageSkipped
)
