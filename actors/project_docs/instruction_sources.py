"""Finds the instruction files, rules and skills of a commit, and determines when each applies."""

import re
from dataclasses import dataclass, replace
from typing import Literal, assert_never

from shipfold.actors.analysis.front_matter import FrontMatter
from shipfold.actors.analysis.markdown import MarkdownDocument
from shipfold.actors.git.objects import REGULAR_FILE_MODES, SYMLINK_MODE
from shipfold.actors.project_docs.committed_files import CommittedFiles
from shipfold.events.value_objects import Item
from shipfold.events.workflow import Stage

type _SourceKind = Literal["agents", "guide", "memory", "cursor_rule", "claude_rule", "skill"]

MEMORY_FILE_NAME = "MEMORY.md"  # The project's at the root, and a feature's in a subdirectory.
MEMORY_ROLES = ("planner", "implementer")  # Agents write memory files, so a judge must not receive them.
MAX_SOURCE_FILES = 1000
# In order of priority. The group `directory` is the directory that the file applies to, with a trailing slash.
_PATH_PATTERNS: dict[_SourceKind, re.Pattern[str]] = {
    "agents": re.compile(r"(?P<directory>(.*?/)??)((\.claude/)?(AGENTS|CLAUDE)\.md|\.cursorrules)"),
    "guide": re.compile(r"(?P<directory>)\.shipfold/guides/.*\.md"),
    "memory": re.compile(r"(?P<directory>).+/MEMORY\.md"),
    "cursor_rule": re.compile(r"(?P<directory>(.*/)?)\.cursor/rules/.*\.mdc"),
    "claude_rule": re.compile(r"(?P<directory>(.*/)?)\.claude/rules/.*\.md"),
    "skill": re.compile(r"((?P<directory>(.*/)?)\.\w+/skills/|)(.*/)?SKILL\.md"),
}
_SOURCE_SUFFIXES = (".md", ".mdc", ".cursorrules")
_RULE_DIRECTORY = re.compile(r"(.*/)?\.(cursor|claude)(/rules(/[^.]+)?)?")
_THIRD_PARTY_PATH = re.compile(r"(^|/)(node_modules|vendor|third_party|_*fixtures_*|testdata)/")


@dataclass(frozen=True)
class InstructionSource:
    """A file with instructions for agents."""

    path: str  # It may contain symlinks.
    real_path: str
    text: str
    directory: str  # The directory that it applies to, with a trailing slash, or "" for the root.
    globs: tuple[str, ...] = ()  # If set, it applies only to these paths, which are relative to the root.
    description: str = ""  # If set, the file is listed with it, for an agent to read on demand.

    @property
    def scope(self) -> tuple[str, ...]:
        """The path patterns that the file applies to. An empty tuple means all paths."""
        return self.globs or ((f"/{self.directory}",) if self.directory else ())


async def find_instruction_sources(
    files: CommittedFiles, stage: Stage, item: Item | None
) -> list[InstructionSource]:
    """Return the sources in `files` that can apply to `stage` and `item`, in order of priority."""
    paths = []
    for path, (mode, _) in files.entries.items():
        if mode == SYMLINK_MODE and _RULE_DIRECTORY.fullmatch(path):
            paths += await files.list_linked_files(path)
        elif path.endswith(_SOURCE_SUFFIXES) and mode in (*REGULAR_FILE_MODES, SYMLINK_MODE):
            paths.append(path)
    paths.sort(key=lambda path: (path.count("/"), path.endswith(".cursorrules"), path))
    matches = [
        (kind, match)
        for kind, pattern in _PATH_PATTERNS.items()
        for match in map(pattern.fullmatch, paths)
        if match and match.string.isprintable()
        if not (kind == "skill" and _THIRD_PARTY_PATH.search(match.string))
    ][:MAX_SOURCE_FILES]
    await files.load_contents(match.string for _, match in matches if match.string in files.entries)

    sources = []
    for kind, match in matches:
        if real_path := await files.resolve_file(match.string):
            document = await files.read_document(real_path)
            source = InstructionSource(match.string, real_path, document.text, match["directory"] or "")
            if parsed_source := _parse_source(kind, source, stage, item):
                sources.append(parsed_source)
    return sources


def _parse_source(
    kind: _SourceKind, source: InstructionSource, stage: Stage, item: Item | None
) -> InstructionSource | None:
    """Return `source` with the conditions that its text declares, or None if it does not apply."""
    document = MarkdownDocument(source.text)
    match kind:
        case "agents":
            return source
        case "guide":
            is_applicable = _matches_guide_headers(document, stage, item)
            return replace(source, globs=document.get_header_values("Paths")) if is_applicable else None
        case "memory":
            globs = document.get_header_values("Paths")
            return replace(source, globs=globs) if globs and stage.assigned_role in MEMORY_ROLES else None
        case "cursor_rule":
            return _parse_cursor_rule(source)
        case "claude_rule":
            front_matter = FrontMatter.parse(source.text)
            globs = _anchor_globs(source.directory, front_matter.get_globs("paths"))
            return replace(source, text=front_matter.body, globs=globs)
        case "skill":
            return _parse_skill(source)
        case _:
            assert_never(kind)


def _parse_cursor_rule(source: InstructionSource) -> InstructionSource | None:
    """Return the rule, or None if it has no trigger, which in Cursor means that only a mention applies it."""
    front_matter = FrontMatter.parse(source.text)
    rule = replace(source, text=front_matter.body)
    if front_matter.is_true("alwaysApply"):
        return rule
    if globs := front_matter.get_globs("globs"):
        return replace(rule, globs=_anchor_globs(source.directory, globs))
    description = front_matter.get_text("description")
    return replace(rule, description=description) if description else None


def _parse_skill(source: InstructionSource) -> InstructionSource | None:
    """Return the skill, or None if only a user may invoke it. Its description defaults to its first line."""
    front_matter = FrontMatter.parse(source.text)
    description = front_matter.get_text("description") or front_matter.body.strip("# \n").partition("\n")[0]
    if not description or front_matter.is_true("disable-model-invocation"):
        return None
    return replace(source, description=description)


def _anchor_globs(directory: str, globs: tuple[str, ...]) -> tuple[str, ...]:
    """Return the `globs` of a rule in `directory` as patterns that are relative to the root.

    The result is empty if they match all of `directory`.
    """
    if globs in (("*",), ("**",), ("**/*",)):
        return ()
    patterns = []
    for glob in globs:
        negation = "!" if glob.startswith("!") else ""
        pattern = glob.removeprefix("!")
        if "/" not in pattern.rstrip("/"):
            pattern = f"**/{pattern}"
        # Rules in a subdirectory are written relative to either that directory or the root.
        relative_pattern = pattern.removeprefix(".").lstrip("/") if pattern.startswith(("./", "/")) else pattern
        patterns.append(f"{negation}/{directory}{relative_pattern.removeprefix(directory)}")
    return tuple(patterns)


def _matches_guide_headers(guide: MarkdownDocument, stage: Stage, item: Item | None) -> bool:
    """Return whether `stage` matches the `Stages` header of `guide` and `item` its `Kinds` header, if present."""
    actual_values = {
        "Stages": {stage.name, stage.kind, stage.assigned_role},
        "Kinds": set(item.tags if item else ()),
    }
    for header, values in actual_values.items():
        expected_values = guide.get_header_values(header)
        if expected_values and values.isdisjoint(expected_values):
            return False
    return True
