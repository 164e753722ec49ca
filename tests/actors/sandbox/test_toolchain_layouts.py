"""A directory on PATH exposes its executables and their installation, and nothing else near it."""

import shlex
import shutil
import subprocess
import sys

import pytest

from shipfold.actors.sandbox import toolchains
from shipfold.actors.sandbox.policy import Access, Policy, get_access
from shipfold.actors.workspace import environment as workspace_environment
from shipfold.actors.workspace.diagnostics import build_sandbox_hint
from tests.support.task_fixture import get_command_output, open_ready_workspace, open_task_context
from tests.support.user_home import prepend_to_path, write_executables

# name: (directory on PATH, whether its executable is compiled, readable files, hidden files)
LAYOUTS = {
    "project": ("app/bin", False, [], ["app/lib/secrets.rb", "app/ssl/server.key", "app/share/a", "app/bin/.env"]),
    "built project": ("app/bin", True, [], ["app/go.mod", "app/lib/a.go", "app/pkg/tool/a.go", "app/shims/a"]),
    "project root": ("app", False, [], ["app/.env", "app/src/main.py", "app/lib/a"]),
    "project with jars": ("app/bin", False, [], ["app/pom.xml", "app/lib/vendor.jar"]),
    "venv in a project": (
        "app/bin",
        False,
        ["app/pyvenv.cfg", "app/lib/python3.15/site-packages/a.py"],
        ["app/setup.py", "app/lib/own.py", "app/secrets.json"],
    ),
    "make install": ("opt/bin", True, ["opt/lib/liba.so", "opt/share/a"], ["opt/ssl/server.key", "opt/etc/a"]),
    "conda": (
        "conda/bin",
        True,
        ["conda/conda-meta/history", "conda/lib/a", "conda/ssl/cacert.pem", "conda/envs/dev/bin/a"],
        ["conda/.condarc", "conda/conda-meta/state", "conda/etc/conda/activate.d/a.sh", "conda/ssl/a.key"],
    ),
    "homebrew": (
        "brew/bin",
        False,
        ["brew/Cellar/jq/1/lib/a", "brew/etc/openssl@3/cert.pem"],
        ["brew/var/postgres/base", "brew/etc/my.cnf", "brew/etc/openssl@3/private/a.key"],
    ),
    "go": ("go/bin", True, ["go/pkg/tool/linux_amd64/compile", "go/src/fmt/print.go"], []),
    "gopath": ("go/bin", True, [], ["go/src/example.test/private/main.go"]),
    "jdk": ("jdk/bin", True, ["jdk/lib/jvm.cfg", "jdk/conf/security/java.security"], []),
    "maven": ("mvn/bin", False, ["mvn/lib/a.jar", "mvn/boot/a.jar", "mvn/bin/m2.conf"], ["mvn/conf/settings.xml"]),
    "local": (".local/bin", True, [".local/lib/liba.so"], [".local/share/keyrings/login", ".local/state/a"]),
}


def get_toolchain_access(path_directory, path):
    """Return the access to `path` that having `path_directory` on PATH grants."""
    return get_access(path, Policy(read_paths=toolchains.find_required_paths(path_directory)).build_rules())


@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_layout_exposes_only_its_installation(user_home, layout_name):
    directory, is_compiled, readable_names, hidden_names = LAYOUTS[layout_name]
    write_executables(
        user_home, dict.fromkeys([*readable_names, *hidden_names], "data") | {f"{directory}/tool": "#!/bin/sh\n"}
    )
    for name in (*readable_names, *hidden_names):
        (user_home / name).chmod(0o644)
    if is_compiled:
        shutil.copy(shutil.which("true"), user_home / directory / "tool")
    expected = dict.fromkeys([f"{directory}/tool", *readable_names], Access.READ)
    expected |= dict.fromkeys(hidden_names, Access.NONE)
    assert {name: get_toolchain_access(user_home / directory, user_home / name) for name in expected} == expected


def test_symlink_exposes_only_an_executable_target(user_home):
    write_executables(user_home, {"app/bin/tool": "", "app/bin/other": "", "app/lib/secrets.rb": ""})
    (user_home / ".ssh/key").chmod(0o600)
    (user_home / "bin").mkdir()
    (user_home / "bin/tool").symlink_to(user_home / "app/bin/tool")
    (user_home / "bin/key").symlink_to(user_home / ".ssh/key")
    names = ["app/bin/tool", "app/bin/other", "app/lib/secrets.rb", ".ssh/key"]
    assert [name for name in names if get_toolchain_access(user_home / "bin", user_home / name)] == [
        "app/bin/tool"
    ]


async def test_script_runs_with_the_copied_venv_in_its_shebang(environment, user_home, backend_flags, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "--copies", user_home / "env"], check=True)
    write_executables(next((user_home / "env").glob("lib/*/site-packages")), {"library.py": "print('imported')"})
    write_executables(user_home, {"bin/tool": f"#!{user_home}/env/bin/python\nimport library"})
    prepend_to_path(monkeypatch, user_home / "bin")
    environment.commit_files({"a": ""})
    async with (
        open_task_context(environment, *backend_flags) as context,
        open_ready_workspace(context) as workspace,
    ):
        assert await get_command_output(workspace, "tool") == "imported"


async def test_hint_names_denied_library_directory_and_its_grant(
    environment, user_home, backend_flags, monkeypatch
):
    script = f"#!/bin/sh\ncat {user_home}/app/lib/data 2>/dev/null || ! echo no module named data"
    write_executables(user_home, {"app/bin/app-tool": script, "app/lib/data": "loaded"})
    prepend_to_path(monkeypatch, user_home / "app/bin")
    environment.commit_files({"a": ""})
    async with (
        open_task_context(environment, *backend_flags) as context,
        open_ready_workspace(context, purpose="gate") as workspace,
    ):
        result = await workspace.run_command("app-tool", 200)
        hint = await build_sandbox_hint(context, f"$ app-tool\n{result.output}")
    assert result.exit_status == 1
    flags = shlex.split(hint.partition("grant it with ")[2].partition(" (or")[0])
    assert flags == ["--set", 'sandbox.read=["~/app/lib"]']
    async with (
        open_task_context(environment, *backend_flags, *flags) as context,
        open_ready_workspace(context, purpose="gate") as workspace,
    ):
        assert await get_command_output(workspace, "app-tool") == "loaded"


@pytest.mark.usefixtures("user_home")
async def test_private_files_and_applications_in_system_directories_are_hidden(
    environment, backend_flags, tmp_path, monkeypatch
):
    system_directory = tmp_path / "system"
    for name in ("etc/hosts", "etc/service/key", "opt/tool/data", "opt/store/.env", "opt/store/main.py"):
        (system_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (system_directory / name).write_text(f"{name}\n")
    (system_directory / "etc/service/key").chmod(0o600)
    monkeypatch.setattr(toolchains, "SYSTEM_PATHS", (*toolchains.SYSTEM_PATHS, system_directory))
    monkeypatch.setattr(workspace_environment, "CONFIG_DIRECTORY", system_directory / "etc")
    monkeypatch.setattr(workspace_environment, "ADD_ON_DIRECTORY", system_directory / "opt")
    environment.commit_files({"notes.txt": ""})
    paths = "etc/hosts etc/service/key opt/tool/data opt/store/.env opt/store/main.py"
    command = f"cd {system_directory}; cat {paths} 2>&- || true"
    async with (
        open_task_context(environment, *backend_flags) as context,
        open_ready_workspace(context) as workspace,
    ):
        assert (await get_command_output(workspace, command)).split() == ["etc/hosts", "opt/tool/data"]
