"""The tools that every model has: read, search, edit, write, run and background."""

import difflib
import os
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Annotated

import anyio
from msgspec import Meta, Struct

from shipfold.actors.agent.tools.base import Tool
from shipfold.actors.analysis.line_endings import LINE_ENDING
from shipfold.actors.analysis.path_patterns import escape_brackets
from shipfold.actors.analysis.text_file import UNKNOWN_ENCODING_ADVICE, TextFile
from shipfold.actors.gates.test_first import is_edit_before_test
from shipfold.actors.git.cli import GitCommandError
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.sandbox.command import RunningCommand, truncate_middle
from shipfold.actors.workspace.workspace import Workspace
from shipfold.events.errors import InvalidInputError
from shipfold.events.limits import MAX_BACKGROUND_COMMANDS, MAX_READ_CHARACTERS, MAX_TOOL_OUTPUT_CHARACTERS
from shipfold.events.value_objects import compute_digest

_MAX_LINE_CHARACTERS = 2000
_MAX_MATCH_CHARACTERS = 300
_MAX_FUZZY_MATCH_LINES = 20_000


class ReadArguments(Struct):
    """Read a text file, with line numbers."""

    path: str
    start: Annotated[int, Meta(ge=1, description="The number of the first line to read.")] = 1
    lines: Annotated[int, Meta(ge=1)] = 2000


class SearchArguments(Struct):
    """Find the lines that match an extended regular expression, in all files that git does not ignore."""

    pattern: str
    path: Annotated[str, Meta(description="Restricts the search to a directory, file or glob.")] = "."


class EditArguments(Struct):
    """Replace an exact string in a file. `old` must occur exactly once, unless `all` is true."""

    path: str
    old: Annotated[str, Meta(min_length=1)]
    new: str
    all: bool = False


class WriteArguments(Struct):
    """Create a file and its parent directories, or overwrite an existing file."""

    path: str
    content: str


class RunArguments(Struct):
    """Run a bash command in the project root, without stdin. All processes that it starts end when it exits."""

    command: str
    seconds: Annotated[int, Meta(ge=1, description="The timeout in seconds. The default is 120.")] = 120


class BackgroundArguments(Struct):
    """Run a command, such as a dev server, until the task ends. Without `command`, return its new output."""

    command: Annotated[str, Meta(description="Replaces any command that is running under `name`.")] = ""
    name: str = "server"
    wait: Annotated[float, Meta(ge=0, le=60, description="Seconds to wait before returning its output.")] = 2
    stop: bool = False


@dataclass
class _BackgroundCommand:
    """A command started by the `background` tool. Closing `exit_stack` terminates it."""

    command: RunningCommand
    exit_stack: AsyncExitStack
    read_offset: int = 0

    def read_new_output(self) -> str:
        offset = self.read_offset
        self.read_offset = self.command.get_output_size()
        return self.command.read_output(offset)


@dataclass
class BuiltinTools:
    """The handlers of the built-in tools, for one task and its workspace."""

    context: TaskContext
    workspace: Workspace
    _background_commands: dict[str, _BackgroundCommand] = field(default_factory=dict)

    def list_tools(self) -> list[Tool]:
        return [
            Tool("read", ReadArguments, self.read_file, "reads"),
            Tool("search", SearchArguments, self.search_files, "reads"),
            Tool("edit", EditArguments, self.edit_file, "edits"),
            Tool("write", WriteArguments, self.write_file, "edits"),
            Tool("run", RunArguments, self.run_command, "acts"),
            Tool("background", BackgroundArguments, self.manage_background_command, "acts"),
        ]

    async def read_file(self, arguments: ReadArguments) -> str:
        """Return the requested lines, numbered and redacted, up to about `MAX_READ_CHARACTERS`."""
        content = self.workspace.read_file(arguments.path)
        file = TextFile.decode(arguments.path, content)
        if file.is_binary:
            return f"{arguments.path} is a binary file of {len(content):,} bytes."
        lines = LINE_ENDING.split(self.context.redactor.redact_text(file.display_text))
        if not lines[-1]:
            lines.pop()
        start_index = arguments.start - 1
        output_lines: list[str] = []
        character_count = 0
        for line_number, line in enumerate(lines[start_index : start_index + arguments.lines], arguments.start):
            output_lines.append(f"{line_number}\t{truncate_middle(line, _MAX_LINE_CHARACTERS)}")
            character_count += len(output_lines[-1])
            if character_count > MAX_READ_CHARACTERS:
                break
        end_index = start_index + len(output_lines)
        if end_index < len(lines):
            output_lines.append(f"[{len(lines) - end_index} more lines: read from start={end_index + 1}]")
        if output_lines and file.has_unknown_encoding:
            output_lines.append(f"[not valid UTF-8: U+FFFD marks undecodable bytes. {UNKNOWN_ENCODING_ADVICE}]")
        return "\n".join(output_lines) or f"{arguments.path} has {len(lines)} lines."

    async def search_files(self, arguments: SearchArguments) -> str:
        """Return the matching lines of a tree in the store, so that git never reads the workspace itself."""
        tree = await self.workspace.write_tree()
        pathspecs = self._build_pathspecs(arguments.path)
        try:
            output = await self.context.store.run_git(
                "grep", "-nIE", "-e", arguments.pattern, tree, "--", *pathspecs, allowed_statuses=(0, 1)
            )
        except GitCommandError as error:
            raise InvalidInputError(str(error)) from error
        lines = output.decode(errors="replace").splitlines()
        matches = [line.removeprefix(f"{tree}:")[:_MAX_MATCH_CHARACTERS] for line in lines]
        return truncate_middle("\n".join(matches)) or "No match."

    def _build_pathspecs(self, path: str) -> list[str]:
        """Return the git pathspecs for `path`, which is a glob only if no file or directory has that name."""
        relative_path = self.workspace.resolve_relative_path(path)
        if relative_path == ".":
            return []
        if os.path.lexists(self.workspace.root / relative_path):
            return [f":(literal){relative_path}"]
        directory = os.path.dirname(relative_path.partition("*")[0])
        if "[" in directory and os.path.isdir(self.workspace.root / directory):
            return [escape_brackets(relative_path)]
        return [relative_path, escape_brackets(relative_path)]

    async def edit_file(self, arguments: EditArguments) -> str:
        """Replace `old` with `new`. Raises InvalidInputError if `old` is missing or ambiguous."""
        file = TextFile.decode(arguments.path, self.workspace.read_file(arguments.path))
        match_count = file.count_matches(arguments.old)
        if not match_count:
            message = f"`old` does not occur in {arguments.path}."
            message += _describe_closest_match(file.display_text, arguments.old)
            if file.has_unknown_encoding:
                message += f"\nThe file is not valid UTF-8. {UNKNOWN_ENCODING_ADVICE}"
            raise InvalidInputError(message)
        if match_count > 1 and not arguments.all:
            raise InvalidInputError(
                f"`old` occurs {match_count} times in {arguments.path}: include more context, or set `all`."
            )
        await self._save_file(arguments.path, file.replace_matches(arguments.old, arguments.new))
        return f"Edited {arguments.path}."

    async def write_file(self, arguments: WriteArguments) -> str:
        """Write `content`, with the encoding and line endings of the file that it replaces."""
        original_content = b""
        with suppress(InvalidInputError):  # The file does not exist yet.
            original_content = self.workspace.read_file(arguments.path)
        file = TextFile.decode(arguments.path, original_content)
        await self._save_file(arguments.path, file.replace_content(arguments.content))
        return f"Wrote {arguments.path}."

    async def run_command(self, arguments: RunArguments) -> str:
        timeout_seconds = min(arguments.seconds, self.context.run.settings.command_seconds)
        result = await self.workspace.run_command(arguments.command, timeout_seconds)
        return await self._format_command_result(result.output, result.exit_description)

    async def manage_background_command(self, arguments: BackgroundArguments) -> str:
        """Start, replace, stop or poll the command called `name`, and return its unread output."""
        existing = self._background_commands.get(arguments.name)
        if not existing and not arguments.command:
            names = ", ".join(self._background_commands) or "none"
            raise InvalidInputError(f"No background command is named {arguments.name}. Existing names: {names}.")
        if existing and (arguments.stop or arguments.command):
            unread_output = existing.read_new_output()
            del self._background_commands[arguments.name]
            await existing.exit_stack.aclose()
            if arguments.stop:
                return await self._format_command_result(unread_output, "stopped")
        if arguments.command:
            await self._start_background_command(arguments.name, arguments.command)
        background = self._background_commands[arguments.name]
        with anyio.move_on_after(arguments.wait):
            await background.command.process.wait()
        return await self._format_command_result(background.read_new_output(), background.command.describe_exit())

    async def _start_background_command(self, name: str, command_line: str) -> None:
        if len(self._background_commands) >= MAX_BACKGROUND_COMMANDS:
            raise InvalidInputError(
                f"The limit is {MAX_BACKGROUND_COMMANDS} background commands. "
                f"Stop one of these first: {', '.join(self._background_commands)}."
            )
        exit_stack = await self.workspace.exit_stack.enter_async_context(AsyncExitStack())
        command = await exit_stack.enter_async_context(self.workspace.start_command(command_line))
        self._background_commands[name] = _BackgroundCommand(command, exit_stack)

    async def _format_command_result(self, output: str, exit_description: str) -> str:
        """Return `output` and a status line. Output that must be truncated is also saved to a temporary file."""
        status_notes = [exit_description]
        if len(output) > MAX_TOOL_OUTPUT_CHARACTERS:
            output_path = str(self.workspace.temp_directory / f"output-{compute_digest(output)}.txt")
            with suppress(InvalidInputError):
                self.workspace.write_file(output_path, output.encode())
                status_notes.append(f"the full output is in {output_path}")
        await self.workspace.write_tree()
        status_notes += self.workspace.scanner.describe_omitted_files()
        return f"{truncate_middle(output).rstrip()}\n[{'; '.join(status_notes)}]".lstrip()

    async def _save_file(self, path: str, content: bytes) -> None:
        """Write `path`. In a build stage, raises InvalidInputError if it needs a test first or is reserved."""
        if self.context.stage.kind == "build":
            relative_path = self.workspace.resolve_relative_path(path)
            if await is_edit_before_test(self.context, self.workspace, relative_path):
                raise InvalidInputError(f"This task is test-first. Write the test before you change {path}.")
            holders = await self.context.reserve_paths([relative_path])
            if holder := holders.get(relative_path):
                raise InvalidInputError(
                    f"{path} is reserved by {holder}, which is being built concurrently. "
                    "Complete the task without changing it, or call `blocked` with the reason."
                )
        self.workspace.write_file(path, content)


def _describe_closest_match(text: str, search_text: str) -> str:
    """Return a sentence quoting the part of `text` whose first line is most similar to that of `search_text`."""
    lines = text.splitlines()
    stripped_lines = [line.strip() for line in lines[:_MAX_FUZZY_MATCH_LINES]]
    search_lines = search_text.strip().splitlines() or [""]
    matches = difflib.get_close_matches(search_lines[0].strip(), stripped_lines, n=1, cutoff=0.5)
    if not matches:
        return ""
    start_index = stripped_lines.index(matches[0])
    excerpt = "\n".join(lines[start_index : start_index + len(search_lines)])
    return f" The closest match starts at line {start_index + 1}:\n{truncate_middle(excerpt)}"
