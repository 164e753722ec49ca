"""Selects a JavaScript project's package manager: npm, pnpm, Yarn or Bun."""

import re
import shlex
import shutil
from dataclasses import dataclass

from shipfold.ops.settings.ci_workflows import get_string
from shipfold.ops.settings.gate_detection.project import Project

_LOCK_FILES = {
    "pnpm": ("pnpm-lock.yaml",),
    "yarn": ("yarn.lock",),
    "bun": ("bun.lock", "bun.lockb"),
    "npm": ("package-lock.json", "npm-shrinkwrap.json"),
}
_PNPM_VERSIONS = {"5": "7", "6": "8"}  # By the major version of the lock file.


@dataclass(frozen=True)
class PackageManager:
    """Builds the commands of one package manager."""

    name: str
    program: str  # The command that starts it, which is not its name if it is not installed.
    install_arguments: str
    is_yarn_berry: bool

    def build_script_command(self, script_name: str) -> str:
        """Return the command that runs `script_name` in the current directory."""
        if script_name == "test" and self.name != "bun":
            return f"{self.program} test"
        return f"{self.program} run {script_name}"

    def build_binary_command(self, command: str) -> str:
        """Return the command that runs `command`, whose program a dependency provides."""
        subcommand = {"npm": "exec --no --", "pnpm": "exec"}.get(self.name, "run")
        return f"{self.program} {subcommand} {command}"

    def build_members_command(self, script_name: str) -> str:
        """Return the command that runs `script_name` in each member that has it."""
        if self.name == "pnpm":
            return f"{self.program} --recursive --no-bail run {script_name}"
        if self.name == "bun":
            return f"{self.program} run --filter '*' {script_name}"
        if self.is_yarn_berry:
            return f"{self.program} workspaces foreach --all --topological-dev --exclude . run {script_name}"
        # Yarn 1 fails on a member that lacks the script, and npm can use its node_modules.
        return f"npm run {script_name} --workspaces --if-present"


async def build_install_commands(project: Project) -> list[str]:
    """Return the command that installs the dependencies of `project`, if it has a valid package.json."""
    if await project.read_json("package.json") is None:
        return []
    manager = await select_package_manager(project)
    return [f"{manager.program} {manager.install_arguments}"]


async def select_package_manager(project: Project) -> PackageManager:
    """Return the manager that package.json names, or else the one whose lock file exists."""
    declaration = get_string(await project.read_json("package.json"), "packageManager")
    if match := re.match(r"(npm|pnpm|yarn|bun)@(\d[\w.-]*)", declaration):
        name, version = match.groups()
    else:
        default_name = "pnpm" if project.has_file("pnpm-workspace.yaml") else "npm"
        name = next((name for name, files in _LOCK_FILES.items() if project.has_file(*files)), default_name)
        version = ""
    is_yarn_berry = name == "yarn" and (project.has_file(".yarnrc.yml") or version[:2] not in ("", "1."))

    if not project.has_file(*_LOCK_FILES[name]):
        # Where CI is set, Yarn 2 and later refuse to create a lock file.
        other_arguments = "install --no-immutable" if is_yarn_berry else "install"
        install_arguments = "install --no-package-lock" if name == "npm" else other_arguments
    elif name == "npm":
        install_arguments = "ci"
    else:
        install_arguments = "install --immutable" if is_yarn_berry else "install --frozen-lockfile"

    # Unlike Corepack, npx comes with Node.js, and puts the manager on PATH for the scripts that call it.
    if name == "npm" or shutil.which(name):
        program = name
    elif is_yarn_berry:
        program = f"npx --yes --package=@yarnpkg/cli-dist@{version or '4'} yarn"
    else:
        program = shlex.join(["npx", "--yes", f"{name}@{version or await _infer_version(project, name)}"])
    return PackageManager(name, program, install_arguments, is_yarn_berry)


async def _infer_version(project: Project, manager_name: str) -> str:
    """Return the major version of `manager_name` that can read the project's lock file."""
    if manager_name != "pnpm":
        return "1"
    match = re.match(r"lockfileVersion: '?(\d+)", await project.read_text("pnpm-lock.yaml"))
    return _PNPM_VERSIONS.get(match[1] if match else "", "10")
