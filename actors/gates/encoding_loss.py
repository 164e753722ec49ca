"""Finds files whose text a command or an external agent corrupted by using the wrong encoding."""

import re

from shipfold.actors.analysis.text_file import REPLACEMENT_CHARACTER, TextFile
from shipfold.actors.git.cli import decode_paths
from shipfold.actors.git.commit_store import CommitStore

_NON_ASCII_SEQUENCE = re.compile(rb"[\x80-\xff]+")
_NON_ASCII_BYTE = re.compile(rb"[\x80-\xff]")
_FIRST_THREE_BYTE_CHARACTER = "\u0800"
_FIRST_CJK_CHARACTER = "\u2e80"


async def find_encoding_loss(store: CommitStore, old_commit: str, new_commit: str) -> list[str]:
    """Return an error for each text file of `old_commit` that lost bytes or mixes encodings in `new_commit`."""
    tree_ids = await store.get_tree_id(old_commit), await store.get_tree_id(new_commit)
    errors = []
    output = await store.run_cached_git("diff-tree", "-r", "-z", "--name-only", "--diff-filter=M", *tree_ids)
    for path in decode_paths(output):
        old_data = await store.read_file(old_commit, path) or b""
        new_data = await store.read_file(new_commit, path) or b""
        if description := describe_corruption(path, old_data, new_data):
            errors.append(f"{path} {description}. Restore it from git, and edit it in its original encoding.")
    return errors


def describe_corruption(path: str, old_data: bytes, new_data: bytes) -> str:
    """Return how `new_data` corrupts `old_data`, or an empty string. Converting the whole file is allowed."""
    old_file = TextFile.decode(path, old_data)
    new_file = TextFile.decode(path, new_data)
    if old_file.is_binary:
        return ""
    if old_file.encoding.startswith("utf-16"):
        is_undecodable = new_file.bom == old_file.bom and new_file.has_unknown_encoding
        if is_undecodable or _has_appended_utf8(old_file, old_data, new_data):
            return "is UTF-16, and now also has text in another encoding"
    elif new_file.is_binary:
        return ""
    elif old_file.has_unknown_encoding:
        marker = REPLACEMENT_CHARACTER.encode()
        if new_data.count(marker) > old_data.count(marker):
            return "was not valid UTF-8, and now has U+FFFD instead of its original bytes"
        if _has_stripped_line(old_data, new_data):
            return "was not valid UTF-8, and a line has lost its non-ASCII bytes"
        if new_file.has_unknown_encoding and _has_inserted_utf8(old_data, new_data):
            return "is not UTF-8, and now also has UTF-8 text"
    elif new_file.has_unknown_encoding and _find_sequences(old_data) & _find_sequences(new_data):
        return "is UTF-8, and now also has text in another encoding"
    return ""


def _find_sequences(data: bytes) -> set[bytes]:
    """Return the maximal sequences of non-ASCII bytes in `data`."""
    return set(_NON_ASCII_SEQUENCE.findall(data))


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def _has_appended_utf8(old_file: TextFile, old_data: bytes, new_data: bytes) -> bool:
    """Return whether UTF-8 follows the UTF-16 in `old_data`. Pairs of ASCII bytes decode as CJK characters."""
    suffix = new_data[len(old_data) :] if new_data.startswith(old_data) else b""
    if not suffix or b"\0" in suffix or not _is_utf8(suffix):
        return False
    return suffix.endswith(b"\n") or max(old_file.text, default="") < _FIRST_CJK_CHARACTER


def _has_stripped_line(old_data: bytes, new_data: bytes) -> bool:
    """Return whether a line was replaced by itself with its non-ASCII bytes dropped, or changed to `?`."""
    old_lines = set(old_data.splitlines())
    new_lines = set(new_data.splitlines())
    added_lines = {line for line in new_lines - old_lines if re.search(rb"\w", line)}
    for line in old_lines - new_lines:
        variants = {
            line.decode(errors="ignore").encode(),
            _NON_ASCII_BYTE.sub(b"", line),
            _NON_ASCII_BYTE.sub(b"?", line),
        }
        if variants & added_lines:
            return True
    return False


def _has_inserted_utf8(old_data: bytes, new_data: bytes) -> bool:
    """Return whether all the new non-ASCII text of some line is UTF-8, in a file that mostly is not."""
    old_sequences = _find_sequences(old_data)
    utf8_count = sum(map(_is_utf8, old_sequences))
    if utf8_count * 2 > len(old_sequences):
        return False  # UTF-8 with a few invalid bytes.
    # In a double-byte encoding such as GBK, some characters are also valid two-byte UTF-8.
    lowest_character = _FIRST_THREE_BYTE_CHARACTER if utf8_count else ""
    for line in new_data.splitlines():
        sequences = _find_sequences(line) - old_sequences
        if sequences and all(map(_is_utf8, sequences)) and max(b"".join(sequences).decode()) >= lowest_character:
            return True
    return False
