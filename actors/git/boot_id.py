"""Identifies the current boot of the machine.

Commit stores and workspaces are written without fsync, so a power failure can leave files that look complete and
are not. Both are caches of the event log, and are valid only during the boot that wrote them.
"""

import subprocess
import sys
from functools import cache
from pathlib import Path


@cache
def get_boot_id() -> str:
    """Return the first 8 characters of the kernel's boot UUID."""
    if sys.platform == "darwin":
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"], text=True)[:8]
    return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
