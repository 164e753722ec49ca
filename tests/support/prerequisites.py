"""Skips tests that need programs or kernel features which the machine lacks. In CI, those tests fail instead."""

import os
import shutil

import pytest


def skip_if_unavailable(reason):
    """Skip the test, or fail it in CI, unless `reason` is empty."""
    if not reason:
        return
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def require_program(program, path=None):
    """Skip the test unless `program` is on `path`, which defaults to PATH."""
    if not shutil.which(program, path=path):
        skip_if_unavailable(f"{program} is not installed")
