"""A user's environment in a temporary directory: a shipfold home, a repository and a mock model."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.mock_llm import MockLlmServer
from tests.support.scripted_model import GATE, build_spec

# These are lazy because `tests.format.record_release` uses the subprocess methods with an earlier release.
lazy from shipfold.bus.history import create_list_history
lazy from shipfold.events import subjects
lazy from shipfold.ops import bootstrap
lazy from shipfold.ops.commands.run import command as run_command
lazy from shipfold.ops.processes import foreground, resume
lazy from shipfold.ops.queries import run_lookup
lazy from shipfold.ops.runs import request_builder
lazy from shipfold.ops.settings import config

MODEL = "openai/stand-in"
PLAIN_WORKFLOW = Path(__file__).with_name("plain.toml")


def run_git(directory, *arguments):
    """Run git in `directory` with a test identity, and return its stripped output."""
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=directory, text=True).strip()


@dataclass
class Environment:
    """Runs shipfold in `directory`, as a subprocess or in the test's process, against the mock `model`."""

    directory: Path
    model: MockLlmServer

    @property
    def repo(self):
        return self.directory / "repo"

    def commit_files(self, files):
        """Write and commit `files`, a mapping of paths to text. Creates the repository if it does not exist."""
        if not (self.repo / ".git").exists():
            run_git(self.directory, "init", "-q", "-b", "main", "repo")
        for path, text in files.items():
            (self.repo / path).parent.mkdir(parents=True, exist_ok=True)
            (self.repo / path).write_text(text)
        run_git(self.repo, "add", "-A")
        run_git(self.repo, "commit", "-q", "-m", "Before")

    def list_branches(self):
        return run_git(self.repo, "for-each-ref", "--format=%(refname:short)", "refs/heads").split()

    def prepare_run_arguments(self, script, gate=GATE, spec_text=None):
        """Install `script` in the mock model, write its spec, and return the arguments for `run` or `submit`."""
        self.model.script = script
        (self.directory / "spec.md").write_text(spec_text or build_spec(*script.names))
        gate_flags = ["--gate", gate] if gate else []
        model_flags = ["--model", MODEL, "--api-base", self.model.url]
        return ["spec.md", "--repo", "repo", "--workflow", str(PLAIN_WORKFLOW), *gate_flags, *model_flags]

    def start_cli(self, *arguments, **popen_options):
        """Start shipfold as a subprocess, and return its Popen."""
        defaults = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
        }
        command = [sys.executable, "-m", "shipfold", *arguments]
        return subprocess.Popen(command, cwd=self.directory, **defaults | popen_options)

    def run_cli(self, *arguments, **popen_options):
        """Run shipfold as a subprocess, and return its CompletedProcess."""
        with self.start_cli(*arguments, **popen_options) as process:
            stdout, stderr = process.communicate(timeout=200)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def run_cli_json(self, *arguments, expected_status=0):
        """Run shipfold with `--json`, assert its exit status, and return the parsed output."""
        process = self.run_cli(*arguments, "--json")
        assert process.returncode == expected_status, process.stderr + process.stdout
        return json.loads(process.stdout)

    async def execute_run(self, script, *extra_arguments, gate=GATE, spec_text=None):
        """Execute `shipfold run` in this process, which imports litellm only once, and return the RunState."""
        arguments = [*self.prepare_run_arguments(script, gate, spec_text), *extra_arguments]
        options = run_command.make_context("run", arguments).params
        run_id, request = await request_builder.build_request(options, bootstrap.generate_private_pool_name())
        async with bootstrap.open_bus() as bus:
            await foreground.start_in_foreground(bus, run_id, request, False)
            return (await run_lookup.load_run(bus, run_id)).state

    async def resume_run(self, *assignments, rounds=0):
        """Resume the latest run in this process, with `assignments` as `--set` values, and return the RunState."""
        async with bootstrap.open_bus() as bus:
            run_log = await run_lookup.load_run(bus, None)
            await resume.resume_run(bus, run_log, config.parse_assignments(assignments), rounds, False)
            return (await run_lookup.load_run(bus, None)).state

    async def read_events(self, run_id, task_id=None):
        """Return the events of the run, or of the journal of `task_id`."""
        address = subjects.get_journal_address(run_id, task_id) if task_id else subjects.get_run_address(run_id)
        async with bootstrap.open_bus() as bus:
            return await create_list_history(bus.log, address).apply_new_events()
