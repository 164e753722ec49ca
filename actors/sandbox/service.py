"""Runs a server in a sandbox: as a user other than root, and with a SIGTERM before it is killed."""

import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from shipfold.actors.sandbox.command import RunningCommand
from shipfold.actors.sandbox.shell import Shell

STOP_TIMEOUT_SECONDS = 5

# PostgreSQL refuses uid 0, and a sandbox has no capability with which to change its user. In a user namespace
# with no mapping, the process and its files appear to be `nobody`'s, and its actual permissions do not change.
# End of file on stdin requests a shutdown, in which a server releases its shared memory.
_WRAPPER_SCRIPT = """\
exec >&2
cd "$1" || exit
prefix=()
if ((EUID == 0)) && unshare --user true 2>/dev/null; then prefix=(unshare --user); fi
"${prefix[@]}" "$SHELL" --norc -ec "$2" </dev/null &
server_pid=$!
trap '' TERM
{ read -r; kill -TERM 0; } <&0 &
wait "$server_pid"
"""


def build_service_script(command: str, data_directory: Path) -> str:
    """Return a bash script that runs `command` in `data_directory`, and terminates it when stdin closes."""
    return f"set -- {shlex.join([str(data_directory), command])}\n{_WRAPPER_SCRIPT}"


@asynccontextmanager
async def start_service_process(
    shell: Shell, command: str, data_directory: Path, env: dict[str, str]
) -> AsyncIterator[RunningCommand]:
    """Run `command` in `data_directory` until the block exits. It then has STOP_TIMEOUT_SECONDS to shut down."""
    async with shell.start_command(build_service_script(command, data_directory), env, use_pipes=True) as server:
        try:
            yield server
        finally:
            assert server.process.stdin
            with anyio.move_on_after(STOP_TIMEOUT_SECONDS, shield=True):
                await server.process.stdin.aclose()
                await server.process.wait()
