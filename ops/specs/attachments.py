"""Selects and reads the files that accompany a spec. Every agent receives them, so credentials are excluded."""

import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from markdown_it import MarkdownIt

from shipfold.actors.secrets.credential_files import contains_password, is_credential_file
from shipfold.events.errors import InvalidInputError
from shipfold.events.limits import MAX_SPEC_BYTES, MIB
from shipfold.events.value_objects import SpecFile
from shipfold.ops.text_files import decode_text

_PATH_TOKEN = re.compile(r"[\w./%@+-]+")
_HTML_LINK = re.compile(r"""\b(?:src|href)=["']([^"']+)""")


@dataclass
class Attachments:
    """The files attached so far. `remaining_bytes` is the unused part of the spec's size limit."""

    remaining_bytes: int
    included_paths: set[Path]  # Resolved. Includes the spec's files.
    files: dict[str, SpecFile] = field(default_factory=dict)
    omitted: dict[str, str] = field(default_factory=dict)  # The reason for each omitted file name.

    def add_explicit(self, path: Path) -> None:
        """Attach `path`. Raises InvalidInputError unless it is a regular file without credentials."""
        if not path.is_file():
            raise InvalidInputError(f"--attach {path}: not a regular file")
        if path.resolve() not in self.included_paths:
            name = str(path) if path.name in self.files else path.name
            if self._add_file(name, path, allow_passwords=True):
                raise InvalidInputError(
                    f"--attach {path}: it contains credentials, which are never sent to a model; "
                    "grant it to commands with sandbox.read instead"
                )

    def add_mentioned(self, directory: Path, text: str) -> None:
        """Attach the files in `directory` that `text` links to, and the tracked ones that it names."""
        names = _find_mentioned_names(directory, text)
        if not names:
            return
        ignored_names = _query_git(directory, ["check-ignore", "-z", "--stdin"], [*names, "./"])
        tracked_names = _query_git(directory, ["--literal-pathspecs", "ls-files", "-z", "--", *names])
        linked_names = _find_link_targets(text)
        for name in names:
            path = (directory / name).resolve()
            if path in self.included_paths or name in self.files:
                continue
            # A tracked symbolic link does not make its target tracked.
            is_tracked = name in tracked_names and path == directory / name
            if name in ignored_names and "./" not in ignored_names:
                self.omitted[name] = "ignored by git"
            elif not is_tracked and name not in linked_names:
                self.omitted[name] = "untracked; link it or pass --attach"
            elif reason := self._add_file(name, directory / name, allow_passwords=is_tracked):
                self.omitted[name] = reason

    def _add_file(self, name: str, path: Path, *, allow_passwords: bool) -> str:
        """Attach the file at `path` and return an empty string, or return the reason to omit it."""
        try:
            if path.stat().st_size > self.remaining_bytes:
                raise InvalidInputError(
                    f"the spec with attachment {name} is over the limit of {MAX_SPEC_BYTES // MIB} MiB"
                )
            data = path.read_bytes()
        except OSError as error:
            raise InvalidInputError(f"cannot read the attachment {path}: {error.strerror}") from error
        if any(is_credential_file(alias, data) for alias in {path, path.resolve()}):
            return "credentials"
        if not allow_passwords and contains_password(path, data):
            return "contains a password; pass --attach if it is test data"
        try:
            text = decode_text(data, name)
        except InvalidInputError:
            text = f"[{len(data):,} bytes that are not text]"
        # `data` preserves the line endings, which may be what a sample demonstrates.
        self.files[name] = SpecFile(name, text, b"" if text.encode() == data else data)
        self.included_paths.add(path.resolve())
        self.remaining_bytes -= len(data)
        return ""


def collect_attachments(
    texts: Mapping[Path, str], explicit_paths: Sequence[str], spec_paths: set[Path], spec_bytes: int
) -> Attachments:
    """Return `explicit_paths` and the files that the spec refers to. `texts` has its text for each directory."""
    attachments = Attachments(MAX_SPEC_BYTES - spec_bytes, set(spec_paths))
    for path in explicit_paths:
        attachments.add_explicit(Path(path))
    for directory, text in texts.items():
        attachments.add_mentioned(directory, text)
    return attachments


def list_directory(directory: Path) -> list[Path]:
    try:
        return sorted(directory.iterdir())
    except OSError as error:
        raise InvalidInputError(f"cannot read the directory {directory}: {error.strerror}") from error


def is_file_inside(path: Path, directory: Path) -> bool:
    return path.is_file() and path.resolve().is_relative_to(directory.resolve())


def _find_mentioned_names(directory: Path, text: str) -> list[str]:
    """Return the relative paths in `text` of files in `directory`, except hidden ones."""
    entries = {path.name for path in list_directory(directory)}
    tokens = {unquote(token).removeprefix("./").rstrip(".") for token in _PATH_TOKEN.findall(text)}
    tokens |= {name for name in entries if " " in name and name in text}
    # At a repository's root, a nested path is a project file, which is already in the workspace.
    is_nested = ".git" not in entries
    return [
        token
        for token in sorted(tokens)
        if token.partition("/")[0] in entries
        and (is_nested or "/" not in token)
        and len(token) < 256
        and Path(token).suffix
        and is_file_inside(directory / token, directory)
        and not any(part.startswith(".") for part in (directory / token).resolve().relative_to(directory).parts)
    ]


def _find_link_targets(text: str) -> set[str]:
    """Return the targets of the Markdown and HTML links and images in `text`, outside code."""
    targets: list[str] = []
    for block in MarkdownIt().parse(text):
        for token in (block, *(block.children or ())):
            if token.type in ("html_block", "html_inline"):
                targets += _HTML_LINK.findall(token.content)
            targets += [str(token.attrs[name]) for name in ("href", "src") if name in token.attrs]
    return {unquote(re.split("[#?]", target)[0]).removeprefix("./") for target in targets}


def _query_git(directory: Path, arguments: list[str], input_paths: Sequence[str] = ()) -> set[str]:
    """Return the paths that git prints, or none if `directory` is not in a repository."""
    command = ["git", "-c", "core.fsmonitor=false", *arguments]
    result = subprocess.run(command, input="\0".join(input_paths), cwd=directory, capture_output=True, text=True)
    return set(result.stdout.split("\0"))
