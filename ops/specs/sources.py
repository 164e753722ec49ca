"""Reads a spec's text from files, directories, standard input and messages, and collects its attachments."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from msgspec.structs import replace

from shipfold.actors.secrets.credential_files import find_file_secrets, has_credential_name
from shipfold.events.errors import InvalidInputError
from shipfold.events.limits import MAX_SPEC_BYTES, MAX_SPEC_FILES, MIB
from shipfold.events.value_objects import Spec, SpecFile
from shipfold.ops.specs.attachments import collect_attachments, is_file_inside, list_directory
from shipfold.ops.specs.reader import parse_spec
from shipfold.ops.text_files import decode_text, read_text

_DOCUMENT_SUFFIXES = (".md", ".markdown", ".txt")
# In a directory, files with these stems are read first, in this order. The first file provides the title.
_MAIN_DOCUMENT_STEMS = ("spec", "requirements", "prd", "proposal", "story", "readme")


def load_spec(
    sources: Sequence[str],
    messages: Sequence[str] = (),
    issue_texts: Mapping[str, str] | None = None,
    attached_paths: Sequence[str] = (),
) -> Spec:
    """Return the spec that consists of `sources` and `messages`, with `attached_paths` as attachments.

    A source is a file, a directory, "-" for standard input, or a key of `issue_texts`. Raises InvalidInputError
    if a source is unreadable or contains credentials, or if the spec is empty or too large.
    """
    message_files = [
        SpecFile("request", decode_text(message.encode(errors="replace"), "the request")) for message in messages
    ]
    files: list[SpecFile] = []
    texts_by_path: dict[Path, str] = {}  # By resolved path.
    total_size = sum(len(file.text) for file in message_files)
    for source in dict.fromkeys(sources):
        if issue_texts and source in issue_texts:
            files.append(SpecFile(source, issue_texts[source]))
            continue
        if source == "-":
            files.append(SpecFile("request", _read_standard_input()))
            continue
        source_path = _resolve_source_path(source)
        is_directory = source_path.is_dir()
        for path in _list_documents(source_path) if is_directory else [source_path]:
            _reject_credential_file(path)
            if path.resolve() in texts_by_path:
                continue
            name = str(path.relative_to(source_path)) if is_directory and len(sources) == 1 else path.name
            if any(file.name == name for file in files):
                name = str(path)
            text = read_text(path)
            total_size += len(text)
            if total_size > MAX_SPEC_BYTES:
                raise InvalidInputError(f"the spec is over the limit of {MAX_SPEC_BYTES // MIB} MiB")
            files.append(SpecFile(name, text))
            texts_by_path[path.resolve()] = text
    files += message_files  # Last, because the first file provides the title.
    if not files:
        raise InvalidInputError("no spec was given: pass a file, a directory or an issue, or use -m TEXT")

    texts_by_directory: dict[Path, str] = {}
    for path, text in texts_by_path.items():
        texts_by_directory[path.parent] = f"{texts_by_directory.get(path.parent, '')}\n{text}"
    attachments = collect_attachments(texts_by_directory, attached_paths, set(texts_by_path), total_size)
    spec = parse_spec(files, list(attachments.files.values()), _derive_fallback_title(list(texts_by_path)))
    omissions = tuple(f"{name} ({reason})" for name, reason in attachments.omitted.items())
    return replace(spec, omitted_attachments=omissions)


def _read_standard_input() -> str:
    if sys.stdin is None:
        raise InvalidInputError("cannot read the spec from standard input: it is closed")
    return decode_text(sys.stdin.buffer.read(MAX_SPEC_BYTES + 1), "standard input")


def _derive_fallback_title(paths: list[Path]) -> str:
    """Return the stem of the first of `paths`, or its directory's name if the stem is generic."""
    if not paths:
        return ""
    return paths[0].parent.name if paths[0].stem.lower() in _MAIN_DOCUMENT_STEMS else paths[0].stem


def _resolve_source_path(source: str) -> Path:
    """Return `source` as a path. Raises InvalidInputError, with a suggestion, if it does not exist."""
    path = Path(source)
    similar_names: list[str] = []
    with suppress(OSError, ValueError):  # For example, `source` is a paragraph that exceeds the file name limit.
        if source and path.exists():
            return path
        similar_names = get_close_matches(path.name, [sibling.name for sibling in path.parent.iterdir()], n=1)
    if similar_names:
        raise InvalidInputError(f"spec not found: {source}; did you mean {path.parent / similar_names[0]}?")
    raise InvalidInputError(f"spec not found: {source}; to pass the request as text, put -m before it")


def _list_documents(directory: Path) -> list[Path]:
    """Return the spec documents below `directory`, shallowest first."""
    documents = []
    pending_directories = [directory]
    while pending_directories:
        for path in list_directory(pending_directories.pop()):
            if path.name.startswith((".", "LICENSE", "NOTICE")) or path.name == "node_modules":
                continue
            is_document = path.suffix.lower() in _DOCUMENT_SUFFIXES or path.name.lower() == "prd.json"
            if path.is_dir() and not path.is_symlink():
                pending_directories.append(path)
            elif is_document and is_file_inside(path, directory):
                documents.append(path)
        if len(documents) > MAX_SPEC_FILES:
            raise InvalidInputError(
                f"{directory} has over {MAX_SPEC_FILES} documents: pass only the spec's directory or files"
            )
    if not documents:
        raise InvalidInputError(f"{directory} contains no spec: expected Markdown files, text files or prd.json")
    return sorted(documents, key=_get_sort_key)


def _get_sort_key(path: Path) -> tuple[int, int, Path]:
    stem = path.stem.lower()
    priority = _MAIN_DOCUMENT_STEMS.index(stem) if stem in _MAIN_DOCUMENT_STEMS else len(_MAIN_DOCUMENT_STEMS)
    return len(path.parts), priority, path


def _reject_credential_file(path: Path) -> None:
    """Raise InvalidInputError if `path` contains credentials.

    The name alone is insufficient, because a spec can be named reset-password.txt.
    """
    if not has_credential_name(path):
        return
    if any(" " not in secret.value for secret in find_file_secrets(path, read_text(path).encode())):
        raise InvalidInputError(
            f"{path} contains credentials, which are never sent to a model: remove it from the spec"
        )
