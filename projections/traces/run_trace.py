"""Converts a run's events to spans for the run and its slices, stages, tasks and gates.

Each span is emitted once, when it ends. An exported span is immutable, so the run's span ends at its first halt,
and each resumption creates a child span of it.
"""

from collections.abc import Iterable
from dataclasses import replace

from shipfold.events import run as ev
from shipfold.events.results import (
    MUTATION_GATE_KINDS,
    AnswerResult,
    BlockedResult,
    CheckResult,
    GateRun,
    JudgeResult,
    TaskResult,
)
from shipfold.projections.state.fold import apply_run_event
from shipfold.projections.state.identifiers import StepId, build_step_id
from shipfold.projections.state.outcomes import is_rejected_by_expression, is_reported_as_failed, needs_evaluation
from shipfold.projections.state.run import RunState, TaskState
from shipfold.projections.traces.spans import (
    Attributes,
    Measurement,
    Signal,
    Span,
    TraceIds,
    build_retry_measurement,
    build_spend_attributes,
    mark_span_failed,
)

# The events that workers and users may append between a task's result and its evaluation.
CONCURRENT_EVENTS = (
    ev.TaskFinished,
    ev.TaskEvaluated,
    ev.UserInputReceived,
    ev.BudgetAllocated,
    ev.GateRan,
    ev.ChecksChanged,
    ev.ReservationGranted,
    ev.RunSteered,
    ev.RunResumed,
    ev.HaltRequested,
)


class RunTrace:
    """The state of a run and its open spans. `trace_ids` is set when `run.started` is applied."""

    trace_ids: TraceIds

    def __init__(self) -> None:
        self.run = RunState()
        self.request_times: dict[tuple[str, int], float] = {}  # By task id and epoch.
        self._run_span: Span | None = None  # None before the start, and from a stop until the next resumption.
        self._step_spans: dict[str, Span] = {}  # By step id. A parent precedes its children.
        self._task_spans: dict[str, Span] = {}  # By task id.
        self._unevaluated_tasks: list[TaskState] = []  # Finished tasks whose spans wait for `task.evaluated`.

    def apply_event(self, event: ev.RunEvent) -> list[Signal]:
        """Apply `event`, and return the signals that it completes."""
        signals: list[Signal] = []
        # The scheduler evaluates first, so no evaluation follows any other event. Format 1 has no evaluations.
        if not isinstance(event, CONCURRENT_EVENTS):
            signals += self._finish_unevaluated_tasks()
        apply_run_event(self.run, event)
        if self.run.fold_error or not self.run.id:
            return signals + self.end_open_spans(event.time)
        return signals + self._trace_event(event)

    def end_open_spans(self, end_time: float) -> list[Signal]:
        """End the run's span and all of its open descendants at `end_time`, and return their signals."""
        run_span = self._run_span
        if run_span is None:
            return []
        self._run_span = None
        run = self.run
        signals = self._finish_unevaluated_tasks()
        signals += self._abort_task_spans(
            list(self._task_spans), end_time, f"not finished: the run is {run.state}"
        )
        signals += self._step_spans.values()
        self._step_spans.clear()

        stop_event = run.stop_event
        attributes: Attributes = {"shipfold.state": run.state, **build_spend_attributes(run.spend)}
        if stop_event and stop_event.commit:
            attributes |= {"vcs.ref.head.name": stop_event.branch, "vcs.ref.head.revision": stop_event.commit}
        run_span = replace(run_span, end_time=end_time, attributes=run_span.attributes | attributes)
        if stop_event and run.state in ("halted", "cancelled"):
            run_span = mark_span_failed(run_span, run.state, stop_event.reason)
        return [*signals, run_span]

    def _trace_event(self, event: ev.RunEvent) -> list[Signal]:
        """Start and end spans for `event`, already applied to `self.run`, and return the completed signals."""
        match event:
            case ev.RunStarted():
                self.trace_ids = TraceIds(event)
                self._start_run_span(event, self.trace_ids.derive_span_id("run"), self.trace_ids.caller_span_id)
            case ev.RunResumed() if not self._run_span:
                span_id = self.trace_ids.derive_span_id(event.id)
                self._start_run_span(event, span_id, parent_id=self.trace_ids.derive_span_id("run"))
            case ev.TaskRequested() | ev.UserInputRequested() if self._run_span:
                signals = self._abort_task_spans([event.task_id], event.time, "interrupted and requested again")
                self._start_task_span(event, self._run_span)
                return signals
            case ev.TaskFinished() | ev.UserInputReceived() if event.task_id in self._task_spans:
                task = self.run.tasks[event.task_id]
                if not needs_evaluation(task):
                    return self._finish_task(task, event.time)
                self._unevaluated_tasks.append(task)
            case ev.TaskEvaluated() if self.run.tasks[event.task_id] in self._unevaluated_tasks:
                task = self.run.tasks[event.task_id]
                self._unevaluated_tasks.remove(task)
                return self._finish_task(task, task.end_time or event.time)
            case ev.GateRan() if self._run_span:
                return [self._build_gate_span(event, self._task_spans.get(event.task_id, self._run_span))]
            case ev.RoundStarted():
                return [build_retry_measurement("round")]
            case ev.ReservationReleased() if event.holder in self._step_spans:
                step_ids = [
                    step_id for step_id in self._step_spans if self._is_step_in_group(step_id, event.holder)
                ]
                return [self._step_spans.pop(step_id) for step_id in step_ids]
            case ev.RunDelivered() | ev.RunUnverified() | ev.RunHalted() | ev.RunCancelled():
                return self.end_open_spans(event.time)
        return []

    def _start_run_span(self, event: ev.RunEvent, span_id: int, parent_id: int | None) -> None:
        start_event = self.run.start_event
        workflow_name = start_event.workflow.name
        attributes: Attributes = {
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": workflow_name,
            "shipfold.title": start_event.spec.title,
            "shipfold.resumed": isinstance(event, ev.RunResumed),
        }
        self._run_span = Span(span_id, parent_id, f"invoke_workflow {workflow_name}", event.time, 0, attributes)

    def _start_task_span(self, request: ev.TaskRequested | ev.UserInputRequested, run_span: Span) -> None:
        """Open a span for the task of `request`, under the span of its step."""
        task = self.run.tasks[request.task_id]
        step_span = self._ensure_step_spans(task, request, run_span)
        attributes: Attributes = {"shipfold.task": task.id, "shipfold.round": task.round}
        attributes |= _build_stage_attributes(task)
        if isinstance(request, ev.UserInputRequested):
            name = "ask a person"
            epoch = self.run.epoch
        else:
            name = f"invoke_agent {request.role}"
            epoch = request.epoch
            attributes |= {
                "gen_ai.operation.name": "invoke_agent",
                "gen_ai.agent.name": request.role,
                "gen_ai.conversation.id": f"{self.run.id}/{task.id}",
            }
        self.request_times[task.id, epoch] = request.time
        span_id = self.trace_ids.derive_task_span_id(task.id, epoch)
        self._task_spans[task.id] = Span(span_id, step_span.id, name, request.time, 0, attributes)

    def _ensure_step_spans(self, task: TaskState, request: ev.RunEvent, run_span: Span) -> Span:
        """Open any missing spans for the step of `task` and its enclosing groups, and return the innermost."""
        workflow_index = self.run.workflow_index
        stage_name = task.stage.name
        groups = workflow_index.list_enclosing_groups(stage_name, task.item_ids)
        step_ids = [step_id for _, step_id in reversed(groups)]
        step_ids.append(build_step_id(stage_name, task.item_ids[: workflow_index.get_item_depth(stage_name)]))
        parent_span = run_span
        for step_id in step_ids:
            if step_id not in self._step_spans:
                attributes: Attributes = {"shipfold.stage": step_id.stage_name, "shipfold.step": str(step_id)}
                span_id = self.trace_ids.derive_span_id(step_id, request.id)
                self._step_spans[step_id] = Span(
                    span_id, parent_span.id, f"stage {step_id}", request.time, request.time, attributes
                )
            parent_span = self._step_spans[step_id]
        return parent_span

    def _finish_unevaluated_tasks(self) -> list[Signal]:
        signals: list[Signal] = []
        for task in self._unevaluated_tasks:
            signals += self._finish_task(task, task.end_time or task.start_time)
        self._unevaluated_tasks = []
        return signals

    def _finish_task(self, task: TaskState, end_time: float) -> list[Signal]:
        """End the span of `task` with its verdict and spend. Return the span and the task's duration."""
        span = self._end_task_span(task.id, end_time)
        attributes = span.attributes | build_spend_attributes(task.spend) | _build_verdict_attributes(task.result)
        span = replace(span, attributes=attributes)
        if task.result and is_reported_as_failed(task):
            error_type = "passes" if is_rejected_by_expression(task) else str(attributes["shipfold.verdict"])
            span = mark_span_failed(span, error_type, task.result.summary)
        return [span, Measurement("task_time", end_time - span.start_time, _build_stage_attributes(task))]

    def _abort_task_spans(self, task_ids: Iterable[str], end_time: float, reason: str) -> list[Signal]:
        """End the open spans of `task_ids` with the error `reason`, and return them."""
        return [
            mark_span_failed(self._end_task_span(task_id, end_time), "stopped", reason)
            for task_id in task_ids
            if task_id in self._task_spans
        ]

    def _end_task_span(self, task_id: str, end_time: float) -> Span:
        """Remove and return the span of `task_id`, extending its ancestor step spans to `end_time`."""
        span = self._task_spans.pop(task_id)
        ancestor_id = span.parent_id
        for step_id, step_span in reversed(list(self._step_spans.items())):
            if step_span.id == ancestor_id:
                self._step_spans[step_id] = replace(step_span, end_time=max(end_time, step_span.end_time))
                ancestor_id = step_span.parent_id
        return replace(span, end_time=end_time)

    def _is_step_in_group(self, step_id: str, group_step_id: str) -> bool:
        """Return whether `step_id` is `group_step_id` or is nested in it."""
        step = StepId(step_id)
        group_step = StepId(group_step_id)
        stage_name = step.stage_name
        enclosing_names = {stage_name, *(parent.name for parent in self.run.workflow_index.parents[stage_name])}
        return group_step.stage_name in enclosing_names and step.has_item_prefix(group_step.item_ids)

    def _build_gate_span(self, event: ev.GateRan, parent_span: Span) -> Span:
        """Return the span of a gate run. A mutation check is expected to fail, so it never has an error."""
        gate = event.gate
        is_mutation_check = gate.kind in MUTATION_GATE_KINDS
        attributes: Attributes = {
            "shipfold.task": event.task_id,
            "shipfold.gate.command": gate.command,
            "shipfold.verdict": _get_gate_verdict(gate),
            "vcs.ref.head.revision": gate.commit,
            **{f"shipfold.gate.tests.{outcome}": test_count for outcome, test_count in gate.counts.items()},
        }
        if gate.exit_status is not None:
            attributes["process.exit.code"] = gate.exit_status
        name = f"probe {gate.kind}" if is_mutation_check else f"gate {gate.kind}"
        span_id = self.trace_ids.derive_span_id(event.id)
        span = Span(span_id, parent_span.id, name, event.time - gate.seconds, event.time, attributes)
        if gate.passed or is_mutation_check:
            return span
        return mark_span_failed(span, "red", ", ".join(gate.failing))


def _build_stage_attributes(task: TaskState) -> Attributes:
    return {"shipfold.stage": task.stage.name, "shipfold.role": task.stage.assigned_role}


def _get_gate_verdict(gate: GateRun) -> str:
    """Return the `shipfold.verdict` of `gate`. Users' queries match these values, so they differ from the UI's."""
    if gate.kind in MUTATION_GATE_KINDS:
        return "noticed" if gate.passed else "unnoticed"
    return "green" if gate.passed else "red"


def _build_verdict_attributes(result: TaskResult | None) -> Attributes:
    match result:
        case CheckResult():
            return {"shipfold.verdict": "green" if result.passed else "red"}
        case JudgeResult():
            return {"shipfold.verdict": result.verdict, "shipfold.findings": len(result.findings)}
        case AnswerResult():
            return {"shipfold.verdict": "approved" if result.approved else "rejected"}
        case BlockedResult():
            return {"shipfold.verdict": "blocked"}
        case _:
            return {"shipfold.verdict": "done"}
