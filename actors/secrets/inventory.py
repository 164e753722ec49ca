"""Collects the secrets that this host has for a run, and builds the run's Redactor."""

import os
import re
import shlex
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from anyio.to_thread import run_sync

from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.host_config import HostSettings
from shipfold.actors.mcp_config import McpServerSettings, expand_server_settings
from shipfold.actors.sandbox.agent_presets import AGENT_PRESETS
from shipfold.actors.secrets.credential_files import find_file_secrets, has_credential_name
from shipfold.actors.secrets.detection import (
    Secret,
    find_inline_secrets,
    find_variable_secrets,
    is_guessable,
    is_random,
)
from shipfold.actors.secrets.gate_commands import find_command_secrets
from shipfold.actors.secrets.redactor import MIN_VALUE_LENGTH, Redactor, build_patterns
from shipfold.events.limits import MIB
from shipfold.projections.state.run import RunState

MAX_FILE_BYTES = MIB  # A larger granted file is data, not configuration.
MAX_DIRECTORY_ENTRIES = 2000  # Examined in one granted directory, shallowest first.

type GitRunner = Callable[..., Awaitable[bytes]]


async def build_redactor(settings: HostSettings, repo: str, bus_url: str = "") -> Redactor:
    """Return a Redactor for all secrets in the environment, `settings`, `bus_url` and the granted files."""

    def create_redactor() -> Redactor:
        secrets = (
            *_find_environment_secrets(settings),
            *_find_setting_secrets(settings),
            *find_inline_secrets("NATS_URL", bus_url),
            *_find_granted_file_secrets(settings, Path(repo)),
        )
        return Redactor(pattern for secret in secrets for pattern in build_patterns(secret))

    return await run_sync(create_redactor)


async def build_run_redactor(
    settings: HostSettings, run: RunState, store: CommitStore, commits: Iterable[str], bus_url: str
) -> Redactor:
    """Return a Redactor that exempts the run's base, and the guessable values in its spec and in `commits`."""
    start_event = run.start_event
    redactor = await build_redactor(settings, start_event.repo, bus_url)
    if redactor.patterns:
        await exempt_tracked_values(redactor, store.run_cached_git, await store.get_tree_id(start_event.base))
    redactor.exempt_project_text(f"{start_event.repo}\n{store.git_directory}")
    for file in (*start_event.spec.files, *start_event.spec.attachments):
        redactor.exempt_project_text(file.text, only_guessable=True)
    for commit in {*commits, run.trunk_head} - {"", start_event.base}:
        if texts := {pattern.text for pattern in redactor.patterns if pattern.is_guessable}:
            matches = await search_tree(store.run_cached_git, await store.get_tree_id(commit), texts)
            redactor.exempt_project_text(matches, only_guessable=True)
    return redactor


async def exempt_tracked_values(redactor: Redactor, run_git: GitRunner, tree: str) -> None:
    """Exempt each value that is in a file or path of `tree`: it is source code, which agents must see intact."""
    texts = {pattern.text for pattern in redactor.patterns}
    redactor.exempt_project_text(await search_tree(run_git, tree, texts))


async def search_tree(run_git: GitRunner, tree: str, texts: set[str]) -> str:
    """Return the paths of `tree`, and the occurrences of `texts` in its files, one per line."""
    if not texts:
        return ""
    patterns = "\n".join(sorted(texts)).encode(errors="replace")  # on stdin, since any user can list arguments
    options = ("--no-color", "--no-line-number", "--no-column", "-ahoF")
    matches = await run_git("grep", *options, "-f", "-", tree, "--", input=patterns, allowed_statuses=(0, 1))
    paths = await run_git("ls-tree", "-r", "-z", "--name-only", tree)
    return b"\n".join({*matches.split(b"\n"), *paths.split(b"\0")}).decode(errors="replace")


def _find_environment_secrets(settings: HostSettings) -> Iterator[Secret]:
    agents = [
        *settings.agents.values(),
        *(AGENT_PRESETS[name].agent for name in settings.agents if name in AGENT_PRESETS),
    ]
    granted_names = {*settings.sandbox.env, *(name for agent in agents for name in agent.env)}
    granted_names.update(name for server in settings.mcp.values() for name in server.list_variable_names())
    for name, value in os.environ.items():
        is_granted = name in granted_names
        for secret in find_variable_secrets(name, value, is_granted=is_granted):
            is_word = is_guessable(secret.value) or len(secret.value) < MIN_VALUE_LENGTH
            if is_granted or not is_word:  # no command receives the others, so a plain word is a coincidence
                yield secret
        if is_granted and value.lstrip().startswith("{"):
            yield from find_file_secrets(Path(name), value.encode(errors="replace"))


def _find_setting_secrets(settings: HostSettings) -> Iterator[Secret]:
    yield from find_command_secrets(settings.command_secrets)
    yield from find_variable_secrets("notify.webhook", settings.notify.webhook)
    for url in (settings.api_base, *(endpoint.api_base for endpoint in settings.endpoints.values())):
        yield from find_inline_secrets("api_base", url)
    for agent in settings.agents.values():
        yield from find_inline_secrets("agents.command", agent.command)
    for target in (settings.deploy.preview, settings.deploy.production):
        yield from find_inline_secrets("deploy.command", f"{target.command}\n{target.status_command}")
    for server in settings.mcp.values():
        yield from _find_mcp_secrets(expand_server_settings(server, is_strict=False))


def _find_mcp_secrets(server: McpServerSettings) -> Iterator[Secret]:
    for name, value in (*server.env.items(), *server.headers.items()):
        yield from find_variable_secrets(name, value, is_granted=True)
    yield from find_inline_secrets("mcp.args", shlex.join(server.args))
    for argument in server.args:
        yield from find_inline_secrets("mcp.args", argument)
    yield from find_inline_secrets("mcp.url", server.url)
    # Some hosted servers take their key as a path segment.
    yield from (Secret("mcp.url", part) for part in re.split("[/?=&]", server.url)[3:] if is_random(part))


def _find_granted_file_secrets(settings: HostSettings, checkout: Path) -> Iterator[Secret]:
    names = [*settings.sandbox.read, *settings.sandbox.write]
    for target in (settings.deploy.preview, settings.deploy.production):
        names += [*target.read_paths, *target.write_paths]
    for server in settings.mcp.values():
        names += [*server.read, *server.write]
    paths = [checkout / os.path.expanduser(name) for name in names]
    for name, agent in settings.agents.items():
        files = [*agent.logins, *agent.settings]
        if preset := AGENT_PRESETS.get(name):
            files += [*preset.agent.logins, *preset.agent.settings, *preset.read_only_logins]
        paths += [Path.home() / file for file in files if not file.endswith(".md")]
    for path in paths:
        for file in _list_configuration_files(path) if path.is_dir() else [path]:
            with suppress(OSError):  # what this process cannot read, no command can print
                if file.is_file() and file.stat().st_size <= MAX_FILE_BYTES:
                    yield from find_file_secrets(file, file.read_bytes())


def _list_configuration_files(directory: Path) -> Iterator[Path]:
    """Yield the files in `directory` that may contain credentials. It may also be a toolchain or a data set."""
    is_hidden = directory.name.startswith(".") or directory.parent.name == ".config"
    is_configuration = is_hidden or directory.name == "config" or has_credential_name(directory)
    entries = (path for pattern in ("*", "*/*", "*/*/*") for path in directory.glob(pattern))
    for path in islice(entries, MAX_DIRECTORY_ENTRIES):
        if has_credential_name(path) or (is_configuration and path.parent == directory):
            yield path
