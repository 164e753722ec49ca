"""Detects changes to the configuration files of the test runners and linters that the gates use."""

import configparser
import json
import re
import tomllib
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any

from shipfold.actors.analysis.detected_change import DetectedChange
from shipfold.actors.analysis.test_parser import ParsedTestFile, parse_test_file
from shipfold.actors.git.diff import Diff

_TEST_RUNNERS = ("pytest", "coverage", "jest", "vitest", "mocha", "ava", "c8", "nyc", "shipfold")
# No other runner starts these or reads their settings, so they count only if a gate command names them.
_STANDALONE_RUNNERS = ("tox", "nox", "playwright", "cypress", "karma")
_LINTERS = ("ruff", "mypy", "pyright", "black", "flake8", "pylint", "eslint", "prettier", "biome", "golangci")
# Files whose entire content configures a test runner.
_RUNNER_CONFIG_PATH = re.compile(
    r"(^|/)((vitest|jest|playwright|cypress|karma)\.(config|conf|workspace|setup)\.\w+|\.mocharc\.\w+|\.coveragerc"
    r"|noxfile\.py|(site|user)customize\.py|[^/]*\.pth|\.rspec|phpunit\.xml|\.?nextest\.toml)$"
    r"|^(shipfold\.toml|_?(pytest|unittest)(\.py|/.*))$"
)
_COLLECTION_HOOK_PREFIXES = (
    "pytest_collect",
    "pytest_ignore",
    "pytest_pycollect",
    "pytest_runtest_setup",
    "pytest_generate",
)

type SettingsSections = dict[str, Any]  # By the label that error messages use for the section.


def find_settings_changes(diff: Diff, command_text: str) -> Iterator[DetectedChange]:
    """Yield each settings section that `diff` changes. `command_text` holds the gate commands and scripts."""
    tools = (*_TEST_RUNNERS, *(name for name in (*_LINTERS, *_STANDALONE_RUNNERS) if name in command_text))
    unused_runners = tuple(name for name in _STANDALONE_RUNNERS if name not in tools)
    for path in diff.entries:
        is_new_config = path not in diff.old_texts and _RUNNER_CONFIG_PATH.search(path)
        if is_new_config and PurePosixPath(path).name.startswith(unused_runners):
            continue
        old_sections = _extract_settings(path, diff.old_texts.get(path, ""), tools)
        new_sections = _extract_settings(path, diff.new_texts.get(path, ""), tools)
        for label in sorted({*old_sections, *new_sections}):
            if old_sections.get(label) != new_sections.get(label):
                yield DetectedChange(path, f"{label}, which configures the gates, was modified")


def parse_table(parser: Callable[[str], Any], text: str) -> dict[str, Any]:
    """Return `parser(text)`, or an empty dict if `text` is malformed or its top level is not a mapping."""
    try:
        table = parser(text)
    except ValueError, configparser.Error:
        return {}
    return table if isinstance(table, dict) else {}


def _extract_settings(path: str, text: str, tools: tuple[str, ...]) -> SettingsSections:
    """Return the sections of the file `path`, with the content `text`, that configure any of `tools`."""
    if not text:
        return {}
    file_name = PurePosixPath(path).name
    if _RUNNER_CONFIG_PATH.search(path) or _is_linter_config(file_name, tools):
        return {"the file": text.split()}
    if file_name in ("pyproject.toml", "pytest.toml", ".pytest.toml", "package.json"):
        return _extract_tool_tables(file_name, text, tools)
    if file_name in ("pytest.ini", ".pytest.ini", "tox.ini", "setup.cfg"):
        return _extract_ini_sections(text, tools)
    if file_name == "conftest.py" and (parsed_file := parse_test_file(path, text)):
        return _extract_collection_hooks(parsed_file)
    if file_name.startswith("vite.config."):
        return {"`test`": "".join(re.findall(r"\btest\s*:.*", text, re.DOTALL)).split() or None}
    if file_name in (".npmrc", ".yarnrc"):
        options = re.findall(r"^\s*(?:script-shell|node-options|if-present).*", text, re.MULTILINE)
        return {"a script execution option": options or None}
    if file_name.startswith("tsconfig"):
        options = re.findall(r'"strict\w*"\s*:\s*false|"noCheck"\s*:\s*true', text)
        return {"a type-checking strictness option": options or None}
    return {}


def _is_linter_config(file_name: str, tools: tuple[str, ...]) -> bool:
    linters = (tool for tool in tools if tool in _LINTERS)
    return any(re.match(rf"\.?{linter}(rc|ignore|\.config)?(\.(?!py$)\w+)?$", file_name) for linter in linters)


def _extract_tool_tables(file_name: str, text: str, tools: tuple[str, ...]) -> SettingsSections:
    """Return the non-empty tables for `tools` in the JSON or TOML document `text`."""
    document = parse_table(json.loads if file_name == "package.json" else tomllib.loads, text)
    tables = document.get("tool", {}) if file_name == "pyproject.toml" else document
    if not isinstance(tables, dict):
        return {}
    sections = {f"`{tool}`": _strip_markers(tables.get(tool)) for tool in tools}
    return {label: section for label, section in sections.items() if section}


def _extract_ini_sections(text: str, tools: tuple[str, ...]) -> SettingsSections:
    """Return the non-empty sections of the INI document `text` whose names contain any of `tools`."""
    keywords = (*tools, "testenv") if "tox" in tools else tools
    sections = {}
    for name, options in parse_table(_parse_ini, text).items():
        if any(keyword in name for keyword in keywords) and (section := _strip_markers(options)):
            sections[f"`{name}`"] = section
    return sections


def _extract_collection_hooks(conftest: ParsedTestFile) -> SettingsSections:
    """Return the hooks and `collect_ignore` statements in `conftest`, which select the tests to run."""
    sections: SettingsSections = {
        f"`{definition.name}`": definition.statements
        for definition in conftest.definitions
        if definition.name.startswith(_COLLECTION_HOOK_PREFIXES)
    }
    ignore_statements = [
        statement for statement in conftest.other_statements if "collect_ignore" in str(statement)
    ]
    return sections | {"`collect_ignore`": ignore_statements or None}


def _strip_markers(table: Any) -> Any:
    """Return `table` without `markers` keys and empty subtables. Registering a marker changes no result."""
    if not isinstance(table, dict):
        return table
    stripped = {key: _strip_markers(value) for key, value in table.items() if key != "markers"}
    return {key: value for key, value in stripped.items() if value != {}}


def _parse_ini(text: str) -> dict[str, Any]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(text)
    return {name: dict(parser[name]) for name in parser.sections()}
