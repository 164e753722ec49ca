"""One case of the crash sweep: a real run that is killed after a given number of appends, and then resumed."""

import signal

from shipfold.ops import bootstrap
from shipfold.ops.queries import run_lookup
from tests.support.crash_injection.audit import AppendingModel, audit_run, prepare_run_with_writable_directory
from tests.support.crash_injection.processes import ForkedCommand, find_orphaned_processes


async def run_with_crashes(environment, *append_counts):
    """Kill the run, and then each resumption, after the corresponding number of `append_counts`.

    Return the number of kills, and a dict with the audit result, the request and command counts and any orphans.
    """
    command_log = environment.directory / "external/commands.log"
    script = AppendingModel("one", trailing_command=f"echo ran >> {command_log}")
    arguments = prepare_run_with_writable_directory(environment, script, command_log.parent)
    kill_count = 0
    for append_count in (*append_counts, 0):
        with ForkedCommand(environment.directory, *arguments, kill_after_appends=append_count) as process:
            exit_status = process.wait_for_exit()
        if exit_status != -signal.SIGKILL:
            break
        arguments = ["resume"]
        kill_count += 1
    assert exit_status == 0, process.output
    async with bootstrap.open_bus() as bus:
        audit_result = await audit_run(bus, await run_lookup.resolve_run_id(bus, None), script)
    # In this run no model call or command is in flight directly after an append, so none may be repeated.
    return kill_count, {
        "audit": audit_result,
        "requests": len(script.requests),
        "commands": len(command_log.read_text().split()),
        "orphans": find_orphaned_processes(environment.directory),
    }
