"""A scripted model with non-idempotent commands, and an audit of its run for repeated or lost work."""

import threading
import time
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from shipfold.bus.history import create_list_history
from shipfold.events import subjects
from shipfold.events.journal import EffectCompleted, ModelCalled, ModelReplied
from shipfold.ops import bootstrap
from shipfold.ops.queries import run_lookup
from shipfold.projections.state.identifiers import TaskId
from tests.support.environment import MODEL, run_git
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import ScriptedModel, build_finish_call, build_write_calls

BUILD_TASK_ID = "build/one#1"
DEFAULT_MODEL_NAME = MODEL.partition("/")[2]


class RecordedRequest(NamedTuple):
    model_name: str
    task_id: str
    turn: int
    time: float


class AppendingModel(ScriptedModel):
    """Each slice runs `command_count` commands, each of which appends a line and then runs `trailing_command`.

    An override for a build task is called only for its side effects. `requests` records every request.
    """

    def __init__(self, *names, command_count=2, trailing_command="true", **options):
        super().__init__(*names, **options)
        self.command_count = command_count
        self.trailing_command = trailing_command
        self.requests = []

    def __call__(self, request):
        self.requests.append(RecordedRequest(request.body["model"], request.task_id, request.turn, time.time()))
        if request.stage != "build":
            return super().__call__(request)
        if hook := self.overrides.get(request.task_id):
            hook(request)
        slice_name = "/".join(TaskId(request.task_id).step.item_ids)
        if request.turn <= self.command_count:
            return call_tool("run", command=f"echo {request.turn} >> {slice_name}.txt; {self.trailing_command}")
        if request.turn == self.command_count + 1:
            return build_write_calls(slice_name)
        return build_finish_call()

    def build_plan_items(self):
        return [item | {"paths": [*item["paths"], f"{item['id']}.txt"]} for item in super().build_plan_items()]


@dataclass
class AuditResult:
    """The final state and tree of a run, and counts that are all zero for a correct run."""

    state: str
    tree_id: str = ""
    repeated_request_count: int = 0  # Requests sent after their reply had been recorded.
    unjournaled_request_count: int = 0  # Requests without a `model.called` event, which no budget includes.
    repeated_effect_count: int = 0
    lost_line_count: int = 0  # Lines that a command wrote but the delivered tree lacks.


async def audit_run(bus, run_id, script, model_name=DEFAULT_MODEL_NAME):
    """Compare the journals and delivery of `run_id` with the requests that `script` received for `model_name`."""
    run = (await run_lookup.load_run(bus, run_id)).state
    result = AuditResult(run.state)
    model_requests = [request for request in script.requests if request.model_name == model_name]
    for task_id in run.tasks:
        journal = create_list_history(bus.log, subjects.get_journal_address(run.id, task_id))
        task_requests = [request for request in model_requests if request.task_id == task_id]
        _audit_journal(result, await journal.apply_new_events(), task_requests)
    if run.delivery:
        _audit_branch(result, run.start_event.repo, run.delivery.branch, script)
    return result


def _audit_journal(result, events, requests):
    """Add the repeated requests, unjournaled requests and repeated effects of one task to `result`."""
    reply_times = dict(enumerate((event.time for event in events if isinstance(event, ModelReplied)), 1))
    for request in requests:
        if request.turn in reply_times and request.time > reply_times[request.turn]:
            result.repeated_request_count += 1
    journaled_count = sum(isinstance(event, ModelCalled) for event in events)
    result.unjournaled_request_count += max(0, len(requests) - journaled_count)
    effect_counts = Counter(event.effect for event in events if isinstance(event, EffectCompleted))
    result.repeated_effect_count += effect_counts.total() - len(effect_counts)


def _audit_branch(result, repo, branch, script):
    """Add the tree of `branch` to `result`, and count extra branches, ref updates and duplicated or lost lines."""
    result.tree_id = run_git(repo, "rev-parse", f"{branch}^{{tree}}")
    all_branches = run_git(repo, "for-each-ref", "--format=%(refname:short)", "refs/heads").split()
    result.repeated_effect_count += len(set(all_branches) - {branch, "main"})
    result.repeated_effect_count += len(run_git(repo, "reflog", "show", branch).splitlines()[1:])
    expected_lines = Counter(str(turn) for turn in range(1, script.command_count + 1))
    for slice_name in script.names:
        actual_lines = Counter(run_git(repo, "show", f"{branch}:{slice_name}.txt").split())
        result.repeated_effect_count += (actual_lines - expected_lines).total()
        result.lost_line_count += (expected_lines - actual_lines).total()


async def assert_clean_delivery(script):
    """Assert that the latest run was delivered with no repeated or lost work."""
    async with bootstrap.open_bus() as bus:
        result = await audit_run(bus, await run_lookup.resolve_run_id(bus, None), script)
    assert result == AuditResult("delivered", result.tree_id)


def create_blocking_model(turn, **options):
    """Return an AppendingModel that blocks the first request for `turn` of BUILD_TASK_ID.

    It sets its `blocked` event when that request arrives, and replies once its `released` event is set.
    """
    script = AppendingModel("one", **options)
    script.blocked = threading.Event()
    script.released = threading.Event()

    def block_request(request):
        if request.turn == turn and not script.blocked.is_set():
            script.blocked.set()
            script.released.wait(200)

    script.overrides[BUILD_TASK_ID] = block_request
    return script


def prepare_run_with_writable_directory(environment, script, directory):
    """Create `directory`, and return the CLI arguments of a run of `script` whose commands may write to it."""
    directory.mkdir()
    return ["run", *environment.prepare_run_arguments(script), "--set", f'sandbox.write=["{directory}"]']


def prepare_hanging_run(environment):
    """Prepare a run whose first command edits a file, starts a daemon and hangs.

    Return the script, the CLI arguments, and a path that exists once the command has started.
    """
    marker_path = environment.directory / "external/started"
    script = AppendingModel(
        "one", trailing_command=f"if mkdir {marker_path}; then setsid sleep 600 & sleep 600; fi"
    )
    return script, prepare_run_with_writable_directory(environment, script, marker_path.parent), marker_path
