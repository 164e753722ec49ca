"""Suggests the grants that a failed command may need, based on its output."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from shipfold.actors.host_config import SandboxSettings
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.sandbox import backends, landlock, toolchains
from shipfold.actors.sandbox.command import truncate_middle
from shipfold.actors.sandbox.policy import Access, Policy, get_access
from shipfold.actors.workspace import environment

_PATH_TOKEN = re.compile(r"""(?<=['"])[~/][^'"\n]{1,500}(?=['"])|[\w.@+~/-]{2,500}""")
_POOL_ENTRY_PATH = re.compile(r".*/work/\w+/(?:gate|agent)\d+/(?P<subdirectory>tree|home)/(?P<path>.+)")
_ERROR_LINE = re.compile(
    r"(?i)no such|not found|denied|read-only|can(no|')t|could ?n|unable|missing|ENOENT|EACCES|fail|error"
)
_REGISTRY_ERROR = re.compile(r"(?i)\bE?40[134]\b|unauthori[sz]ed|ENEEDAUTH|no matching distribution")
_NETWORK_ERROR = re.compile(
    r"(?i)unreachable|ENETUNREACH|EAI_AGAIN|ENOTFOUND|name resolution|resolve host|dial tcp|dns error"
)
_TMP_DENIED_ERROR = re.compile(r"(?im)/tmp/[^/\s]*\s.*denied|denied.*/tmp/[^/\s]*$")
_NEVER_SUGGESTED_VARIABLE = re.compile(
    r"\w*_API_KEY|NATS_\w+|SHIPFOLD_\w+|SHELL|TERM|PWD|OLDPWD|SHLVL|VIRTUAL_ENV|PYTHONPATH|PORT"
)
_NEVER_SUGGESTED_DIRECTORIES = {".git", ".venv", "node_modules"}
_MAX_SUGGESTIONS = 4
_MAX_OUTPUT_CHARACTERS = 100_000


@dataclass(frozen=True)
class _SandboxInspector:
    """Finds what the sandbox of a task hides from its commands, without opening a workspace."""

    settings: SandboxSettings
    paths: environment.WorkspacePaths
    policy: Policy
    shipfold_home: Path

    @classmethod
    def from_context(cls, context: TaskContext) -> Self:
        settings = context.host_settings.sandbox
        paths = environment.build_workspace_paths(
            context.run.start_event.repo, context.run_directory / "no-workspace"
        )
        policy = environment.build_policy(
            settings, paths, context.host.home, context.store.git_directory / "objects"
        )
        return cls(settings, paths, policy, context.host.home)

    def find_hidden_paths(self, candidates: Iterable[str], tracked_paths: set[str]) -> Iterator[str]:
        """Yield, as a grant, each of `candidates` that exists on the host and that commands cannot read."""
        user_checkout = self.paths.user_checkout
        rules = self.policy.build_rules()
        symlink_targets = set(environment.list_symlinks(self.settings, self.paths).values())
        grants = (_convert_to_grant(candidate) for candidate in candidates)
        for path in environment.resolve_granted_paths(grants, user_checkout):
            if not os.path.exists(path) or path in symlink_targets or path.is_relative_to(self.shipfold_home):
                continue
            if any(map(path.is_relative_to, self.policy.installed_copies)):  # See `describe_hidden_copies`.
                continue
            if user_checkout and user_checkout in path.parents:
                project_path = path.relative_to(user_checkout)
                if str(project_path) not in tracked_paths and _NEVER_SUGGESTED_DIRECTORIES.isdisjoint(
                    project_path.parts
                ):
                    yield str(project_path)
            elif Path.home().is_relative_to(path) or path == user_checkout or len(path.parts) < 3:
                continue  # The grant would be too broad.
            elif path.parts[1] not in ("dev", "proc") and get_access(path.resolve(), rules) == Access.NONE:
                if Path.home() in path.parents:
                    yield f"~/{path.relative_to(Path.home())}"
                elif self.settings.enabled:
                    yield str(path)

    def find_hidden_variables(self, output: str) -> Iterator[str]:
        """Yield the user's variables that commands lack and that the failure in `output` may be about."""
        visible_variables = environment.build_variables(self.settings, self.paths)
        for name in re.findall(r"\b[A-Z][A-Z0-9_]{3,}\b", output):
            if (
                name in os.environ
                and name not in visible_variables
                and not _NEVER_SUGGESTED_VARIABLE.fullmatch(name)
            ):
                yield name
        if _REGISTRY_ERROR.search(output) or _NETWORK_ERROR.search(output):
            yield from environment.list_withheld_variables(self.settings)

    def describe_hidden_copies(self, output: str) -> str:
        errors = re.findall(r"(?:Import|NotFound|Attribute|Permission)Error.*", output)
        identifiers = set(re.findall(r"\w+", "\n".join(errors)))
        copies = [
            str(path)
            for path in self.policy.installed_copies
            if path.stem in identifiers and path not in self.policy.read_paths
        ]
        if not copies or not self.settings.enabled:
            return ""
        return (
            f"The sandbox hides {', '.join(copies)}, which was installed from your checkout and is not the commit "
            "under test. If the command replaces PYTHONPATH, add the project's source directory to it. To use the "
            f"installed copy anyway, grant it with {_format_grant_flag('read', copies)}."
        )


async def build_sandbox_hint(context: TaskContext, output: str) -> str:
    """Return advice on how the sandbox may have caused the failure in `output`, or "" if there is none.

    The result is heuristic: use it only in messages.
    """
    sandbox = _SandboxInspector.from_context(context)
    output = truncate_middle(output, _MAX_OUTPUT_CHARACTERS)
    tracked_paths = set(await context.store.list_tree(context.run.start_event.base))
    candidates = [*_find_error_paths(output), *_list_implicit_dependencies(output)]
    grants = {
        "read": _select_suggestions(sandbox.find_hidden_paths(candidates, tracked_paths)),
        "env": _select_suggestions(sandbox.find_hidden_variables(output)),
    }
    advice = []
    if names := [*grants["read"], *grants["env"]]:
        flags = [_format_grant_flag(key, values) for key, values in grants.items() if values]
        advice.append(
            f"The sandbox hides {', '.join(names)} from commands. If this command needs access, grant it with "
            f"{' '.join(flags)} (or sandbox.write, for a path that it modifies), or in shipfold.toml."
        )
    if copy_advice := sandbox.describe_hidden_copies(output):
        advice.append(copy_advice)
    if sandbox.settings.is_offline and _NETWORK_ERROR.search(output):
        advice.append("The sandbox has no network. Allow it with --set sandbox.network=restricted.")
    if (
        _TMP_DENIED_ERROR.search(output)
        and backends.select_backend(sandbox.settings) == "landlock"
        and landlock.requires_supervisor()
    ):
        advice.append(
            "Without user namespaces, commands have $TMPDIR but not /tmp. Allow them for a private /tmp."
        )
    return " ".join(advice)


def explain_hidden_copies(context: TaskContext, output: str) -> str:
    """Return advice if an error in `output` names a hidden installed copy of the project, and "" otherwise."""
    return _SandboxInspector.from_context(context).describe_hidden_copies(output)


def find_denied_paths(context: TaskContext, output: str) -> list[str]:
    """Return the paths outside the checkout that the errors in `output` name and that the sandbox hides."""
    candidates = _find_error_paths(truncate_middle(output, _MAX_OUTPUT_CHARACTERS))
    hidden_paths = _SandboxInspector.from_context(context).find_hidden_paths(candidates, set())
    return _select_suggestions(path for path in hidden_paths if path.startswith(("~/", "/")))


def _select_suggestions(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))[:_MAX_SUGGESTIONS]


def _format_grant_flag(key: str, values: list[str]) -> str:
    return f"--set {shlex.quote(f'sandbox.{key}={json.dumps(values)}')}"


def _convert_to_grant(token: str) -> str:
    """Return `token` in the syntax of a grant. A path in a workspace is mapped to the user's equivalent."""
    if match := _POOL_ENTRY_PATH.fullmatch(token):
        token = match["path"] if match["subdirectory"] == "tree" else f"~/{match['path']}"
    return token.rstrip(".")


def _find_error_paths(output: str) -> list[str]:
    """Return the tokens that could be paths in the lines of `output` that report an error."""
    return _PATH_TOKEN.findall("\n".join(line for line in output.splitlines() if _ERROR_LINE.search(line)))


def _list_implicit_dependencies(output: str) -> Iterator[str]:
    """Yield paths whose absence may have caused the failure in `output` although no error names them."""
    yield from (".env", ".env.test", ".env.local")
    for command in re.findall(r"(?m)^\$ (.*)", output):  # It may run a program whose layout is not recognized.
        for program_name in re.findall(r"(?:^|[;&|(])\s*(?:\w+=\S*\s+)*([\w./+-]+)", command):
            yield from map(str, toolchains.find_withheld_libraries(program_name))
    if _REGISTRY_ERROR.search(output):
        yield from (f"~/{name}" for name in (*environment.INSTALLER_CONFIG_FILES, ".netrc"))
    if "ModuleNotFoundError" in output:  # The module may be an editable install of another of the user's projects.
        for bin_directory in os.environ.get("PATH", "").split(os.pathsep)[:3]:
            for pth_file in Path(bin_directory).parent.glob("lib/python*/site-packages/*.pth"):
                with suppress(OSError, ValueError):
                    yield from (line for line in pth_file.read_text().splitlines() if line.startswith("/"))
