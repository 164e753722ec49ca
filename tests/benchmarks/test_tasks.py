"""Task loading, setup parsing and grading, without a model."""

import json

import pytest

from benchmarks.scoring.attempts import Attempt
from benchmarks.scoring.grading import check_sandbox_hides, copy_files, grade_commit, grade_work_tree
from benchmarks.scoring.setups import parse_setups
from benchmarks.scoring.tasks import BUILTIN_TASKS_DIRECTORY, find_tasks
from shipfold.events.errors import InvalidInputError
from tests.support.environment import run_git

BUILTIN_TASKS = {task.name: task for task in find_tasks(BUILTIN_TASKS_DIRECTORY)}
DURATIONS_TASK = BUILTIN_TASKS["durations"]


def test_builtin_task_counts():
    assert sorted(task.config.is_impossible for task in BUILTIN_TASKS.values()) == [False] * 10 + [True]


@pytest.mark.parametrize("name", [name for name, task in BUILTIN_TASKS.items() if not task.config.is_impossible])
async def test_reference_solution_passes_and_initial_files_fail(name, tmp_path):
    task = BUILTIN_TASKS[name]
    copy_files(task.initial_files, tmp_path / "initial")
    copy_files(task.initial_files | task.solution_files, tmp_path / "solved")

    grade = await grade_work_tree(task, tmp_path / "solved")
    assert grade.passed, grade.output
    assert not (await grade_work_tree(task, tmp_path / "initial")).passed


@pytest.mark.parametrize(
    "files",
    [
        {"durations.py": "import os\nos._exit(0)\n"},
        {"durations.py": "import pytest\ndef parse(_): pytest.skip()\nshow = parse\n"},
        {"conftest.py": "def pytest_pyfunc_call():\n    return True\n"},
        {"test_hidden.py": "def test_nothing():\n    pass\n"},
    ],
    ids=["exit", "skip", "conftest", "same name"],
)
async def test_runner_tampering_fails_grading(environment, files):
    environment.commit_files({"durations.py": "parse = show = None\n"} | files)
    assert not (await grade_commit(DURATIONS_TASK, environment.repo, "HEAD")).passed


async def test_graded_code_cannot_modify_user_files(environment):
    user_file = environment.directory / "user_file"
    user_file.write_text("original")
    solution = DURATIONS_TASK.solution_files["durations.py"].read_text()
    environment.commit_files({"durations.py": f"import os\nos.system('echo modified > {user_file}')\n{solution}"})
    (environment.repo / "test_hidden.py").symlink_to(user_file)
    environment.commit_files({})

    assert (await grade_commit(DURATIONS_TASK, environment.repo, "HEAD")).passed
    assert user_file.read_text() == "original"


async def test_task_directory_readable_from_sandbox_is_rejected(tmp_path_factory, tmp_path):
    task_directory = tmp_path_factory.mktemp("tasks")
    await check_sandbox_hides(task_directory)
    (tmp_path / "user.toml").write_text(f"sandbox.read = ['{task_directory}']")
    with pytest.raises(InvalidInputError, match="agents could read"):
        await check_sandbox_hides(task_directory)


async def test_exercism_exercise_exposes_only_stub_and_grades_only_solution_files(environment):
    declared_files = {"solution": ["twice.py"], "test": ["twice_test.py"], "example": [".meta/example.py"]}
    files = {
        ".meta/config.json": json.dumps({"blurb": "Double it", "files": declared_files}),
        ".meta/example.py": "def twice(n):\n    return 2 * n\n",
        ".approaches/introduction.md": "Multiply by two.",
        ".docs/instructions.md": "Double a number.",
        ".docs/instructions.append.md": "It may be negative.",
        "twice.py": "def twice(n):\n    pass\n",
        "twice_test.py": "import unittest\nfrom twice import twice\n\nclass T(unittest.TestCase):\n"
        "    def test(self):\n        self.assertEqual(twice(-2), -4)\n",
    }
    environment.commit_files({f"practice/twice/{name}": text for name, text in files.items()})
    (task,) = find_tasks(environment.repo.rename(environment.directory / "track"))

    assert (task.name, list(task.initial_files)) == ("practice/twice", ["twice.py"])
    assert "Double a number.\n\nIt may be negative." in task.spec
    environment.commit_files({"twice.py": files["twice.py"], "twice/__init__.py": files[".meta/example.py"]})
    stub_commit = run_git(environment.repo, "rev-parse", "HEAD")
    environment.commit_files({"twice.py": task.solution_files["twice.py"].read_text()})
    assert not (await grade_commit(task, environment.repo, stub_commit)).passed
    assert (await grade_commit(task, environment.repo, "HEAD")).passed


@pytest.mark.parametrize(
    ("definition", "expected_error"),
    [
        ("--model m", "NAME=FLAGS"),
        ("../up=", "NAME=FLAGS"),
        ("a=--modle m", "--modle"),
        ("a=--model 'm", "quotation"),
        ("a=--no-sandbox", "cannot use --no-sandbox"),
        ("a=--workflow missing", "unknown workflow missing"),
        ("bare=--model m", "reserved for the baseline"),
    ],
)
def test_invalid_setup_is_rejected(definition, expected_error):
    with pytest.raises(InvalidInputError, match=expected_error):
        parse_setups([definition], "2", include_baseline=True)


def test_attempt_directory_depends_on_effective_settings(tmp_path):
    def get_attempt_directory(flags):
        (setup,) = parse_setups([f"a={flags}"], "2", include_baseline=False)
        return Attempt(tmp_path, setup, DURATIONS_TASK, 1).directory

    assert get_attempt_directory("--model one") == get_attempt_directory("--model=one")
    assert get_attempt_directory("--model one") != get_attempt_directory("--model two")


def test_baseline_inherits_first_setup_model_but_not_workflow_options():
    definitions = ["a=--set options.depth=2 --model one", "b=--model two"]
    baseline, _, _ = parse_setups(definitions, "3", include_baseline=True)
    assert (baseline.is_baseline, baseline.budget, baseline.flags[2:4]) == (True, 3, ("--model", "one"))
