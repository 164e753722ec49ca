"""Base projects, model overrides and helpers that the tests of gates and judges share."""

from tests.support.mock_llm import call_tool
from tests.support.scripted_model import build_module_source, build_test_source

EXIT_STATUS_GATE = "python -E -m unittest test_*.py"  # -E ignores PYTHONPATH, so no reporter hook is loaded.
PASSING_BASE_FILES = {"old.py": build_module_source("old"), "test_old.py": build_test_source("old")}
FAILING_BASE_FILES = PASSING_BASE_FILES | {"old.py": build_module_source("old", "wrong")}
SEQUENTIAL_DEPENDENCIES = {"two": ["one"]}

# Model overrides that halt the run after its first rejection. The second also blocks the stage `mend`.
_BLOCKED_REPLIES = [call_tool("blocked", reason="no")]
BLOCK_RETRIES = {"build/*#2": _BLOCKED_REPLIES, "postmortem*": _BLOCKED_REPLIES}
BLOCK_ALL_REPAIRS = BLOCK_RETRIES | {"mend*": _BLOCKED_REPLIES}


def write_workflow(environment, source):
    """Write `source` to a workflow file, and return the CLI arguments that select it."""
    (environment.directory / "custom.toml").write_text(source)
    return "--workflow", "custom.toml"
