"""Toolchains in the user's home directory work in the sandbox, and its other files are hidden."""

import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from shipfold.actors.sandbox import backends, bubblewrap, landlock, launcher_commands
from shipfold.actors.workspace.diagnostics import build_sandbox_hint
from shipfold.events.errors import InvalidInputError
from shipfold.ops.paths import get_home_directory
from tests.support.mock_llm import call_tool
from tests.support.prerequisites import skip_if_unavailable
from tests.support.scripted_model import ScriptedModel, build_finish_call, build_write_calls
from tests.support.task_fixture import (
    get_command_output,
    open_ready_workspace,
    open_task_context,
    snapshot_after_command,
)
from tests.support.user_home import prepend_to_path, write_executables


def create_venv(directory):
    """Create a venv in `directory`, and return its site-packages directory."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    return next(directory.glob("lib/*/site-packages"))


async def test_home_toolchains_run_and_adjacent_files_are_hidden(
    environment, user_home, backend_flags, monkeypatch
):
    def build_program_source(data_path):
        return f"#!/bin/sh\ncat {user_home}/{data_path}\n"

    data_paths_by_program = {
        ".nvm/versions/node/v22/bin/nvm-tool": ".nvm/versions/node/v22/lib/data",
        ".pyenv/shims/pyenv-tool": ".pyenv/versions/3.13/data",
        ".cargo/bin/rust-tool": ".rustup/toolchains/stable/data",
        ".local/share/uv/tools/it/bin/uv-tool": ".local/share/uv/tools/it/pyvenv.cfg",
        "project/bin/project-tool": "project/bin/data",
    }
    private_paths = [
        ".ssh/key",
        ".cargo/credentials.toml",
        ".local/share/keyrings/login",
        "project/.env",
        ".npmrc",
    ]
    private_paths += ["project/lib/keys.rb", "project/ssl/server.key"]
    write_executables(
        user_home,
        {name: build_program_source(data_path) for name, data_path in data_paths_by_program.items()}
        | dict.fromkeys(data_paths_by_program.values(), "+"),
    )
    write_executables(
        user_home, dict.fromkeys(private_paths, "_authToken=secret") | {".config/pip/pip.conf": "[global]"}
    )
    shutil.copy(shutil.which("true"), user_home / ".nvm/versions/node/v22/bin/node")
    (user_home / ".local/bin").mkdir()
    (user_home / ".local/bin/uv-tool").symlink_to("../share/uv/tools/it/bin/uv-tool")
    bin_directories = [(user_home / name).parent for name in data_paths_by_program if "uv-tool" not in name]
    prepend_to_path(monkeypatch, *bin_directories, user_home / ".local/bin", user_home)
    for name in ("RUSTUP_HOME", "PYENV_ROOT"):
        monkeypatch.delenv(name, raising=False)
    variables = {"HTTPS_PROXY": "http://localhost:9", "PIP_INDEX_URL": "http://me:secret@localhost:9"}
    for name, value in (variables | dict.fromkeys(("OPENAI_API_KEY", "SSH_AUTH_SOCK"), "secret")).items():
        monkeypatch.setenv(name, value)
    environment.commit_files({"a": ""})
    write_executables(environment.repo, {".env": "secret"})
    write_executables(get_home_directory(), {"token": "secret"})
    async with (
        open_task_context(environment, *backend_flags) as context,
        open_ready_workspace(context) as workspace,
    ):
        assert (
            await get_command_output(workspace, "; ".join(Path(name).name for name in data_paths_by_program))
            == "+++++"
        )
        assert await get_command_output(workspace, "cat ~/.config/pip/pip.conf") == "[global]"
        # The gateway's proxy replaces the user's, and forwards allowed requests to it.
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+", await get_command_output(workspace, "echo $HTTPS_PROXY"))
        files = [
            *(user_home / name for name in private_paths),
            environment.repo / ".env",
            get_home_directory() / "token",
        ]
        assert "secret" not in await get_command_output(
            workspace, f"cat {shlex.join(map(str, files))} /proc/*/environ; env"
        )


async def test_unix_socket_path_fits_in_temp_directory(environment):
    skip_if_unavailable(bubblewrap.probe_backend())
    environment.commit_files({"a": ""})
    async with open_task_context(environment) as context, open_ready_workspace(context) as workspace:
        await get_command_output(
            workspace, f"python3 -c \"import socket as s; s.socket(s.AF_UNIX).bind('$TMPDIR/{'s' * 60}')\""
        )
        assert (workspace.temp_directory / ("s" * 60)).is_socket()


FINDER_SOURCE = """
import sys, importlib.util
MAPPING = {{"pkg": "{0}/src/pkg"}}
class Finder:
    def find_spec(name, *_):
        if name in MAPPING:
            return importlib.util.spec_from_file_location(name, MAPPING[name] + "/__init__.py")
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("is_sandboxed", [True, False])
@pytest.mark.parametrize("install_type", ["path", "finder", "copy"])
async def test_gate_imports_commit_instead_of_installed_checkout(
    environment, monkeypatch, install_type, is_sandboxed
):
    environment.commit_files(
        {"src/pkg/__init__.py": "print('old')", "src/pkg/gone.py": "", ".gitignore": ".venv\n"}
    )
    installed_files = {
        "path": {"pkg.pth": f"{environment.repo}/src\n"},
        "finder": {
            "pkg.pth": "import __editable___pkg",
            "__editable___pkg.py": FINDER_SOURCE.format(environment.repo),
        },
        "copy": {
            "pkg/__init__.py": "print('old')",
            "pkg-1.dist-info/direct_url.json": f'{{"dir_info": {{}}, "url": "file://{environment.repo}"}}',
        },
    }
    write_executables(
        create_venv(environment.repo / ".venv"),
        installed_files[install_type] | {"library.py": "", "sitecustomize.py": "print('own')"},
    )
    prepend_to_path(monkeypatch, environment.repo / ".venv/bin")
    flags = [] if is_sandboxed else ["--no-sandbox"]
    async with open_task_context(environment, *flags, gate="python -m unittest") as context:
        commit = await snapshot_after_command(
            context, "echo \"print('new')\" > src/pkg/__init__.py; rm src/pkg/gone.py"
        )
        async with open_ready_workspace(context, commit, "gate") as workspace:
            assert await get_command_output(workspace, "python -c 'import library, pkg'") == "own\nnew"
            assert (
                "No module named 'pkg.gone'"
                in (await workspace.run_command("python -c 'import pkg.gone'", 200)).output
            )


@pytest.mark.parametrize("has_namespaces", [True, False])
async def test_replaced_pythonpath_never_imports_the_installed_copy(
    environment, backend_flags, monkeypatch, has_namespaces
):
    if not has_namespaces:
        monkeypatch.setattr(launcher_commands, "probe_namespaces", lambda: "disabled by the test")
    modules = ("pkg/__init__.py", "pkg/core.py", "single.py", "shared/part.py")
    environment.commit_files(
        {f"src/{module}": "VALUE = 'commit'" for module in modules} | {".gitignore": ".venv\n"}
    )
    site_directory = create_venv(environment.repo / ".venv")
    write_executables(site_directory, dict.fromkeys((*modules, "shared/library.py"), "VALUE = 'installed'"))
    metadata = {
        "direct_url.json": f'{{"dir_info": {{}}, "url": "{environment.repo.as_uri()}"}}',
        "RECORD": "".join(f"{module},,\n" for module in modules),
    }
    write_executables(site_directory / "pkg-1.dist-info", metadata)
    prepend_to_path(monkeypatch, environment.repo / ".venv/bin")

    def build_command(python_path, module):
        return f"PYTHONPATH={python_path} python -c 'from {module} import VALUE; print(VALUE)'"

    async with (
        open_task_context(environment, *backend_flags, gate="python -m unittest") as context,
        open_ready_workspace(context, purpose="gate") as workspace,
    ):
        assert await get_command_output(workspace, build_command("tests", "shared.library")) == "installed"
        for module in ("single", "shared.part", "pkg.core"):
            assert await get_command_output(workspace, build_command("src", module)) == "commit"
            assert await get_command_output(workspace, build_command("$PYTHONPATH", module)) == "commit"
            failure = await workspace.run_command(build_command("tests", module), 200)
            assert failure.exit_status == 1
        hint = await build_sandbox_hint(context, failure.output)
    assert "PYTHONPATH" in hint
    grant_flags = shlex.split(hint.rpartition("grant it with ")[2].removesuffix("."))
    async with (
        open_task_context(environment, *backend_flags, *grant_flags, gate="true") as context,
        open_ready_workspace(context, purpose="gate") as workspace,
    ):
        assert await get_command_output(workspace, build_command("tests", "pkg.core")) == "installed"


async def test_gate_program_with_absolute_path_is_readable(environment, user_home):
    write_executables(create_venv(user_home / "env"), {"library.py": ""})
    environment.commit_files({"a": ""})
    gate = f"{user_home}/env/bin/python -c 'import library'"
    async with (
        open_task_context(environment, gate=gate) as context,
        open_ready_workspace(context, purpose="gate") as workspace,
    ):
        await get_command_output(workspace, gate)


async def test_grants_suggested_by_hint_make_commands_succeed(environment, user_home, backend_flags, monkeypatch):
    environment.commit_files({"a": "", ".gitignore": ""})
    write_executables(environment.repo, {".env": "A=1"})
    write_executables(user_home, {".npmrc": "_authToken=x"})
    monkeypatch.setenv("DATABASE_URL", "somewhere")
    with closing(socket.socket(socket.AF_UNIX)) as database_socket:
        database_socket.bind("database.sock")
        database_socket.listen()
        address = environment.directory / "database.sock"
        commands = [
            ". ./.env",
            "cat ~/.npmrc",
            f"cd {environment.directory}; "
            "python3 -c \"import socket as s; s.socket(s.AF_UNIX).connect('database.sock')\""
            f" || ! echo cannot connect to {address}",
            "echo ${DATABASE_URL?}",
        ]
        async with (
            open_task_context(environment, *backend_flags) as context,
            open_ready_workspace(context, purpose="gate") as workspace,
        ):
            failures = [await workspace.run_command(command, 200) for command in commands]
            assert all(result.exit_status for result in failures)
            hint = await build_sandbox_hint(context, "\n".join(result.output for result in failures))
        flags = shlex.split(hint.partition("grant it with ")[2].partition(" (or")[0])
        assert flags[1::2] == [f'sandbox.read=[".env", "~/.npmrc", "{address}"]', 'sandbox.env=["DATABASE_URL"]']
        async with (
            open_task_context(environment, *backend_flags, *flags) as context,
            open_ready_workspace(context) as workspace,
        ):
            for command in commands:
                await get_command_output(workspace, command)
            assert (await workspace.run_command("echo B=2 >> .env", 200)).exit_status
            assert await workspace.create_snapshot() == ""
            assert await build_sandbox_hint(context, "AssertionError: a failed in /usr/lib") == ""


async def test_missing_sandbox_refuses_run_unless_disabled(environment, monkeypatch):
    for module in backends._BACKENDS.values():
        monkeypatch.setattr(module, "probe_backend", lambda: "disabled by the test")
    with pytest.raises(InvalidInputError, match=r"no sandbox is available.*--no-sandbox"):
        await environment.execute_run(ScriptedModel("one"))
    assert not environment.model.requests
    assert (await environment.execute_run(ScriptedModel("one"), "--no-sandbox")).state == "delivered"


async def test_uncommitted_file_fails_gate_under_landlock(environment):
    skip_if_unavailable(landlock.probe_backend())
    environment.commit_files({".gitignore": "*.local\n"})
    calls = [
        *build_write_calls("one"),
        call_tool("run", command="echo > made.local; echo \"open('made.local')\" >> one.py"),
    ]
    model = ScriptedModel("one", overrides={"build/one#1": [calls, build_finish_call()]})
    run = await environment.execute_run(model, "--set", "sandbox.backend=landlock")
    assert run.state == "delivered"
    assert not run.tasks["gate/one#1"].result.passed
