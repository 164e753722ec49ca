"""The required git version."""

import shutil

import pytest

from shipfold.actors.git.cli import check_git_version
from shipfold.events.errors import InvalidInputError
from tests.support.scripted_model import ScriptedModel
from tests.support.user_home import prepend_to_path, write_executables


def mock_git_version(monkeypatch, directory, version):
    """Put a `git` on PATH that reports `version`, and otherwise runs the real command."""
    script = f'case "$*" in *" version") echo "git version {version}";; *) exec {shutil.which("git")} "$@";; esac'
    write_executables(directory, {"git": f"#!/bin/sh\n{script}\n"})
    prepend_to_path(monkeypatch, directory)


@pytest.mark.parametrize("version", ["2.39.0", "2.39.5 (Apple Git-154)", "2.100.1", "3.0.0"])
async def test_supported_version_is_accepted(monkeypatch, tmp_path, version):
    mock_git_version(monkeypatch, tmp_path / "bin", version)
    assert await check_git_version() == f"git version {version}"


async def test_old_version_refuses_run_before_any_model_call(environment, monkeypatch, tmp_path):
    environment.commit_files({"notes.txt": ""})
    mock_git_version(monkeypatch, tmp_path / "bin", "2.38.5")
    with pytest.raises(InvalidInputError, match=r"2\.38\.5 is too old: shipfold requires git 2\.39"):
        await environment.execute_run(ScriptedModel("a"))
    assert not environment.model.requests
