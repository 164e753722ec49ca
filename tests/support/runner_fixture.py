"""Runs a real test runner as a gate does, without a sandbox."""

import os
from pathlib import Path
from types import SimpleNamespace

import anyio

from shipfold.actors.gates.test_reports import ReportDirectory

NODE_MODULES = Path(__file__).parents[1] / "actors/gates/node_modules"
PYTHON_TESTS = """import subprocess, sys, unittest

class T(unittest.TestCase):
    def test_good(self):
        subprocess.run([sys.executable, "-m", "unittest", "absent"], capture_output=True)
    def test_bad(self):
        self.fail("the reason")
    @unittest.skip("no")
    def test_off(self):
        pass
"""
JS_TESTS = """describe("T", () => {
  test("good", () => {});
  test("bad", () => { throw new Error("the reason"); });
  test.skip("off", () => {});
});
"""


async def run_gate(tmp_path, files, command):
    """Run `command` on `files` as a gate does. Return the completed process and the reports."""
    root = tmp_path / "a project"
    root.mkdir()
    temp_directory = tmp_path / "a temporary directory"
    temp_directory.mkdir()
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    reports = ReportDirectory(
        SimpleNamespace(root=root, temp_directory=temp_directory, read_file=lambda path: Path(path).read_bytes())
    )
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    variables["PATH"] = f"{NODE_MODULES / '.bin'}{os.pathsep}{variables['PATH']}"
    async with reports.collect_results():
        arguments = ["bash", "-c", reports.wrap_command(command)]
        process = await anyio.run_process(arguments, cwd=root, env=variables, check=False)
    return process, reports
