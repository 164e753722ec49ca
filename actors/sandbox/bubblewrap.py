"""The bubblewrap backend: a file system of only the granted paths, with a private PID namespace and /tmp."""

import shutil
import subprocess
from functools import cache

from shipfold.actors.sandbox import landlock, mounts
from shipfold.actors.sandbox.policy import Confinement, Policy


def probe_backend() -> str:
    """Return why bubblewrap cannot be used, or an empty string."""
    executable = shutil.which("bwrap")
    return _probe_executable(executable) if executable else "bubblewrap is not installed"


@cache
def _probe_executable(executable: str) -> str:
    """Run an empty command under `executable`. Return an error message, or an empty string on success.

    bubblewrap is often installed where namespaces are restricted: in containers, and on Ubuntu.
    """
    command = [executable, *mounts.PROBE_OPTIONS, "/bin/sh", "-c", ":"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    return f"bubblewrap cannot create a sandbox ({result.stderr.strip()})" if result.returncode else ""


def build_confinement(policy: Policy) -> Confinement:
    """Return the confinement that runs the process supervisor under bubblewrap."""
    return Confinement(
        supervisor_prefix=[str(shutil.which("bwrap")), *mounts.build_options(policy)],
        env=mounts.build_variables(policy),
        # A shared network namespace includes its abstract sockets, such as X11's. No mount can hide those.
        ruleset_descriptor=landlock.build_abstract_socket_ruleset(),
        has_private_loopback=not policy.shares_network,
    )
