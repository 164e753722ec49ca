"""The invariants of a run, checked against every event as the simulated server stores it."""

from collections import Counter, defaultdict

from msgspec.structs import replace

from shipfold.events import journal as journal_events
from shipfold.events import run as ev
from shipfold.events import subjects
from shipfold.events.codec import encode_event
from shipfold.events.results import AnswerResult, BuildResult, MergeResult
from shipfold.projections.reports.status import get_status
from shipfold.projections.scheduler.decide import decide_next_event
from shipfold.projections.state import fold, transcript
from shipfold.projections.state.identifiers import build_step_id
from shipfold.projections.state.run import RunState

RUN_ID = "r"
RUN_ADDRESS = subjects.get_run_address(RUN_ID)
COST_TOLERANCE_USD = 1e-6

LOG_CONSISTENCY = "log consistency"
NO_DUPLICATE_WORK = "no duplicate work"
NO_LOST_WORK = "no lost work"
VERIFIED_DELIVERY = "verified delivery"
BOUNDED_EXECUTION = "bounded execution"
SAFE_EFFECTS = "safe effects"

# The events that a user or worker may append. Any other event must equal the result of `decide_next_event`.
_INPUT_EVENTS = (
    ev.RunStarted,
    ev.RunResumed,
    ev.RunCancelled,
    ev.HaltRequested,
    ev.UserInputReceived,
    ev.TaskFinished,
    ev.BudgetAllocated,
)


def _encode_without_metadata(event):
    return encode_event(replace(event, id="", time=0.0, cause_id="", position=0, format_version=0))


class InvariantChecker:
    """Folds the log independently of the workers. `trace` describes each event up to the first violation."""

    def __init__(self):
        self.violations = []
        self.trace = []
        self.run = RunState()
        self._transcripts = defaultdict(transcript.Transcript)  # By task id.
        self._claims = {}  # The writer and cause id of the latest claim, by task id.
        self._event_counts = Counter()  # By subject filter.
        self._journaled_call_counts = Counter()  # By task id and turn.
        self._actual_call_counts = Counter()  # By task id and turn.
        self._billed_usd = 0.0
        self._ancestors = defaultdict(frozenset)  # By commit. Each set includes the commit itself.
        self._merged_commits = frozenset()

    def check_invariant(self, condition, invariant, message):
        """Record a violation of `invariant` with `message` unless `condition` is true."""
        if not condition:
            self.violations.append(f"{invariant}: {message} (at event {len(self.trace)})")

    def observe_event(self, writer, subject_filter, data):
        """Check and apply the event `data`, which `writer` appended to the history at `subject_filter`."""
        if self.violations:  # Later violations are consequences of the first.
            return
        self.trace.append(f"{writer} {subject_filter} {data[:400].decode(errors='replace')}")
        task_id = "" if subject_filter == RUN_ADDRESS.subject_filter else subject_filter.split(".")[-1]
        address = subjects.get_journal_address(RUN_ID, task_id) if task_id else RUN_ADDRESS
        event = address.decode_event(data)
        self._event_counts[subject_filter] += 1
        is_in_order = event.position == self._event_counts[subject_filter]
        self.check_invariant(is_in_order, LOG_CONSISTENCY, f"{subject_filter} has forked")
        try:
            if task_id:
                self._observe_journal_event(writer, task_id, event)
            else:
                self._observe_run_event(event)
        except Exception as error:
            self.check_invariant(False, LOG_CONSISTENCY, f"cannot apply the event: {error!r}")

    def record_model_call(self, task_id, turn, usd):
        """Bill `usd` for a call, and check that it was journaled first and is within the budget."""
        self._actual_call_counts[task_id, turn] += 1
        self._billed_usd += usd
        is_journaled = self._actual_call_counts[task_id, turn] <= self._journaled_call_counts[task_id, turn]
        self.check_invariant(is_journaled, NO_DUPLICATE_WORK, f"{task_id} made an unjournaled model call")
        is_within_budget = self._billed_usd <= self.run.settings.budget + COST_TOLERANCE_USD
        self.check_invariant(is_within_budget, BOUNDED_EXECUTION, "the budget is exceeded")

    def record_commit(self, commit, *parents):
        self._ancestors[commit] = frozenset({commit}).union(*(self._ancestors[parent] for parent in parents))

    def check_workspace_content(self, task_id, actual, expected):
        message = f"workspace of {task_id}: expected {expected!r}, got {actual!r}"
        self.check_invariant(actual == expected, NO_LOST_WORK, message)

    def check_delivery_effect(self, context, worker):
        """Check that `worker` delivers on the repository's host, after recording its intent and with approval."""
        run = context.run
        is_repository_host = context.host.id == self.run.start_event.host
        self.check_invariant(is_repository_host, SAFE_EFFECTS, f"{worker} delivered on the wrong host")
        intended_effects = self._transcripts[context.task.id].intended_effects
        self.check_invariant(intended_effects, SAFE_EFFECTS, "an effect was not recorded as intended")
        if not run.is_task_active(context.request):
            return
        for stage_name in run.workflow_index.dependencies.get(context.stage.name, ()):
            task = run.steps.get(build_step_id(stage_name, context.task.item_ids))
            if task and task.stage.kind == "ask" and task.step not in run.waived_steps:
                is_approved = isinstance(task.result, AnswerResult) and task.result.approved
                self.check_invariant(is_approved, SAFE_EFFECTS, f"{task.step} was not approved")

    def check_worker_state(self, worker, run):
        is_equal = get_status(run) == get_status(self.run)
        self.check_invariant(is_equal, LOG_CONSISTENCY, f"the state of {worker} differs from the log")

    def _observe_journal_event(self, writer, task_id, event):
        task_transcript = self._transcripts[task_id]
        is_unfinished = task_transcript.result is None
        self.check_invariant(is_unfinished, NO_DUPLICATE_WORK, f"{task_id} has an event after its result")
        if isinstance(event, journal_events.TaskClaimed):
            self._claims[task_id] = (writer, event.cause_id)
        holds_claim = self._claims[task_id] == (writer, event.cause_id)
        self.check_invariant(holds_claim, NO_DUPLICATE_WORK, f"a replaced worker wrote to {task_id}")
        if isinstance(event, journal_events.ModelCalled):
            self._journaled_call_counts[task_id, event.turn] += 1
            is_next_turn = event.turn == task_transcript.turn_count + 1
            self.check_invariant(is_next_turn, NO_DUPLICATE_WORK, f"{task_id} repeats turn {event.turn}")
        transcript.apply_journal_event(task_transcript, event)

    def _observe_run_event(self, event):
        if not isinstance(event, _INPUT_EVENTS):
            expected_event = decide_next_event(self.run)
            is_expected = expected_event and _encode_without_metadata(expected_event) == _encode_without_metadata(
                event
            )
            self.check_invariant(is_expected, LOG_CONSISTENCY, f"{event.type} is not the scheduler's next event")
        match event:
            case ev.TaskFinished():
                self._observe_task_result(event)
            case ev.RunDelivered():
                self._check_delivery(event)
            case ev.HaltRequested():
                self.check_invariant(not event.is_bug, BOUNDED_EXECUTION, event.reason)
            case ev.RunHalted():
                self.check_invariant(event.reason, BOUNDED_EXECUTION, "a halt has no reason")
        fold.apply_run_event(self.run, event)

    def _observe_task_result(self, event):
        """Check `event` against the task's journal, and record the commits that it adds to the trunk."""
        task_transcript = self._transcripts[event.task_id]
        matches_journal = (event.result, event.spend) == (task_transcript.result, task_transcript.spend)
        self.check_invariant(
            matches_journal, NO_LOST_WORK, f"the result of {event.task_id} differs from its journal"
        )
        request = self.run.tasks[event.task_id].request
        if isinstance(event.result, MergeResult) and request.merge_target == ev.TRUNK:
            self._merged_commits |= self._ancestors[event.result.commit]
        if isinstance(event.result, BuildResult) and request.work_branch == ev.TRUNK:
            self._merged_commits |= self._ancestors[event.result.head]

    def _check_delivery(self, event):
        run = self.run
        is_trunk_head = event.commit == run.trunk_head == run.delivery.commit
        self.check_invariant(is_trunk_head, VERIFIED_DELIVERY, "the delivered commit is not the trunk's head")
        self.check_invariant(not run.accepted_issues, VERIFIED_DELIVERY, "delivered with accepted issues")
        has_open_tasks = any(task.stage.destination != "partial" for task in run.open_tasks.values())
        self.check_invariant(not has_open_tasks, VERIFIED_DELIVERY, "delivered with open tasks")
        has_all_commits = self._merged_commits <= self._ancestors[event.commit]
        self.check_invariant(has_all_commits, NO_LOST_WORK, "a merged commit is missing")
        is_spend_complete = event.spend.usd >= self._billed_usd - COST_TOLERANCE_USD
        self.check_invariant(is_spend_complete, BOUNDED_EXECUTION, "the recorded spend is below the billed amount")
