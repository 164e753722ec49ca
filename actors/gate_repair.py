"""The planner's setup task: replaces detected commands that fail on the base commit with ones that run tests."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from shipfold.actors.agent import turn_policy
from shipfold.actors.agent.loop import FinishTool, run_agent
from shipfold.actors.agent.tool_schema import ArgumentField, define_arguments
from shipfold.actors.analysis import file_types, startup_errors
from shipfold.actors.gates import repair_cache
from shipfold.actors.gates.baseline import explain_unusable_gate, format_failure_with_hint, run_full_gates
from shipfold.actors.gates.broken_gates import ALLOW_BROKEN_BASE_ADVICE, find_broken_gate, get_spec_text
from shipfold.actors.gates.denied_failures import explain_denied_failure
from shipfold.actors.gates.gate_results import has_run_no_tests, read_gate_output
from shipfold.actors.gates.trial import run_trial
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.sandbox.command import truncate_middle
from shipfold.events.results import BlockedResult, DocumentResult, GateRun
from shipfold.events.settings import Gates

_COMMAND_DESCRIPTIONS = {
    "setup": "Commands that install the dependencies into a clean checkout.",
    "format": "Formatters and linters, in checking mode.",
    "build": "Compilers, code generators and type checkers.",
    "test": "Commands that run every test.",
}
_RESUBMISSION_ADVICE = "If no command can fix that, call `finish` again."


class _Problem(NamedTuple):
    """A defect of the gates. Unless it `is_fatal`, the run can continue with it."""

    message: str
    is_fatal: bool = False
    advice: str = ""  # For the user, if the run halts.


async def repair_gates(context: TaskContext) -> DocumentResult | BlockedResult:
    """Run the gates on the base commit, and call a model only if the detected ones have a problem.

    The result has `gates` if they were repaired, and is blocked if a fatal problem remains.
    """
    run = context.run
    paths = await context.store.list_files(context.request.head)
    if run.has_build_started or not run.detected_gate_kinds or file_types.has_only_documentation(paths):
        return DocumentResult("", summary="there are no detected commands to check")
    gate_runs = await run_full_gates(context, context.request.head) if run.gates.test else []
    problem = await _find_problem(context, gate_runs, paths)
    if problem is None:
        return DocumentResult("", summary="the detected commands need no repair")
    if any(gate_run.exit_status is None for gate_run in gate_runs):
        return BlockedResult(summary=problem.message)  # Only the user can raise a limit.

    fields = [ArgumentField("summary", str, "What was wrong with the detected commands, in one sentence.")]
    for kind in run.detected_gate_kinds:
        fields.append(ArgumentField(kind, tuple[str, ...], _COMMAND_DESCRIPTIONS[kind]))
    accept = partial(_verify_commands, context, paths, _count_tests(gate_runs, "passed"))
    result = await run_agent(
        context,
        FinishTool(define_arguments("Submit the commands.", fields), accept),
        # Later runs reuse the result, so it must not depend on this run's spec.
        prompt_variables={"spec": None, "criteria": [], "required_files": [], "gate_problem": problem.message},
    )
    if isinstance(result, DocumentResult):
        return result
    if not problem.is_fatal:
        return DocumentResult("", summary=f"the detected commands are unchanged: {result.summary}")
    lines = (
        problem.message,
        f"The planner found no commands that work: {result.summary}",
        "Set them with --gate and --set gates.setup=COMMAND, or in shipfold.toml.",
        problem.advice,
    )
    return BlockedResult(summary="\n".join(lines).rstrip())


async def _find_problem(context: TaskContext, gate_runs: list[GateRun], paths: list[str]) -> _Problem | None:
    """Return the most severe problem that `gate_runs` show, or None. `paths` are the files of their commit."""
    failed_runs = [gate_run for gate_run in gate_runs if not gate_run.passed]
    if message := await explain_unusable_gate(context, failed_runs):
        return _Problem(message, is_fatal=True)
    if broken_gate := await find_broken_gate(context, failed_runs):
        message = await format_failure_with_hint(context, broken_gate.heading, broken_gate.gate_run)
        return _Problem(message, is_fatal=True, advice=ALLOW_BROKEN_BASE_ADVICE)
    if not file_types.has_tests(paths) or await explain_denied_failure(context, failed_runs):
        return None
    if not gate_runs:
        return _Problem("The project has tests, but no test command was detected.")
    for gate_run in failed_runs:
        if heading := await _describe_wrong_command(context, gate_run):
            return _Problem(await format_failure_with_hint(context, heading, gate_run))
    return None


async def _describe_wrong_command(context: TaskContext, failed_run: GateRun) -> str:
    """Return why `failed_run` suggests a wrong command instead of a defect in the project, or ""."""
    if failed_run.kind in context.run.detected_gate_kinds:
        if failed_run.kind == "format":
            return "A linter or formatter rejects the base commit."
        if has_run_no_tests(failed_run):
            return "A test command executes no test."
    output = await read_gate_output(context.bus.blobs, failed_run)
    if modules := startup_errors.list_unrequested_modules(output, get_spec_text(context.run)):
        return f"Tests import modules that are not installed: {', '.join(modules)}."
    return ""


async def _verify_commands(
    context: TaskContext, paths: list[str], min_passed_count: int, arguments: Struct
) -> DocumentResult | list[str]:
    """Run the submitted commands on a clean checkout. Store and return them, or return the errors."""
    commands_by_kind = asdict(arguments)
    summary = commands_by_kind.pop("summary")
    gates = replace(context.run.gates, **commands_by_kind)
    if message := gates.describe_blank_command():
        return [f"{message}."]
    if not gates.test:
        return ["`test` is empty: give at least one command."]
    gate_runs = await run_trial(context, gates)
    problem = await _find_problem(context, gate_runs, paths)
    if problem and problem.is_fatal:
        return [problem.message]
    if errors := _validate_trial(gate_runs, min_passed_count, _needs_test_results(context, gates, paths)):
        return [*errors, truncate_middle(await read_gate_output(context.bus.blobs, gate_runs[-1]))]
    if problem and not turn_policy.was_reported(context.transcript, _RESUBMISSION_ADVICE):
        return [problem.message, _RESUBMISSION_ADVICE]
    start_event = context.run.start_event
    repair_path = repair_cache.get_repair_path(context.host.home, start_event.repo, start_event.detection_key)
    repair_cache.store_repair(repair_path, {kind: list(commands) for kind, commands in commands_by_kind.items()})
    return DocumentResult("", summary=summary, gates=gates)


def _needs_test_results(context: TaskContext, gates: Gates, paths: list[str]) -> bool:
    """Return whether an exit status is insufficient. It never suffices for a test command that a model wrote."""
    test_paths = filter(file_types.is_test_code, paths)
    return gates.test != context.run.gates.test or any(map(file_types.has_reporting_runner, test_paths))


def _validate_trial(gate_runs: list[GateRun], min_passed_count: int, needs_test_results: bool) -> list[str]:
    """Return the reasons for which `gate_runs` are no evidence that the project's own tests executed."""
    errors = []
    passed_count = _count_tests(gate_runs, "passed")
    if needs_test_results and not passed_count + _count_tests(gate_runs, "failed"):
        errors.append(
            "shipfold received the result of no test. If it does not recognize the runner, make the runner "
            "write JUnit XML to the pipe $SHIPFOLD_JUNIT."
        )
    elif passed_count < min_passed_count:
        errors.append(f"{passed_count} tests passed, but {min_passed_count} passed with the detected commands.")
    if rewritten_paths := sorted({path for gate_run in gate_runs for path in gate_run.rewritten_paths}):
        errors.append(f"The commands must not modify the project, but they changed {', '.join(rewritten_paths)}.")
    return errors


def _count_tests(gate_runs: Sequence[GateRun], outcome: str) -> int:
    return sum(gate_run.counts.get(outcome, 0) for gate_run in gate_runs)
