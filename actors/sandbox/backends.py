"""Selects the backend that enforces a sandbox policy on this machine.

Each backend module defines `probe_backend` and `build_confinement`.
"""

import sys

from shipfold.actors.host_config import SandboxSettings
from shipfold.actors.sandbox import bubblewrap, landlock, seatbelt
from shipfold.actors.sandbox.policy import Confinement, Policy
from shipfold.events.errors import HaltError

_BACKENDS = {"bubblewrap": bubblewrap, "landlock": landlock, "sandbox-exec": seatbelt}
_DEFAULT_BACKEND_NAMES = ("sandbox-exec",) if sys.platform == "darwin" else ("bubblewrap", "landlock")


def select_backend(settings: SandboxSettings) -> str:
    """Return the name of the first usable backend, or an empty string if `settings` disable the sandbox.

    Raise HaltError if no backend that `settings` allow is usable.
    """
    if not settings.enabled:
        return ""
    candidate_names = _DEFAULT_BACKEND_NAMES if settings.backend == "auto" else (settings.backend,)
    error_messages = []
    for name in candidate_names:
        error_message = _BACKENDS[name].probe_backend()
        if not error_message:
            return name
        error_messages.append(error_message)
    raise HaltError(
        f"no sandbox is available: {'; '.join(error_messages)}. Install bubblewrap and allow it to create user "
        "namespaces (on Ubuntu, with an AppArmor profile for bwrap), or pass --no-sandbox to run agents' commands "
        "with all of your permissions",
        "--no-sandbox",
    )


def is_backend_available() -> bool:
    """Return whether any of this platform's backends is usable."""
    return any(not _BACKENDS[name].probe_backend() for name in _DEFAULT_BACKEND_NAMES)


def build_confinement(settings: SandboxSettings, policy: Policy) -> Confinement:
    """Return the selected backend's confinement for `policy`. It is empty if the sandbox is disabled."""
    backend_name = select_backend(settings)
    if not backend_name:
        return Confinement()
    confinement: Confinement = _BACKENDS[backend_name].build_confinement(policy)
    return confinement
