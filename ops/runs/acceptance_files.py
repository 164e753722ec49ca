"""Reads the user's acceptance tests, and stores them as immutable blobs when a run starts."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.objects import GitObject
from shipfold.bus.blobs import BlobStore
from shipfold.events.errors import InvalidInputError
from shipfold.events.limits import MIB
from shipfold.events.project import ProjectRequested
from shipfold.events.value_objects import AcceptanceFile, Spec, SpecFile

MAX_ACCEPTANCE_FILES = 500
MAX_ACCEPTANCE_BYTES = 4 * MIB
_EXCLUDED_NAMES = {".git", "__pycache__", ".pytest_cache", "node_modules", ".DS_Store"}
_INVALID_PATH_COMPONENTS = {"", ".", "..", ".git"}


def read_acceptance_files(arguments: Iterable[str], repo: Path | None) -> dict[str, bytes]:
    """Return the content of the files in `arguments`, the values of `--acceptance`, by project-relative path.

    Raises InvalidInputError if a path has no file or cannot be read, or if the files exceed a limit.
    """
    contents: dict[str, bytes] = {}
    remaining_bytes = MAX_ACCEPTANCE_BYTES
    for argument in arguments:
        source, destination = _parse_argument(argument, repo)
        if not (source.is_file() or (source.is_dir() and any(source.iterdir()))):
            raise InvalidInputError(f"--acceptance {argument}: there is no file at that path")
        for file_path in _iterate_files(source):
            remaining_bytes -= file_path.stat().st_size
            if remaining_bytes < 0 or len(contents) == MAX_ACCEPTANCE_FILES:
                raise InvalidInputError(
                    f"--acceptance accepts at most {MAX_ACCEPTANCE_FILES} files "
                    f"and {MAX_ACCEPTANCE_BYTES // MIB} MiB in total"
                )
            try:
                contents[str(Path(destination, file_path.relative_to(source)))] = file_path.read_bytes()
            except OSError as error:
                raise InvalidInputError(f"cannot read {file_path}: {error.strerror}") from error
    return dict(sorted(contents.items()))


async def store_acceptance_files(
    blobs: BlobStore, store: CommitStore, base_commit: str, request: ProjectRequested
) -> tuple[AcceptanceFile, ...]:
    """Store the acceptance tests of `request` in `blobs`, and return their references.

    Raises InvalidInputError if a path is outside the project, or if a hidden test is in `base_commit`.
    """
    committed_ids: set[str] = set()
    if request.hide_acceptance:
        if not request.acceptance:
            raise InvalidInputError("--hide-acceptance requires at least one --acceptance PATH")
        committed_ids = {object_id for _, object_id in (await store.list_tree(base_commit)).values()}
    for path, data in request.acceptance.items():
        if not path.isprintable() or _INVALID_PATH_COMPONENTS.intersection(path.split("/")):
            raise InvalidInputError(
                f"invalid acceptance test path {path!r}: expected a path relative to the project root"
            )
        if data.strip() and GitObject("blob", data).object_id in committed_ids:
            raise InvalidInputError(
                f"{path} is committed, so agents can read it: remove it from the base commit to hide it"
            )
    stored_files = []
    for path, data in request.acceptance.items():
        stored_files.append(AcceptanceFile(path, await blobs.store_blob(data), request.hide_acceptance))
    return tuple(stored_files)


def attach_visible_files(spec: Spec, request: ProjectRequested) -> Spec:
    """Return `spec` with the visible acceptance tests attached, and without any attached copy of a hidden one."""
    test_files = [SpecFile(path, data.decode("utf-8-sig", "replace")) for path, data in request.acceptance.items()]
    normalized_texts = {tuple(file.text.split()) for file in test_files}
    attachments = [file for file in spec.attachments if tuple(file.text.split()) not in normalized_texts]
    if not request.hide_acceptance:
        attachments += [file for file in test_files if "\0" not in file.text]
    return replace(spec, attachments=tuple(attachments))


def _parse_argument(argument: str, repo: Path | None) -> tuple[Path, str]:
    """Parse `PATH` or `PATH=DESTINATION` into an absolute source path and a project-relative destination.

    By default, a path inside `repo` keeps its location, and any other path maps to the project root.
    """
    if Path(argument).exists():
        source_text, destination = argument, ""
    else:
        source_text, _, destination = argument.partition("=")
    source = Path(source_text).expanduser().resolve()
    if not destination:
        destination = str(source.relative_to(repo)) if repo and source.is_relative_to(repo) else source.name
    elif destination.endswith("/") and source.is_file():
        destination += source.name
    return source, destination


def _iterate_files(source: Path) -> Iterator[Path]:
    """Yield `source` if it is a file, or else the files below it that are not in _EXCLUDED_NAMES."""
    if source.is_file():
        yield source
        return
    for path in source.rglob("*"):
        if _EXCLUDED_NAMES.isdisjoint(path.relative_to(source).parts) and path.is_file():
            yield path
