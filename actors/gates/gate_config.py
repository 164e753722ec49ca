"""Traces gate commands to the scripts that they run, and detects changes to scripts and runner settings."""

import json
import posixpath
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial

from shipfold.actors.analysis import file_types
from shipfold.actors.analysis.detected_change import DetectedChange
from shipfold.actors.analysis.makefile import find_make_dependencies
from shipfold.actors.analysis.runner_settings import find_settings_changes, parse_table
from shipfold.actors.analysis.test_parser import parse_test_file
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.diff import Diff, read_text
from shipfold.events.settings import Gates

type Scripts = dict[tuple[str, str], str]  # Script text by path and by the label of its section of that file.
type FileReader = Callable[[str], Awaitable[str]]
type ScriptFinder = Callable[[str], list[str]]  # Returns the paths that a command may execute.

_SCRIPT_PATH = re.compile(
    r"(^|/)[^./]+$|\.(sh|bash|mk)$"
    r"|(\b|_|run)(test|check|verify|lint|gate)s?([-_.A-Z][^/]*)?\.(py|[cm]?[jt]s|rb)$"
)
_PACKAGE_MANAGERS = {"npm", "pnpm", "yarn", "bun", "npm-run-all", "run-s", "run-p", "turbo"}
_MAKE_PROGRAMS = {"make", "MAKE", "just"}
_MAKEFILE_NAMES = ("GNUmakefile", "makefile", "Makefile", "justfile")
_LEADING_CD = re.compile(r"cd ('?)(.+?)\1 (&&|\|\|)")
_COMMAND_TOKEN = re.compile(r"[\w./:@-]+")


async def trace_gate_commands(store: CommitStore, diff: Diff, gates: Gates) -> tuple[Scripts, Scripts]:
    """Return the scripts that the commands in `gates` run, before and after `diff`."""
    commands = [*gates.format, *gates.build, *gates.test, *gates.scoped, *gates.browser]
    return await trace_commands(store, diff, commands, _find_gate_scripts)


async def trace_commands(
    store: CommitStore, diff: Diff, commands: list[str], find_scripts: ScriptFinder
) -> tuple[Scripts, Scripts]:
    """Return the package scripts, make rules and script files that `commands` run, before and after `diff`."""
    unchanged_texts: dict[str, str] = {}

    async def read_file(changed_texts: dict[str, str], path: str) -> str:
        if path in diff.files and path not in diff.entries and path not in unchanged_texts:
            unchanged_texts[path] = await read_text(store, diff.commit, path)
        return changed_texts.get(path) or unchanged_texts.get(path, "")

    package_paths = {"package.json", *(path for path in diff.entries if path.endswith("/package.json"))}
    read_old_file = partial(read_file, diff.old_texts)
    read_new_file = partial(read_file, diff.new_texts)
    old_scripts = await _collect_scripts(commands, read_old_file, diff.base_files, package_paths, find_scripts)
    new_scripts = await _collect_scripts(commands, read_new_file, diff.files, package_paths, find_scripts)
    return old_scripts, new_scripts


def find_config_changes(
    diff: Diff, gates: Gates, old_scripts: Scripts, new_scripts: Scripts
) -> Iterator[DetectedChange]:
    """Yield the changes to gate scripts and runner settings. A project without tests may add its first ones."""
    has_tests = file_types.has_tests(diff.base_files)
    for path, label in sorted({*old_scripts, *new_scripts}):
        old_text = old_scripts.get((path, label))
        if old_text is None:
            is_new_package = path not in diff.base_files and path.endswith("package.json")
            is_protected = has_tests and not is_new_package
        else:
            is_protected = "no test specified" not in old_text  # The placeholder script of `npm init`.
        if is_protected and old_text != new_scripts.get((path, label)):
            yield DetectedChange(path, f"{label}, which a gate runs, has changed")
    if has_tests:
        command_text = " ".join((*gates.format, *gates.build, *gates.test, *old_scripts.values()))
        yield from find_settings_changes(diff, command_text)


def _tokenize_command(command: str) -> list[str]:
    return [token.removeprefix("./") for token in _COMMAND_TOKEN.findall(command)]


def _find_gate_scripts(command: str) -> list[str]:
    """Return the tokens of `command` that are named like a script and are not test files in a parsed language."""
    paths = filter(_SCRIPT_PATH.search, _tokenize_command(command))
    return [path for path in paths if not (file_types.is_test(path) and parse_test_file(path, ""))]


async def _collect_scripts(
    commands: list[str],
    read_file: FileReader,
    files: set[str],
    package_paths: set[str],
    find_scripts: ScriptFinder,
) -> Scripts:
    """Return the scripts that `commands` run, directly or through other scripts, in a commit with `files`."""
    scripts: Scripts = {}
    pending_commands = list(commands)
    directories = {".", *(match[2] for match in map(_LEADING_CD.match, commands) if match)}
    while pending_commands:
        command = pending_commands.pop()
        tokens = _tokenize_command(command)
        called_scripts: Scripts = {}
        for path in files.intersection(_join_paths(directories, find_scripts(command))):
            called_scripts[path, "the script"] = await read_file(path)
        if _PACKAGE_MANAGERS.intersection(tokens):
            for path in package_paths:
                for name, text in _find_package_scripts(await read_file(path), tokens).items():
                    called_scripts[path, f"the script `{name}`"] = text
        if _MAKE_PROGRAMS.intersection(tokens):
            for path in _join_paths(directories, _MAKEFILE_NAMES):
                for name, text in find_make_dependencies(await read_file(path), tokens).items():
                    called_scripts[path, f"`{name}`"] = text
        pending_commands += [text for key, text in called_scripts.items() if key not in scripts]
        scripts |= called_scripts
    return scripts


def _join_paths(directories: Iterable[str], paths: Sequence[str]) -> list[str]:
    """Return each of `paths` relative to the root, for a command that runs in any of `directories`."""
    return [posixpath.normpath(posixpath.join(directory, path)) for directory in directories for path in paths]


def _find_package_scripts(package_json: str, tokens: list[str]) -> dict[str, str]:
    """Return, by name, the scripts in `package_json` that `tokens` name, with their pre and post hooks."""
    scripts = parse_table(json.loads, package_json).get("scripts")
    if not isinstance(scripts, dict):
        return {}
    script_names = {"test" if token == "t" else token for token in tokens}  # `npm t` is an alias of `npm test`.
    names_with_hooks = {prefix + name for name in script_names for prefix in ("", "pre", "post")}
    return {name: str(scripts[name]) for name in names_with_hooks.intersection(scripts)}
