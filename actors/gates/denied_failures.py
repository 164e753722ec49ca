"""Finds gates that fail on the base commit because of the sandbox, which no change to the project can repair."""

from collections.abc import Sequence

from shipfold.actors.gates.gate_results import read_gate_output
from shipfold.actors.gates.setting_flags import format_allow_skips_flag, format_set_flag
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.sandbox.network.denials import find_denied_targets
from shipfold.actors.workspace.diagnostics import build_sandbox_hint, explain_hidden_copies, find_denied_paths
from shipfold.events.results import GateRun


async def explain_denied_failure(context: TaskContext, failed_runs: Sequence[GateRun]) -> str:
    """Return a halt reason with the required grant, or "" if no output of `failed_runs` shows a denial."""
    settings = context.run.settings
    accepted_targets = settings.allow_skips_without
    for gate_run in failed_runs:
        output = await read_gate_output(context.bus.blobs, gate_run)
        heading = f"`{gate_run.command}` fails on the base commit."
        # Per-test results show that Python loaded the redirect to the workspace, which is on PYTHONPATH too.
        if not gate_run.test_results_blob and (advice := explain_hidden_copies(context, output)):
            return f"{heading} {advice}"
        if targets := [target for target in find_denied_targets(output) if target not in accepted_targets]:
            grant_flag = format_set_flag("sandbox.hosts", targets)
            advice = (
                f"The sandbox denied its connections to {', '.join(targets)}.\n"
                f"To allow them, for agents' commands too: {grant_flag} (with :PORT unless it is 80 or 443)"
            )
        elif targets := [path for path in find_denied_paths(context, output) if path not in accepted_targets]:
            advice = await build_sandbox_hint(context, f"$ {gate_run.command}\n{output}")
        else:
            continue
        accept_flag = format_allow_skips_flag(settings, targets)
        return f"{heading} {advice}\nTo start from the failing base commit instead: {accept_flag}"
    return ""
