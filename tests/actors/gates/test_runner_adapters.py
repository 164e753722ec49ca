"""Real runners report per-test results, also behind package managers, task runners and wrapper scripts."""

import json
import shutil

import pytest

from shipfold.actors.analysis.result_formats import INCOMPLETE_REPORT_ID, parse_results
from shipfold.actors.analysis.test_ids import find_test_file
from shipfold.actors.gates.baseline import _FAIL_FAST_COMMAND
from tests.support.prerequisites import require_program
from tests.support.runner_fixture import JS_TESTS, NODE_MODULES, PYTHON_TESTS, run_gate

OUTCOMES = {"good": "passed", "bad": "failed", "off": "skipped"}
MOCHA_TESTS = JS_TESTS.replace("test", "it")
NODE_TESTS = f'import {{ describe, test }} from "node:test";\n{JS_TESTS}'
LINK_MODULES = f"ln -s '{NODE_MODULES}' node_modules; "
AVA_TESTS = """import test from "ava";
test("good", (t) => t.pass());
test("bad", (t) => t.fail("the reason"));
test.skip("off", (t) => t.pass());
test.failing("marked", (t) => t.fail());
"""
RSPEC_TESTS = """RSpec.describe "T" do
  it("good") { expect(1).to eq 1 }
  it("bad") { raise "the reason" }
  xit("off") {}
  it("marked") { pending "a defect"; raise }
end
"""
RUST_TESTS = """/// ```
/// assert_eq!(a::one(), 1);
/// ```
pub fn one() -> u8 { 1 }

#[cfg(test)]
mod tests {
    #[test] fn good() { println!("output"); }
    #[test] fn bad() { panic!("the reason"); }
    #[test] #[ignore = "slow"] fn off() {}
}
"""
UNITTEST_SUBTESTS = """import unittest

class T(unittest.TestCase):
    def test_partial(self):
        for number in range(2):
            with self.subTest(number):
                if number:
                    self.skipTest("odd")
    def test_skipped(self):
        with self.subTest():
            pass
        self.skipTest("all of it")
"""


@pytest.fixture(autouse=True)
def disable_telemetry(monkeypatch):
    for name in ("TURBO_TELEMETRY_DISABLED", "TURBO_NO_UPDATE_NOTIFIER", "YARN_DISABLE_SELF_UPDATE_CHECK"):
        monkeypatch.setenv(name, "1")


def build_manifest(test_script, **fields):
    return json.dumps({"scripts": {"test": test_script}, **fields})


def build_outcomes(id_template):
    return {id_template.format(name): outcome for name, outcome in OUTCOMES.items()}


@pytest.mark.parametrize(
    ("program", "command", "files"),
    [
        ("mocha", "mocha --no-warnings --reporter dot a.test.mjs", {"a.test.mjs": MOCHA_TESTS}),
        ("tsx", "tsx --test", {"a.test.mjs": NODE_TESTS}),
        (
            "yarn",
            "yarn --offline test",
            {"a.test.mjs": MOCHA_TESTS, "package.json": build_manifest("NODE_OPTIONS= mocha a.test.mjs")},
        ),
        (
            "jest",
            "node run.cjs",
            {
                "a.test.mjs": JS_TESTS,
                "package.json": '{"jest": {"testRegex": "test.mjs"}}',
                "run.cjs": 'require("jest").run([]);',
            },
        ),
        (
            "vitest",
            "node run.mjs",
            {
                "a.test.mjs": JS_TESTS,
                "run.mjs": 'import { createVitest } from "vitest/node";\n'
                'const vitest = await createVitest("test", { watch: false, globals: true });\n'
                "await vitest.start();\nawait vitest.close();",
            },
        ),
        (
            "vitest",
            "vitest run --outputFile=own.xml; grep 'the reason' own.xml && exit 1",
            {
                "a.test.mjs": JS_TESTS,
                "vitest.config.mjs": 'export default { test: { globals: true, reporters: ["junit"] } };',
            },
        ),
    ],
)
async def test_javascript_runner_reports_each_test(tmp_path, program, command, files):
    require_program(str(NODE_MODULES / ".bin" / program))
    if program == "jest":
        command = f"NODE_OPTIONS=--experimental-vm-modules {command}"
    process, reports = await run_gate(tmp_path, files, LINK_MODULES + command)
    assert process.returncode == 1 and b"the reason" in process.stdout + process.stderr, process
    assert reports.get_outcomes() == build_outcomes("a.test.mjs::T > {}")


async def test_turborepo_reports_each_package_despite_its_cache(tmp_path):
    require_program(str(NODE_MODULES / ".bin/turbo"))
    files = {
        "package.json": '{"name": "root", "packageManager": "npm@11.0.0", "workspaces": ["a"]}',
        "turbo.json": '{"tasks": {"test": {"inputs": ["*.mjs"]}}}',
        "a/package.json": build_manifest("node --test", name="a"),
        "a/a.test.mjs": 'import { test } from "node:test"; test("good", () => {});',
    }
    command = "SHIPFOLD_NESTED=1 turbo run test --env-mode=loose && turbo run test"
    process, reports = await run_gate(tmp_path, files, command)
    assert process.returncode == 0, process
    assert reports.get_outcomes() == {"a/a.test.mjs::good": "passed"}


async def test_ava_reports_each_test(tmp_path):
    require_program(str(NODE_MODULES / ".bin/ava"))
    files = {"a.test.mjs": AVA_TESTS, "b.test.mjs": "throw new Error();", "package.json": "{}"}
    process, reports = await run_gate(tmp_path, files, LINK_MODULES + "ava")
    assert process.returncode == 1
    other_outcomes = {"a.test.mjs::marked": "skipped", "b.test.mjs": "failed"}
    assert reports.get_outcomes() == build_outcomes("a.test.mjs::{}") | other_outcomes


async def test_mocha_that_exits_early_is_a_failure(tmp_path):
    require_program(str(NODE_MODULES / ".bin/mocha"))
    files = {"test/a.js": 'it("a", () => process.exit(0));'}
    process, reports = await run_gate(tmp_path, files, "mocha")
    assert (process.returncode, list(reports.get_outcomes().values())) == (0, ["failed"])


async def test_rspec_reports_each_example(tmp_path):
    require_program("rspec")
    process, reports = await run_gate(tmp_path, {"spec/a_spec.rb": RSPEC_TESTS}, "rspec")
    assert process.returncode == 1 and b"the reason" in process.stdout
    expected_outcomes = build_outcomes("spec/a_spec.rb::T > {}") | {"spec/a_spec.rb::T > marked": "skipped"}
    assert reports.get_outcomes() == expected_outcomes


async def test_rspec_reports_a_file_that_fails_to_load(tmp_path):
    require_program("rspec")
    _, reports = await run_gate(tmp_path, {"spec/a_spec.rb": "Absent"}, "rspec")
    assert reports.get_outcomes() == {"spec/a_spec.rb": "failed"}


@pytest.mark.skipif(not shutil.which("cargo"), reason="cargo is not installed")
async def test_cargo_reports_each_test_of_each_target(tmp_path):
    files = {
        "Cargo.toml": '[package]\nname = "a"\nversion = "1.0.0"\nedition = "2021"\n',
        "src/lib.rs": RUST_TESTS,
        "tests/api.rs": "#[test] #[should_panic] fn panics() { panic!(); }",
    }
    command = "cargo --offline test --verbose -- --nocapture --test-threads=1"
    process, reports = await run_gate(tmp_path, files, command)
    assert process.returncode == 101 and b"the reason" in process.stdout
    other_outcomes = {"tests/api.rs::panics": "passed", "a::src/lib.rs - one": "passed"}
    assert reports.get_outcomes() == build_outcomes("a::tests::{}") | other_outcomes


async def test_maven_wrapper_cannot_hide_a_logged_failure(tmp_path):
    files = {
        "mvnw": "#!/bin/sh\necho '[ERROR] Tests run: 1, Failures: 1, Errors: 0, Skipped: 0'\nsleep 0.05\n"
        "touch target/surefire-reports/TEST-a.xml",
        "target/surefire-reports/TEST-a.xml": '<testsuite><testcase classname="T" name="a(int)[1]"/></testsuite>',
        "target/surefire-reports/TEST-stale.xml": '<testsuite><testcase classname="T" name="b"/></testsuite>',
    }
    _, reports = await run_gate(tmp_path, files, "chmod +x mvnw; ./mvnw test")
    assert reports.get_outcomes() == {"T::a[1]": "passed", INCOMPLETE_REPORT_ID: "failed"}


async def test_command_that_replaces_pythonpath_reports_each_test(tmp_path):
    _, reports = await run_gate(tmp_path, {"test_a.py": PYTHON_TESTS}, "PYTHONPATH=src python -m unittest")
    assert reports.get_outcomes() == build_outcomes("test_a.T::test_{}")


@pytest.mark.parametrize("command", ["pytest", "python -m unittest"])
async def test_skipped_subtest_does_not_skip_its_test(tmp_path, command):
    _, reports = await run_gate(tmp_path, {"test_a.py": UNITTEST_SUBTESTS}, command)
    assert reports.get_outcomes() == {"test_a.T::test_partial": "passed", "test_a.T::test_skipped": "skipped"}


async def test_shim_exists_only_if_its_program_does(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/bash").symlink_to(shutil.which("bash"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    process, _ = await run_gate(tmp_path, {}, "command -v python cargo gradle mvn go")
    assert (process.returncode, process.stdout) == (1, b"")


@pytest.mark.parametrize(
    ("test_id", "expected_path"),
    [
        ("shop::cart::tests::adds", "src/cart/mod.rs"),
        ("shop::tax::tests::adds", "src/tax.rs"),
        ("tests/api.rs::adds", "tests/api.rs"),
        ("x.CartTest$Empty::adds", "src/test/java/x/CartTest.java"),
        ("y.CartTest::adds", ""),
    ],
)
def test_test_id_resolves_to_its_file(test_id, expected_path):
    sources = dict.fromkeys(("src/cart/mod.rs", "src/tax.rs", "tests/api.rs"), "fn adds() {}")
    sources["src/test/java/x/CartTest.java"] = ""
    assert find_test_file(test_id, sources, sources) == expected_path


@pytest.mark.parametrize(
    ("output", "expected_outcomes"),
    [
        ("error: could not compile `a` (lib test) due to 1 previous error\n", {"a": "failed"}),
        ("  Running tests/own.rs (target/debug/deps/own-1)\nall is well\n", {"tests/own.rs": "passed"}),
        (
            "  Running tests/a.rs (target/debug/deps/a-1)\n\nrunning 2 tests\ntest one ... ok\ntest two ... ",
            {"tests/a.rs::one": "passed", INCOMPLETE_REPORT_ID: "failed"},
        ),
    ],
)
def test_cargo_output_without_a_summary(output, expected_outcomes):
    assert dict(result[:2] for result in parse_results(".cargotest", output.encode())) == expected_outcomes


@pytest.mark.parametrize(
    ("command", "is_fail_fast"),
    [
        ("npx turbo run test", True),
        ("npx turbo run test --continue", False),
        ("rspec --fail-fast", True),
        ("cargo test --no-fail-fast", False),
        ("mocha && tsc", True),
        ("java -version && mvn test", False),
    ],
)
def test_fail_fast_commands_are_recognised(command, is_fail_fast):
    assert bool(_FAIL_FAST_COMMAND.search(command)) is is_fail_fast
