"""Runs commands in a sandbox from a separate process, which can change user or simulate an older kernel.

Tests call `start_runner` or `run_commands`, which execute this module as a script.
"""

import errno
import json
import os
import shutil
import subprocess
import sys
from contextlib import aclosing
from dataclasses import asdict
from pathlib import Path

import anyio

from shipfold.actors.host_config import SandboxSettings
from shipfold.actors.sandbox import landlock, launcher_commands, seccomp, supervisor_client, toolchains
from shipfold.actors.sandbox.command import CommandResult
from shipfold.actors.sandbox.launcher import kernel
from shipfold.actors.sandbox.policy import Policy
from shipfold.actors.sandbox.shell import Shell

SYSTEM_SEARCH_PATH = "/usr/bin:/bin:/usr/local/bin"  # Readable by every user.
NOBODY_USER_ID = 65534

# The system calls that fail where namespaces cannot be used: under Docker's default seccomp profile, and under
# Ubuntu's AppArmor restriction, which allows a user namespace and denies its capabilities.
RESTRICTIONS = {
    "container": ("unshare", "mount"),
    "apparmor": ("mount",),
    "no-seccomp": ("unshare", "mount", "seccomp"),
}


def change_owner(directory, user_id):
    """Give `directory` and its contents to `user_id`. If that user owns it already, no ctime changes."""
    if directory.stat().st_uid != user_id:
        subprocess.run(["chown", "-R", str(user_id), directory], check=True)


def start_runner(directory, commands, *, user_id=None, restriction="", abi_version=0, stderr=None, **settings):
    """Start a process that runs the values of `commands` in one sandbox, and prints their results as JSON.

    `directory` is the `sandbox_directory` fixture. A nonzero `abi_version` caps the Landlock ABI version,
    `restriction` is a key of RESTRICTIONS, and `settings` are the fields of SandboxSettings.
    """
    user_id = os.geteuid() if user_id is None else user_id
    change_owner(directory, user_id)
    request = json.dumps([user_id, restriction, min(abi_version, landlock.get_abi_version()), settings, commands])
    return subprocess.Popen(
        [sys.executable, "-P", __file__, directory, request], stdout=subprocess.PIPE, stderr=stderr, text=True
    )


def run_commands(directory, commands, **options):
    """Return the CommandResult for each key of `commands`. `options` are those of `start_runner`."""
    runner = start_runner(directory, commands, stderr=subprocess.PIPE, **options)
    output, error_output = runner.communicate()
    assert runner.returncode == 0, error_output
    return {name: CommandResult(**fields) for name, fields in json.loads(output).items()}


def get_runner_error(directory, commands, **options):
    """Assert that the runner fails, and return its stderr. `options` are those of `start_runner`."""
    runner = start_runner(directory, commands, stderr=subprocess.PIPE, **options)
    output, error_output = runner.communicate()
    assert runner.returncode != 0, output
    return error_output


def restrict_process(restriction):
    """Make the kernel refuse the calls of `restriction` to this process and its descendants."""
    kernel.call_kernel("prctl", kernel.PR_SET_NO_NEW_PRIVS, 1)
    rules = [seccomp.build_refusal(name, errno.EPERM) for name in RESTRICTIONS[restriction]]
    kernel.install_filter(seccomp.build_program(rules))


def _open_shell(directory, settings):
    policy = Policy(
        read_paths=(*toolchains.SYSTEM_PATHS, directory / "readable", *map(Path, settings.read)),
        write_paths=(directory / "writable",),
        hidden_paths=(directory / "readable/hidden",),
        network=settings.network,
    )
    return aclosing(Shell(settings, policy, directory / "writable", os.open(os.devnull, os.O_RDONLY)))


async def _switch_user(directory, user_id):
    """Become `user_id`, who may be unable to read this interpreter and this checkout."""
    async with _open_shell(directory, SandboxSettings(enabled=False)) as shell:
        await shell.run_command("true", {}, 60)  # Triggers every deferred import while its module is readable.
    sys.executable = shutil.which("python3", path=SYSTEM_SEARCH_PATH)
    supervisor_client.SUPERVISOR_SCRIPT = Path(shutil.copy(supervisor_client.SUPERVISOR_SCRIPT, directory))
    shutil.copytree(launcher_commands._PACKAGE_PARENT / "launcher", directory / "launcher")
    launcher_commands._PACKAGE_PARENT = directory
    os.environ["HOME"] = str(directory)
    os.setgroups([])
    os.setgid(user_id)
    os.setuid(user_id)


async def _execute_request(directory, user_id, restriction, abi_version, settings, commands):
    if restriction:
        restrict_process(restriction)
    if abi_version:
        landlock.get_abi_version = lambda: abi_version
    if user_id != os.geteuid():
        await _switch_user(directory, user_id)
    results = {}
    async with _open_shell(directory, SandboxSettings(**settings)) as shell:
        for name, command in commands.items():
            results[name] = asdict(await shell.run_command(command, {"PATH": SYSTEM_SEARCH_PATH}, 120))
    print(json.dumps(results))


if __name__ == "__main__":
    anyio.run(_execute_request, Path(sys.argv[1]), *json.loads(sys.argv[2]))
