"""Detection of changes to the settings of test runners."""

import pytest

from shipfold.actors.gates import gate_config
from shipfold.actors.git.diff import Diff
from shipfold.events.settings import Gates

PYTHON_PATH = "tests/test_a.py"


@pytest.mark.parametrize(
    ("path", "old", "new", "runner"),
    [
        ("tox.ini", "[testenv]\ndeps = a\n", "[testenv]\ndeps = b\n", "tox"),
        ("playwright.config.ts", None, "export default {}", "npx playwright test"),
    ],
)
def test_runner_settings_are_protected_only_if_a_gate_uses_the_runner(path, old, new, runner):
    diff = Diff("", "", {path, PYTHON_PATH}, {path: None}, {path: old} if old else {}, {path: new})
    is_detected = [
        bool(list(gate_config.find_config_changes(diff, Gates(test=(gate,)), {}, {})))
        for gate in ("pytest", runner)
    ]
    assert is_detected == [False, True]
