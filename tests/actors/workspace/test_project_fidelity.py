"""What the tools and commands of a workspace see: unusual file names, colours and variables."""

import re
import shlex
from pathlib import Path

from shipfold.actors.agent.tools.builtin import BuiltinTools, RunArguments, SearchArguments
from shipfold.actors.host_config import SandboxSettings
from shipfold.actors.workspace.environment import build_variables, build_workspace_paths
from tests.support.prerequisites import require_program
from tests.support.task_fixture import get_command_output, open_ready_workspace, open_task_context


async def test_search_takes_names_literally_and_output_has_no_colours(environment):
    paths = ["app/[slug]/page.tsx", "app/s/page.tsx", "app/[user-id]/page.tsx", ":odd/é *.txt"]
    environment.commit_files(dict.fromkeys(paths, "needle\n"))
    async with open_task_context(environment) as context, open_ready_workspace(context) as workspace:
        tools = BuiltinTools(context, workspace)
        for search_path, expected_path in (
            (paths[0], paths[0]),
            ("app/[slug]", paths[0]),
            ("app/[user-id]/*.tsx", paths[2]),
            (":odd", paths[3]),
        ):
            assert await tools.search_files(SearchArguments("needle", search_path)) == f"{expected_path}:1:needle"
        command = r"printf '\033[1;31mred\033[0m %s' ${NO_COLOR-unset}"
        assert await tools.run_command(RunArguments(command)) == "red unset\n[exit status 0]"


async def test_jvm_has_the_private_directories(environment):
    require_program("java")
    environment.commit_files({"a": ""})
    async with open_task_context(environment) as context, open_ready_workspace(context) as workspace:
        output = await get_command_output(workspace, "java -XshowSettings:properties -version")
        assert f"user.home = {workspace.paths.home_directory}\n" in output
        assert f"java.io.tmpdir = {workspace.temp_directory}\n" in output


def test_granted_jvm_options_are_retained(monkeypatch):
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-Xmx1g")
    paths = build_workspace_paths("url", Path("/a b"))
    options = build_variables(SandboxSettings(env=("JAVA_TOOL_OPTIONS",)), paths)["JAVA_TOOL_OPTIONS"]
    assert shlex.split(options) == ["-Duser.home=/a b/home", "-Djava.io.tmpdir=/a b/tmp", "-Xmx1g"]


def test_each_variable_that_shipfold_sets_is_documented(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {"HOME": str(tmp_path), "PATH": "/usr/bin"})
    variables = build_variables(SandboxSettings(), build_workspace_paths(str(tmp_path), tmp_path / "workspace"))
    documentation = (Path(__file__).parents[3] / "docs/repositories.md").read_text()
    assert set(variables) - set(re.findall(r"`\$?(\w+)[`=]", documentation)) == set()
