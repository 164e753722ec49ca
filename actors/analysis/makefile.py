"""Extracts the rules and variables that a `make` or `just` command depends on."""

import re

_BLOCK = re.compile(r"^[^\s#].*(?:\n+[ \t].*)*", re.MULTILINE)  # An unindented line and the indented lines below.
_ASSIGNMENT = re.compile(r"(?:export |override )?([\w.]+)\s*[:+?!]*=")
_VARIABLE_REFERENCE = re.compile(r"\$[({](\w+)")
_INCLUDES = ".include"  # The pseudo-target under which `include` directives are collected.
# Special targets and variables that affect every recipe.
_GLOBAL_NAMES = (".IGNORE", ".ONESHELL", _INCLUDES, "SHELL", ".SHELLFLAGS", "MAKEFLAGS", "PATH", ".DEFAULT_GOAL")


def find_make_dependencies(source: str, arguments: list[str]) -> dict[str, str]:
    """Return, by name, the text of the rules and variables in `source` that a command with `arguments` uses.

    These are the targets in `arguments`, or else the default target, with their transitive prerequisites.
    """
    rules, variables = _parse_makefile(source)
    targets = [name for name in rules if not name.startswith(".")]
    requested_targets = [argument for argument in arguments if argument in targets] or targets[:1]
    names = [*requested_targets, *_GLOBAL_NAMES]
    dependencies = {}
    for name in names:  # The loop also visits the names that it appends.
        text = rules.get(name) or variables.get(name)
        if not text or name in dependencies:
            continue
        dependencies[name] = text
        if name in rules:
            prerequisites = text.partition("\n")[0].partition(":")[2].split()
            names += [prerequisite for prerequisite in prerequisites if "." not in prerequisite]
        names += _VARIABLE_REFERENCE.findall(text)
    return dependencies


def _parse_makefile(source: str) -> tuple[dict[str, str], dict[str, str]]:
    """Return the text of each rule by target, and the text of each variable's assignments by name."""
    rules: dict[str, str] = {}
    variables: dict[str, str] = {}
    for block in _BLOCK.findall(source.replace("\r", "")):
        if assignment := _ASSIGNMENT.match(block):
            variables[assignment[1]] = variables.get(assignment[1], "") + block
        elif block.startswith(("include ", "-include ")):
            rules[_INCLUDES] = rules.get(_INCLUDES, "") + block
        elif ":" in block:
            rules |= {target: rules.get(target, "") + block for target in block.partition(":")[0].split()}
    return rules, variables
