"""Commands that start in the directory of a monorepo's package."""

import json
import subprocess
import tomllib

import pytest

from shipfold.actors.gates import pipeline
from shipfold.actors.gates.package_gates import find_extended_gates
from shipfold.events.errors import InvalidInputError
from shipfold.ops.settings import package_paths, project_directory
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import (
    GATE,
    ScriptedModel,
    build_finish_call,
    build_module_source,
    build_test_source,
)
from tests.support.task_fixture import open_task_context, snapshot_after_command

PACKAGE_FLAGS = ("--repo", "repo/apps/billing")
GATE_SETTINGS = f"[gates]\ntest = {json.dumps(GATE)}\n"


class PackageModel(ScriptedModel):
    """Builds the module `one` in the package."""

    def build_verdict(self, request, **fields):
        evidence = {"criterion": "C1", "met": True, "reason": "tested", "files": ["apps/billing/one.py"]}
        if "evidence" in request.finish_fields:
            fields["evidence"] = [evidence | {"tests": ["test_one.T::test_name", "test_money.T::test_name"]}]
        return super().build_verdict(request, **fields)


async def test_change_outside_the_package_runs_the_gates_of_that_directory(environment):
    environment.commit_files(
        {
            "shipfold.toml": '[gates]\ntest = "echo root; false"\nformat = "false"\n',
            "apps/billing/shipfold.toml": GATE_SETTINGS,
            "apps/billing/AGENTS.md": "BILLING-RULE",
            ".claude/skills/taxes/SKILL.md": "---\ndescription: Compute taxes\n---\nSKILL-BODY",
            "library/shipfold.toml": GATE_SETTINGS
            + 'setup = "touch $HOME/ready"\nbuild = "test -f $HOME/ready"\n',
            "library/money.py": build_module_source("money"),
            "library/test_money.py": build_test_source("money"),
        }
    )
    first_calls = [
        call_tool("write", path="apps/billing/one.py", content=build_module_source("one")),
        call_tool("write", path="apps/billing/test_one.py", content=build_test_source("one")),
        call_tool("write", path="library/money.py", content=build_module_source("money", "wrong")),
        call_tool("write", path="CHANGELOG.md", content="Add one.\n"),
    ]
    repair_call = call_tool("write", path="library/money.py", content=build_module_source("money") + "RATE = 1\n")
    overrides = {
        "build/one#1": [first_calls, build_finish_call()],
        "build/one#2": [repair_call, build_finish_call()],
    }
    run = await environment.execute_run(PackageModel("one", overrides=overrides), *PACKAGE_FLAGS, gate=None)

    assert run.state == "delivered"
    first_prompt = environment.model.get_task_requests("build/one#1")[0].prompt
    assert "BILLING-RULE" in first_prompt
    assert "- .claude/skills/taxes/SKILL.md: Compute taxes" in first_prompt
    assert "SKILL-BODY" not in first_prompt
    assert "'wrong' != 'money'" in environment.model.get_task_requests("build/one#2")[0].prompt
    test_runs = [gate_run for gate_run in run.delivery.gates if gate_run.kind == "test"]
    assert [(gate_run.command.split()[1], gate_run.counts) for gate_run in test_runs] == [
        ("./apps/billing", {"passed": 1}),
        ("./library", {"passed": 1}),
    ]


async def test_ungated_code_and_the_package_test_script_cannot_change(environment):
    environment.commit_files(
        {
            "apps/billing/shipfold.toml": 'gates = "sh check.sh"',
            "apps/billing/check.sh": "true",
            "apps/billing/a.spec.rb": "",
        }
    )
    async with open_task_context(environment, *PACKAGE_FLAGS, gate=None) as context:
        base = context.run.start_event.base
        for path, expected_summary in (("tool.py", "No gate tests"), ("apps/billing/check.sh", "a gate runs")):
            commit = await snapshot_after_command(context, f"echo pass > {path}")
            assert expected_summary in (await pipeline.check_commit(context, base, commit)).summary


async def test_gates_are_detected_in_the_package_and_in_the_root(environment):
    environment.commit_files({"Makefile": "test:\n\ttrue\n", "apps/billing/go.mod": "module billing\n"})
    async with open_task_context(environment, *PACKAGE_FLAGS, gate=None) as context:
        assert context.run.gates.test == ("cd ./apps/billing && go test ./...",)
        assert (
            await find_extended_gates(context, await snapshot_after_command(context, "touch apps/billing/a"))
            is None
        )
        extended_gates = await find_extended_gates(context, await snapshot_after_command(context, "touch a.go"))
        assert "make test" in extended_gates.test


def test_package_settings_have_their_own_trust_and_relative_paths(environment):
    environment.commit_files(
        {
            "shipfold.toml": 'budget = 3\nsandbox.read = [".env"]\n',
            "apps/billing/shipfold.toml": 'workflow = "a.toml"\nsandbox.read = [".env", "~/a", "/b"]\n',
        }
    )
    environment.run_cli_json("trust", "--repo", "repo")
    with pytest.raises(InvalidInputError, match=r"not trusted.*trust --repo \S+/apps/billing`"):
        project_directory.load_trusted_layer(environment.repo, "apps/billing")
    environment.run_cli_json("trust", *PACKAGE_FLAGS)
    assert project_directory.load_trusted_layer(environment.repo, "apps/billing")[0] == {
        "budget": 3,
        "workflow": "apps/billing/a.toml",
        "sandbox": {"read": [".env", "apps/billing/.env", "~/a", "/b"]},
    }


async def test_init_in_a_workspace_member_writes_the_workspace_gates(environment):
    manifest = '{"workspaces": ["apps/*"], "scripts": {"test": "node --test"}}'
    environment.commit_files(
        {"package.json": manifest, "package-lock.json": "{}", "apps/billing/package.json": "{}"}
    )
    environment.run_cli_json("init", *PACKAGE_FLAGS)
    assert not (environment.repo / "shipfold.toml").exists()
    gates = tomllib.loads((environment.repo / "apps/billing/shipfold.toml").read_text())["gates"]
    assert gates["setup"] == "cd ../.. && npm ci"
    layer, _ = project_directory.load_trusted_layer(environment.repo, "apps/billing")
    assert layer["gates"] == await project_directory.detect_project_gates(environment.repo)


@pytest.mark.parametrize("command", ["tool", "false || tool", "true & tool", "# comment\ntool", "true; tool"])
def test_command_runs_in_the_package_with_its_venv(tmp_path, command):
    tool_path = tmp_path / "my app/.venv/bin/tool"
    tool_path.parent.mkdir(parents=True)
    tool_path.write_text("#!/bin/sh\npwd\n")
    tool_path.chmod(0o755)
    gates = package_paths.convert_gates_to_root({"setup": ["uv sync"], "test": [command]}, "my app")
    output = subprocess.check_output(["bash", "-c", gates["test"][0]], cwd=tmp_path, text=True)
    assert output == f"{tmp_path}/my app\n"


async def test_acceptance_file_in_the_package_keeps_its_path(environment):
    environment.commit_files({"apps/billing/shipfold.toml": GATE_SETTINGS, "apps/billing/test_a.py": ""})
    flags = (*PACKAGE_FLAGS, "--acceptance", "repo/apps/billing/test_a.py")
    async with open_task_context(environment, *flags, gate=None) as context:
        assert [file.path for file in context.run.start_event.acceptance] == ["apps/billing/test_a.py"]
