"""A harness that runs the scheduler without I/O: tests supply task results and assert on the resulting state."""

import tempfile
from pathlib import Path

from msgspec.structs import replace

from shipfold.events.results import (
    AnswerResult,
    BuildResult,
    CheckResult,
    DeliveryResult,
    DiagnosisResult,
    DocumentResult,
    JudgeResult,
    MergeResult,
    PlanResult,
)
from shipfold.events.run import RunStarted, TaskFinished, UserInputReceived
from shipfold.events.settings import Gates, Settings
from shipfold.events.value_objects import Criterion, Finding, Item, Spec, Spend
from shipfold.ops.workflows import loader
from shipfold.projections.scheduler.decide import decide_next_event
from shipfold.projections.state.fold import apply_run_event
from shipfold.projections.state.run import RunState

MAJOR_FINDING = Finding("major", "Wrong", "It fails.", "a.py", 1)
FIX_VERDICT = JudgeResult("fix", "c", (MAJOR_FINDING,), summary="wrong")
MAX_EVENTS = 50_000


def make_failed_check(failure_count=1, passed_gate_count=1):
    return CheckResult(
        False, "c", passed_gate_count=passed_gate_count, failure_count=failure_count, summary="tests failed"
    )


def make_item(item_id, *dependencies, **fields):
    """Return an item that changes `ITEM_ID.py`, unless `fields` has other `paths`."""
    fields.setdefault("paths", (f"{item_id}.py",))
    return Item(item_id, item_id, dependencies=dependencies, **fields)


def load_test_workflow(source):
    """Load `source`, which is the name of a built-in workflow or the text of a workflow file."""
    if "\n" not in source:
        return loader.load_workflow(source)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "custom.toml").write_text(source)
        return loader.load_workflow("custom.toml", Path(directory))


class DeciderHarness:
    """An in-memory run. `workflow` is a Workflow or a source for `load_test_workflow`; plans return `items`."""

    def __init__(self, workflow, *items, publishes=False, detected_gate_kinds=(), **settings):
        self.run = RunState()
        self.events = []
        self.items = items or (make_item("a"),)
        if isinstance(workflow, str):
            workflow = load_test_workflow(workflow)
        spec = Spec("Title", (), (Criterion("C1", "It works."),))
        settings.setdefault("gates", Gates(test=("test",)))
        start_event = RunStarted("r", "/repo", "base", spec, workflow, Settings(**settings), publishes=publishes)
        self.append_event(replace(start_event, detected_gate_kinds=detected_gate_kinds))

    def append_event(self, event):
        """Append `event`, and then events from `decide_next_event` until it returns None."""
        while event:
            self.events.append(replace(event, id=str(len(self.events)), time=float(len(self.events))))
            apply_run_event(self.run, self.events[-1])
            assert len(self.events) < MAX_EVENTS, "decide_next_event does not terminate"
            event = decide_next_event(self.run)
        return self

    @property
    def open_task_ids(self):
        return list(self.run.open_tasks)

    def finish_task(self, task_id, result=None, spend=None):
        """Finish the open task `task_id` with `result`, or with a passing result."""
        result = result or self.make_passing_result(self.run.open_tasks[task_id])
        if isinstance(result, AnswerResult):
            return self.append_event(UserInputReceived(task_id, result))
        return self.append_event(TaskFinished(task_id, result, spend or Spend()))

    def run_until(self, task_id=None, **results_by_stage):
        """Finish tasks in request order until `task_id` is open, or until no task is open.

        A task passes unless `results_by_stage` has a result for its stage, or a function of the task.
        """
        while self.run.state == "running" and self.run.task_requests and task_id not in self.run.open_tasks:
            task = self.run.open_tasks[self.run.task_requests[0].task_id]
            result = results_by_stage.get(task.stage.name)
            self.finish_task(task.request.task_id, result(task) if callable(result) else result)
        if task_id is not None:
            assert task_id in self.run.open_tasks, f"{task_id} was not requested; open: {self.open_task_ids}"
        return self

    def make_passing_result(self, task):
        """Return a result with which `task` passes. A judge closes the open findings of its step."""
        stage = task.stage
        choices = {name: values[0] for name, values in stage.choices.items()}
        match stage.kind:
            case "write":
                return DocumentResult("text", choices=choices)
            case "plan":
                return PlanResult(self.items, choices=choices)
            case "build":
                return BuildResult(head=f"built by {task.id}")
            case "check":
                return CheckResult(True, task.request.head)
            case "judge":
                open_findings = self.run.review.list_open_findings()
                finding_ids = tuple(record.finding.id for record in open_findings if record.step == task.step)
                return JudgeResult("ship", task.request.head, closed_finding_ids=finding_ids, choices=choices)
            case "diagnose":
                return DiagnosisResult(stage.routes[0] if stage.routes else "", ("cause",))
            case "ask":
                return AnswerResult()
            case "deliver" if stage.is_merge:
                return MergeResult(f"merged by {task.id}")
            case "deliver":
                return DeliveryResult(task.request.head, stage.destination)
