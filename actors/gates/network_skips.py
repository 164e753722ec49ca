"""Finds tests that are skipped because the restricted network denies a service that the user's shell reaches."""

import re

from shipfold.actors.analysis import file_types
from shipfold.actors.gates.gate_results import list_runs_with_possible_skips, read_gate_output
from shipfold.actors.gates.setting_flags import format_allow_skips_flag, format_set_flag
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.diff import read_text
from shipfold.actors.git.grep import find_matching_files
from shipfold.actors.network_addresses import LOCALHOST, Address, find_url_addresses
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.sandbox.network.allowlist import build_allowlist
from shipfold.actors.sandbox.network.denials import find_denied_targets, is_host_port_bound
from shipfold.events.results import GateRun

SKIP_CONTEXT_CHARACTERS = 400
MAX_PRIVILEGED_PORT = 1023
_SKIP_CALL = re.compile(r"\b[sS]kip\w*\s*[(:]")
_LOOPBACK_PORT = re.compile(r"(?:localhost|127\.0\.0\.1)\D{1,12}([1-5]?\d{4})\b")


async def explain_network_skips(context: TaskContext, commit: str, gate_runs: list[GateRun]) -> str:
    """Return a halt reason with both ways to continue, or "" if no denial causes a skip.

    A test that probes for a service hides the error, so the evidence is in the source. An address counts if a test
    file names it near a skip, and either the gate was denied it or it is a loopback port that the host serves.
    """
    sandbox_settings = context.host_settings.sandbox
    gate_runs = list_runs_with_possible_skips(gate_runs)
    if not gate_runs or not sandbox_settings.enabled or sandbox_settings.network != "restricted":
        return ""
    denied_targets = []
    for gate_run in gate_runs:
        denied_targets += find_denied_targets(await read_gate_output(context.bus.blobs, gate_run))
    allowlist = build_allowlist(sandbox_settings)
    settings = context.run.settings
    service_ports = {service.port for service in settings.services.values()}
    paths_by_target: dict[str, str] = {}
    for path, excerpt in await _list_skip_excerpts(context.store, commit):
        targets = [target for target in denied_targets if re.sub(r":\d+$", "", target) in excerpt]
        targets += [
            str(address)
            for address in _find_loopback_addresses(excerpt)
            if address not in allowlist and address.port not in service_ports and is_host_port_bound(address.port)
        ]
        paths_by_target |= {target: path for target in targets if target not in settings.allow_skips_without}
    if not paths_by_target:
        return ""
    grant_flag = format_set_flag("sandbox.hosts", paths_by_target)
    return "\n".join(
        [
            "Tests are skipped next to addresses that the sandbox denies:",
            *(f"- {target}: {path}" for target, path in paths_by_target.items()),
            f"To run them, allow the addresses, which agents' commands can then reach too: {grant_flag}",
            f"To continue without these tests: {format_allow_skips_flag(settings, paths_by_target)}",
        ]
    )


async def _list_skip_excerpts(store: CommitStore, commit: str) -> list[tuple[str, str]]:
    """Return the path and the surrounding source of each skip call in the test files of `commit`."""
    excerpts = []
    for path in filter(file_types.is_test, await find_matching_files(store, commit, ["skip"], "-Ii")):
        source = await read_text(store, commit, path)
        for match in _SKIP_CALL.finditer(source):
            start = max(0, match.start() - SKIP_CONTEXT_CHARACTERS)
            excerpts.append((path, source[start : match.end() + SKIP_CONTEXT_CHARACTERS]))
    return excerpts


def _find_loopback_addresses(source: str) -> set[Address]:
    """Return the loopback addresses with unprivileged ports that occur in `source`."""
    addresses = {Address(LOCALHOST, int(port)) for port in _LOOPBACK_PORT.findall(source)}
    addresses.update(find_url_addresses(source))
    # Only root can tell whether a privileged port is bound, and http://localhost/ is usually test data.
    return {address for address in addresses if address.host == LOCALHOST and address.port > MAX_PRIVILEGED_PORT}
