"""Tries the commands of `gates.optional` on the base commit. Those that pass become format gates."""

from msgspec.structs import replace

from shipfold.actors.gates.runner import open_gate_runner
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.results import CheckResult


async def check_optional_gates(context: TaskContext, baseline: CheckResult) -> CheckResult:
    """Return `baseline` with the runs of the optional commands that pass, and a summary that names the others."""
    run = context.run
    commands = [command for command in run.gates.optional if command not in run.gates.format]
    if not (commands and baseline.passed and baseline.gates) or run.has_build_started:
        return baseline
    passed_runs = []
    dropped_commands = []
    async with open_gate_runner(context, baseline.commit) as runner:
        for command in commands:
            gate_run = runner.find_cached_run("format", command) or await runner.run_gate("format", command)
            if gate_run.passed:
                passed_runs.append(gate_run)
            else:
                dropped_commands.append(f"`{command}`")
    summary = baseline.summary
    if dropped_commands:
        summary += f"; optional gates dropped for failing on the base commit: {', '.join(dropped_commands)}"
    return replace(baseline, gates=(*passed_runs, *baseline.gates), summary=summary)
