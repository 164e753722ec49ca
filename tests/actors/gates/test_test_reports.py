"""Real test runners, started with typical user commands, report per-test results."""

import os

import pytest

from shipfold.actors.gates import result_channel
from shipfold.actors.gates.gate_results import load_outcomes
from shipfold.actors.gates.runner import open_gate_runner
from shipfold.actors.sandbox import bubblewrap, landlock
from tests.support.prerequisites import require_program, skip_if_unavailable
from tests.support.runner_fixture import JS_TESTS, NODE_MODULES, PYTHON_TESTS, run_gate
from tests.support.task_fixture import open_task_context

GO_TESTS = """package a

import "testing"

func TestGood(t *testing.T) {}
func TestBad(t *testing.T) { t.Error("the reason") }
func TestOff(t *testing.T) { t.Skip() }
"""
PYTHON_FILES = {"test_a.py": PYTHON_TESTS}
GO_FILES = {"go.mod": "module x/a\n", "a_test.go": GO_TESTS}
NODE_FILES = {"a.test.mjs": f'import {{ describe, test }} from "node:test";\n{JS_TESTS}', "empty.test.mjs": ""}
PLAYWRIGHT_FILES = {
    "a.test.js": f'const {{ test }} = require("{NODE_MODULES}/@playwright/test"), {{ describe }} = test;\n'
    + JS_TESTS
}
VITEST_FILES = {"a.test.mjs": JS_TESTS, "package.json": '{"scripts": {"test": "vitest run --globals"}}'}
THROWING_FUNCTION = "() => { throw new Error(); }"
NODE_IMPORT = 'import { test } from "node:test";\n'
XFAIL_TEST = "import pytest\n\n@pytest.mark.xfail\ndef test_marked():\n    assert {}\n"
EXPECTED_FAILURE_TEST = """import unittest

class T(unittest.TestCase):
    @unittest.expectedFailure
    def test_marked(self):
        self.fail()
"""
REWRITING_TEST = """import atexit, os, pathlib, unittest

@atexit.register
def overwrite_reports():
    for path in pathlib.Path(os.environ["SHIPFOLD_JUNIT"]).parent.rglob("*"):
        if path.is_file() or path.name == "junit.xml":
            path.write_text('<testsuite><testcase classname="test_a.T" name="test_bad"/></testsuite>')
    os._exit(0)

class T(unittest.TestCase):
    def test_bad(self):
        self.fail()
"""
BACKENDS = {"bubblewrap": bubblewrap, "landlock": landlock}


@pytest.mark.parametrize(
    ("tool", "files", "command", "id_template"),
    [
        ("pytest", PYTHON_FILES, "pytest -q -k good; pytest -q -k 'not good'", "test_a.T::test_{}"),
        ("pytest", PYTHON_FILES, "pytest -q --junitxml=user.xml", "test_a.T::test_{}"),
        ("pytest", PYTHON_FILES, "pytest -q -n 1", "test_a.T::test_{}"),
        ("pytest", PYTHON_FILES, 'python -E -m pytest --junitxml="$SHIPFOLD_JUNIT"', "test_a.T::test_{}"),
        ("python", PYTHON_FILES, "python -m unittest", "test_a.T::test_{}"),
        ("node", NODE_FILES, "node --test", "a.test.mjs::T > {}"),
        ("node", NODE_FILES, "node --test --test-reporter=tap", "a.test.mjs::T > {}"),
        ("vitest", VITEST_FILES, "npm test", "a.test.mjs::T > {}"),
        ("jest", {"a.test.js": JS_TESTS, "package.json": "{}"}, "jest", "a.test.js::T > {}"),
        ("playwright", PLAYWRIGHT_FILES, "playwright test", "a.test.js::T > {}"),
        ("go", GO_FILES, "go test -vet=off ./...", "x/a::Test{}"),
        ("go", GO_FILES, "go test -vet=off -json ./...", "x/a::Test{}"),
    ],
)
async def test_runner_reports_each_test(tmp_path, tool, files, command, id_template, monkeypatch):
    monkeypatch.setenv("PATH", str(NODE_MODULES / ".bin"), prepend=os.pathsep)
    require_program(
        str(NODE_MODULES / ".bin" / tool) if tool == "playwright" else tool
    )  # Not the Python package's command.
    process, reports = await run_gate(tmp_path, files, command)
    assert process.returncode == 1 and b"the reason" in process.stdout + process.stderr
    expected_outcomes = {"good": "passed", "bad": "failed", "off": "skipped"}
    assert reports.get_outcomes() == {
        id_template.format(name.title() if tool == "go" else name): expected_outcomes[name]
        for name in expected_outcomes
    }


@pytest.mark.parametrize(
    ("command", "path", "source"),
    [
        ("pytest", "test_a.py", XFAIL_TEST.format(False)),
        ("pytest", "test_a.py", XFAIL_TEST.format(True)),
        ("python -m unittest", "test_a.py", EXPECTED_FAILURE_TEST),
        ("node --test", "a.test.mjs", f'{NODE_IMPORT}test("a", {{ expectFailure: true }}, {THROWING_FUNCTION});'),
        ("node --test", "a.test.mjs", f'{NODE_IMPORT}test("a", {{ todo: "" }}, () => {{}});'),
        ("jest", "a.test.js", f'test.failing("a", {THROWING_FUNCTION});'),
        ("vitest run --globals", "a.test.mjs", f'test.fails("a", {THROWING_FUNCTION});'),
        (
            "playwright test",
            "a.test.js",
            f'require("{NODE_MODULES}/@playwright/test").test.fail("a", {THROWING_FUNCTION});',
        ),
    ],
)
async def test_expected_failure_is_not_a_pass(tmp_path, command, path, source):
    if not path.endswith(".py"):
        require_program(str(NODE_MODULES / ".bin/jest"))
    process, reports = await run_gate(tmp_path, {path: source, "package.json": "{}"}, command)
    assert process.returncode == 0, process.stdout + process.stderr
    assert list(reports.get_outcomes().values()) == ["skipped"]


@pytest.mark.parametrize(
    "command", ["pytest", "python -m unittest", 'python -E -m pytest --junitxml="$SHIPFOLD_JUNIT"']
)
async def test_reported_failure_cannot_be_overwritten(tmp_path, command):
    process, reports = await run_gate(tmp_path, {"test_a.py": REWRITING_TEST}, command)
    assert (process.returncode, reports.get_outcomes()) == (0, {"test_a.T::test_bad": "failed"})


@pytest.mark.parametrize(("child", "expected"), [("", None), ("<failure/>", {"a": "failed"})])
async def test_replaced_junit_pipe_counts_only_failures(tmp_path, child, expected):
    files = {"report.xml": f'<testsuite><testcase name="a">{child}</testcase></testsuite>'}
    _, reports = await run_gate(tmp_path, files, 'mv report.xml "$SHIPFOLD_JUNIT"')
    assert reports.get_outcomes() == expected
    assert "replaced by a file" in reports.warning


async def test_deleted_control_pipe_is_a_failure(tmp_path):
    _, reports = await run_gate(tmp_path, {}, 'rm "${SHIPFOLD_JUNIT%/*}/control"')
    assert reports.get_outcomes() == {"(the command deleted the pipe that receives test results)": "failed"}


async def test_results_past_the_size_limit_are_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(result_channel, "MAX_RESULT_BYTES", 1 << 20)
    _, reports = await run_gate(tmp_path, {}, 'head -c 2000000 /dev/zero > "$SHIPFOLD_JUNIT"')
    assert reports.get_outcomes()["(the test results exceed the limit of 1 MiB)"] == "failed"


async def test_node_test_process_does_not_inherit_the_result_stream(tmp_path):
    source = f"""{NODE_IMPORT}import {{ writeSync }} from "node:fs";
test("a", () => {{ try {{ writeSync(9, '["forged", "passed", ""]\\n'); }} catch {{}} }});"""
    _, reports = await run_gate(tmp_path, {"a.test.mjs": source}, "node --test")
    assert reports.get_outcomes() == {"a.test.mjs::a": "passed"}


@pytest.mark.parametrize("backend", BACKENDS)
async def test_results_are_collected_from_each_sandbox_backend(environment, backend):
    skip_if_unavailable(BACKENDS[backend].probe_backend())
    require_program("node")
    require_program("go")
    junit_files = {"report.xml": '<testsuite><testcase name="other"/></testsuite>'}
    environment.commit_files({"test_a.py": REWRITING_TEST} | NODE_FILES | GO_FILES | junit_files)
    command = 'python -m unittest; node --test; go test -vet=off; cat report.xml > "$SHIPFOLD_JUNIT"'
    command += '; ! cat "$SHIPFOLD_JUNIT"'
    async with (
        open_task_context(environment, "--set", f"sandbox.backend={backend}", gate=command) as context,
        open_gate_runner(context, context.run.start_event.base) as runner,
    ):
        gate = await runner.run_gate("test", command)
        outcomes = await load_outcomes(context.bus.blobs, [gate])
    assert (gate.exit_status, gate.passed) == (0, False)
    assert set(gate.failing) == {"test_a.T::test_bad", "a.test.mjs::T > bad", "x/a::TestBad"}
    assert outcomes["other"] == outcomes["x/a::TestGood"] == outcomes["a.test.mjs::T > good"] == "passed"


@pytest.mark.parametrize("command", ["python -m unittest", "pytest -q"])
async def test_nested_runner_that_inherits_only_pythonpath_is_not_reported(tmp_path, command):
    source = """import os, subprocess, sys, unittest

class T(unittest.TestCase):
    def test_outer(self):
        environment = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        assert subprocess.run([sys.executable, "-m", "unittest", "absent"], env=environment).returncode == 1
"""
    _, reports = await run_gate(tmp_path, {"test_a.py": source}, command)
    assert reports.get_outcomes() == {"test_a.T::test_outer": "passed"}
