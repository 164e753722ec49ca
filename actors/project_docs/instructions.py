"""Selects the project's instructions for a task, within size limits and without duplicates.

They are read from the run's base commit, so that no agent can change the instructions of a later one.
"""

import posixpath
import re
from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise

from shipfold.actors.analysis.markdown import MarkdownDocument
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.project_docs.committed_files import CommittedFiles
from shipfold.actors.project_docs.instruction_sources import (
    MEMORY_FILE_NAME,
    MEMORY_ROLES,
    InstructionSource,
    find_instruction_sources,
)
from shipfold.actors.project_docs.knowledge_base import (
    CONTRADICTIONS_FILE_NAME,
    INDEX_FILE_NAME,
    get_knowledge_directory,
)
from shipfold.actors.project_docs.qa_scenarios import matches_any_path
from shipfold.actors.sandbox.command import truncate_middle
from shipfold.events.value_objects import Item
from shipfold.events.workflow import Stage
from shipfold.projections.state.reservations import can_patterns_overlap
from shipfold.projections.state.run import RunState

MAX_FILE_CHARACTERS = 24_000
MAX_TOTAL_CHARACTERS = 72_000
MAX_IMPORT_DEPTH = 5
MAX_LISTED_FILES = 200  # For each of the two lists.
MAX_DESCRIPTION_CHARACTERS = 1024
MAX_TOTAL_DESCRIPTION_CHARACTERS = 16_000
_LITERAL_FILE_PATH = re.compile(r"[^*?]*[^*?/]\.\w+")


@dataclass
class ProjectInstructions:
    """The project's files that a task prompt includes or names. Each dict is keyed by file path."""

    included_files: dict[str, str] = field(default_factory=dict)
    listed_files: dict[str, str] = field(default_factory=dict)  # The path patterns that each applies to.
    described_files: dict[str, str] = field(default_factory=dict)  # The descriptions of skills and rules.
    memory: str = ""
    knowledge_files: dict[str, str] = field(default_factory=dict)


@dataclass
class _InstructionCollector:
    """Adds sources to `instructions`."""

    files: CommittedFiles
    modified_paths: set[str]  # Those that differ between the base commit and the task's workspace.
    includes_memory: bool
    instructions: ProjectInstructions = field(default_factory=ProjectInstructions)
    _visited_paths: set[str] = field(default_factory=set)
    _included_sections: set[tuple[tuple[str, ...], str]] = field(default_factory=set)  # Each with its scope.
    _described_texts: set[str] = field(default_factory=set)

    async def include_source(self, source: InstructionSource) -> None:
        """Include `source` and its imports. A file that exceeds the total size is listed instead."""
        included_files = self.instructions.included_files
        pending_files = deque([(source.path, source.real_path, MarkdownDocument(source.text), 0)])
        while pending_files:
            path, real_path, document, depth = pending_files.popleft()
            if real_path in self._visited_paths:
                continue
            self._visited_paths.add(real_path)
            if sum(map(len, included_files.values())) >= MAX_TOTAL_CHARACTERS:
                self._list_file(real_path, source.scope)
                continue
            if text := self._remove_duplicate_sections(document, source.scope):
                included_files[path] = truncate_middle(text, MAX_FILE_CHARACTERS)
            if depth == MAX_IMPORT_DEPTH:
                continue
            directories = (posixpath.dirname(real_path), posixpath.dirname(path), source.directory, "")
            for imported_path in await self.files.list_imports(document, directories):
                if self.includes_memory or posixpath.basename(imported_path) != MEMORY_FILE_NAME:
                    imported_document = await self.files.read_document(imported_path)
                    pending_files.append((imported_path, imported_path, imported_document, depth + 1))

    async def list_source(self, source: InstructionSource) -> None:
        """Name `source` for the agent to read, or include it if the workspace has a modified version."""
        if source.real_path in self._visited_paths:
            return
        if source.real_path in self.modified_paths:
            await self.include_source(source)
        elif source.description:
            self._describe_file(source)
        else:
            self._list_file(source.real_path, source.scope)

    def _list_file(self, path: str, scope: tuple[str, ...]) -> None:
        if len(self.instructions.listed_files) < MAX_LISTED_FILES and path not in self.modified_paths:
            self.instructions.listed_files.setdefault(path, ", ".join(scope) or "all paths")

    def _describe_file(self, source: InstructionSource) -> None:
        described_files = self.instructions.described_files
        if source.text in self._described_texts or len(described_files) == MAX_LISTED_FILES:
            return
        self._described_texts.add(source.text)
        is_within_limit = sum(map(len, described_files.values())) < MAX_TOTAL_DESCRIPTION_CHARACTERS
        described_files[source.real_path] = (
            source.description[:MAX_DESCRIPTION_CHARACTERS] if is_within_limit else ""
        )

    def _remove_duplicate_sections(self, document: MarkdownDocument, scope: tuple[str, ...]) -> str:
        """Return `document` without the sections that other files have provided for `scope` or for all paths."""
        lines = document.text.split("\n")
        heading_lines = [token.map[0] for token in document.tokens if token.type == "heading_open" and token.map]
        sections = ["\n".join(lines[start:end]) for start, end in pairwise([0, *heading_lines, len(lines)])]
        new_sections = [
            section
            for section in sections
            if self._included_sections.isdisjoint({(scope, section.strip()), ((), section.strip())})
        ]
        self._included_sections.update((scope, section.strip()) for section in sections)
        return "\n".join(new_sections).strip()


async def load_project_instructions(
    store: CommitStore, run: RunState, stage: Stage, item: Item | None, commit: str, changed_paths: list[str]
) -> ProjectInstructions:
    """Return the instructions for a task of `stage` on `commit`, whose work on `item` changed `changed_paths`."""
    base = run.start_event.base
    files = CommittedFiles(store, await store.list_tree(base))
    sources = await find_instruction_sources(files, stage, item)
    modified_paths = set(await store.list_changed_paths(base, commit) if sources else ())
    collector = _InstructionCollector(files, modified_paths, includes_memory=stage.assigned_role in MEMORY_ROLES)
    planned_patterns = item.paths if item else ()
    package_directory = run.start_event.package.directory if run.start_event.package else ""
    listed_sources = []
    for source in sources:
        is_relevant = _is_relevant(source, package_directory, changed_paths, planned_patterns)
        if is_relevant and not source.description:
            await collector.include_source(source)
        elif is_relevant or not planned_patterns:
            listed_sources.append(source)
    for source in listed_sources:
        await collector.list_source(source)

    instructions = collector.instructions
    if collector.includes_memory and MEMORY_FILE_NAME not in instructions.included_files:
        instructions.memory = await _read_truncated_text(files, MEMORY_FILE_NAME)
    if stage.assigned_role == "planner" and (directory := get_knowledge_directory(run)):
        knowledge_paths = {f"{directory}/{INDEX_FILE_NAME}", f"{directory}/{CONTRADICTIONS_FILE_NAME}"}
        for path in sorted(knowledge_paths & files.entries.keys()):
            instructions.knowledge_files[path] = await _read_truncated_text(files, path)
    return instructions


def _is_relevant(
    source: InstructionSource, package_directory: str, changed_paths: list[str], planned_patterns: tuple[str, ...]
) -> bool:
    """Return whether `source` applies to all of `package_directory`, or to a changed or planned path."""
    if not source.globs and f"{package_directory}/".startswith(source.directory):
        return True
    if matches_any_path(source.scope, (*changed_paths, *planned_patterns)):
        return True
    return any(
        can_patterns_overlap(pattern, planned_pattern)
        for planned_pattern in planned_patterns
        if not _LITERAL_FILE_PATH.fullmatch(planned_pattern)
        for pattern in source.scope
    )


async def _read_truncated_text(files: CommittedFiles, path: str) -> str:
    return truncate_middle((await files.read_document(path)).text, MAX_FILE_CHARACTERS)
