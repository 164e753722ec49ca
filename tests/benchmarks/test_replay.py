"""The replay benchmark, on a small repository."""

import pytest

from benchmarks.replay import ReplayResult, replay_commit, summarize_results
from benchmarks.replays.commits import select_commits
from benchmarks.replays.dependencies import find_unavailable_dependency
from tests.support.environment import run_git
from tests.support.scripted_model import GATE, build_module_source, build_test_source


def commit_module(environment, name):
    environment.commit_files(
        {
            "Makefile": f"test:\n\t{GATE}\n",
            f"{name}.py": build_module_source(name),
            f"test_{name}.py": build_test_source(name),
            f"app/[{name}]/café menu.bin": "\0",
        }
    )
    return run_git(environment.repo, "rev-parse", "HEAD")


def test_latest_commit_with_code_and_tests_is_delivered(environment):
    commit_module(environment, "one")
    (environment.repo / "test_one.py").write_text("")
    expected_id = commit_module(environment, "two")
    environment.commit_files({"README.md": "Text."})
    (commit,) = select_commits(str(environment.repo), 5)
    assert commit.id == expected_id
    assert select_commits(f"{environment.repo}@HEAD~", 1) == [commit]
    with pytest.raises(ValueError, match="rev-parse failed"):
        select_commits(f"{environment.repo}@missing", 1)

    result = replay_commit(commit, 120)

    assert (result.outcome, result.test_results, result.reason) == ("delivered", "per-test", "")
    assert result.declared_paths == ["test_one.py"]
    assert environment.list_branches() == ["main"]


def test_only_unavailable_dependencies_are_excluded_from_the_ratio(monkeypatch):
    download_error = "ERROR: No matching distribution found for example"
    assert find_unavailable_dependency(f"Collecting example\n{download_error}\n") == download_error
    assert not find_unavailable_dependency("ModuleNotFoundError: No module named 'example'")
    assert not find_unavailable_dependency("bash: make: command not found")
    monkeypatch.setenv("PATH", "")
    assert find_unavailable_dependency("bash: make: command not found")
    outcomes = [("delivered", "per-test"), ("delivered", "mixed"), ("failed", "none"), ("uninstallable", "none")]
    assert summarize_results([ReplayResult("clone", "id", *outcome) for outcome in outcomes]) == {
        "commits": 4,
        "uninstallable": 1,
        "failed": 1,
        "delivered": 2,
        "delivered_with_per_test_results": 1,
        "delivered_with_exit_status": 1,
        "delivered_ratio": 2 / 3,
    }
