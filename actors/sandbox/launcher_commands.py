"""Builds the command lines of the `launcher` programs, and tests whether each works on this machine."""

import subprocess
import sys
from functools import cache
from pathlib import Path

from shipfold.actors.sandbox import mounts, seccomp
from shipfold.actors.sandbox.policy import Access

_PACKAGE_PARENT = Path(__file__).resolve().parent
_BOOTSTRAP = "import sys; sys.path.append(sys.argv[1]); from launcher.{} import main; main(sys.argv[2:])"
# Requires seccomp notifications, access to a child's memory, and the kernel's socket diagnostics.
_SUPERVISOR_PROBE = (
    "import _socket as s; server = s.socket(); server.bind(('127.0.0.1', 0)); server.listen(); "
    "s.socket().connect(server.getsockname())"
)


def build_namespace_command(options: list[str]) -> list[str]:
    """Return the argv prefix that runs a program in the namespaces that the bubblewrap `options` describe."""
    return [*_build_prefix("namespaces"), seccomp.build_namespace_filter().hex(), *options]


def build_supervisor_command(
    program: bytes, rules: dict[Path, Access], *, is_connect_restricted: bool
) -> list[str]:
    """Return the argv prefix that runs a program under the seccomp supervisor, with the filter `program`."""
    rule_arguments = [f"{access.value}:{path}" for path, access in rules.items()]
    return [*_build_prefix("supervisor"), program.hex(), str(is_connect_restricted), *rule_arguments, "--"]


@cache
def probe_namespaces() -> str:
    """Return why namespaces cannot be used, or an empty string. Creating one is not enough: it must mount too."""
    return _run_probe([*build_namespace_command(mounts.PROBE_OPTIONS), "/bin/sh", "-c", ":"])


@cache
def probe_supervisor() -> str:
    """Return why the supervisor cannot be used, or an empty string."""
    program = seccomp.build_supervisor_filter(
        shares_network=False, restricts_unix_sockets=False, restricts_signals=False
    )
    command = build_supervisor_command(program, {}, is_connect_restricted=False)
    return _run_probe([*command, sys.executable, "-ISBc", _SUPERVISOR_PROBE])


def _build_prefix(module_name: str) -> list[str]:
    return [sys.executable, "-ISc", _BOOTSTRAP.format(module_name), str(_PACKAGE_PARENT)]


def _run_probe(command: list[str]) -> str:
    """Run `command`. Return the last line of its stderr if it fails, and an empty string otherwise."""
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode == 0:
        return ""
    return result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
