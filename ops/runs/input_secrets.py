"""Removes secrets from user input before it enters the log: gate commands, specs and answers."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from shipfold.actors.git.cli import GitCommandError, run_git
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.secrets.detection import find_inline_spans
from shipfold.actors.secrets.free_text import redact_user_input
from shipfold.actors.secrets.gate_commands import mask_command
from shipfold.actors.secrets.inventory import build_redactor, exempt_tracked_values, search_tree
from shipfold.ops import bootstrap, host_state
from shipfold.ops.settings.config import SettingsLayer


def mask_gates(layer: SettingsLayer, tracked_values: Collection[str] = ()) -> SettingsLayer:
    """Return `layer` with its gates' passwords, except `tracked_values`, moved to `command_secrets`."""
    command_secrets = dict(layer.get("command_secrets", {}))

    def mask_passwords(command: str) -> str:
        spans = find_inline_spans(command)
        spans = [span for span in spans if command[span.start : span.end] not in tracked_values]
        return mask_command(command, spans, command_secrets)

    gates = {
        kind: mask_passwords(commands) if isinstance(commands, str) else list(map(mask_passwords, commands))
        for kind, commands in layer.get("gates", {}).items()
    }
    if not command_secrets:
        return layer
    masked_layer = layer | {"command_secrets": command_secrets}
    if gates:
        masked_layer["gates"] = gates
    return masked_layer


async def mask_configured_gates(run_id: str, gates: SettingsLayer, store: CommitStore, base: str) -> SettingsLayer:
    """Return `gates` without passwords, and store those as host settings of `run_id`.

    A value that is committed in `base` stays in its command, so that every host can run it.
    """
    values = set(mask_gates({"gates": gates}).get("command_secrets", {}).values())
    single_line_values = {value for value in values if "\n" not in value}
    matches = await search_tree(store.run_cached_git, await store.get_tree_id(base), single_line_values)
    layer = mask_gates({"gates": gates}, {value for value in values if value in matches})
    host_state.store_run_settings(run_id, {key: value for key, value in layer.items() if key != "gates"})
    return dict(layer["gates"])


async def redact_input[T](value: T, run_id: str, repo: str, base: str) -> T:
    """Return `value` without the secrets of this host, except values that are committed in `base` of `repo`."""
    redactor = await build_redactor(bootstrap.create_host().load_settings(run_id), repo)
    if redact_user_input(redactor, value) != value and Path(repo).is_dir():
        # A new project has no commit, and `build_start_event` reports an invalid `base`.
        with suppress(GitCommandError):
            await exempt_tracked_values(redactor, partial(run_git, Path(repo)), base)
    return redact_user_input(redactor, value)
