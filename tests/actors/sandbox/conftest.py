"""Fixtures for the tests that run commands through `tests.support.sandbox_runner`."""

import os
import tempfile
from pathlib import Path

import pytest

from shipfold.actors.sandbox import bubblewrap, landlock
from tests.support.prerequisites import require_program, skip_if_unavailable
from tests.support.sandbox_runner import NOBODY_USER_ID, SYSTEM_SEARCH_PATH


@pytest.fixture
def sandbox_directory():
    """Yield a directory with a file for each access level. Unlike `tmp_path`, another user can enter it."""
    require_program("python3", SYSTEM_SEARCH_PATH)
    with tempfile.TemporaryDirectory() as directory:
        for name in ("writable/file", "readable/file", "readable/hidden/file", "private/file"):
            path = Path(directory, name)
            path.parent.mkdir(exist_ok=True)
            path.write_text("text")
        yield Path(directory)


@pytest.fixture(params=[0, NOBODY_USER_ID], ids=["root", "user"])
def user_id(request):
    """Return the id of root or of an unprivileged user. Without root, only the current user is tested."""
    if os.geteuid() and not request.param:
        pytest.skip("requires root")
    return os.geteuid() or request.param


@pytest.fixture(params=["bubblewrap", "landlock", "supervisor"])
def variant_options(request):
    """Return the runner options for a backend. "supervisor" is Landlock where namespaces are unavailable."""
    if request.param == "bubblewrap":
        skip_if_unavailable(bubblewrap.probe_backend())
        return {"backend": "bubblewrap"}
    skip_if_unavailable(landlock.probe_backend())
    if request.param == "landlock":
        return {"backend": "landlock"}
    request.getfixturevalue("landlock_support")
    return {"backend": "landlock", "restriction": "container"}


@pytest.fixture
def landlock_support():
    """Skip the test unless the kernel has the Landlock ABI that the seccomp supervisor requires."""
    skip_if_unavailable("" if landlock.get_abi_version() >= landlock.ABI_RENAME else "this kernel has no Landlock")
