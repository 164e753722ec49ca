"""Restricts which tasks may write to the knowledge directory, and validates its index, links and sources."""

import posixpath
from collections.abc import Collection, Mapping
from urllib.parse import unquote, urlsplit

from shipfold.actors.analysis.markdown import MarkdownDocument
from shipfold.actors.git.commit_store import CommitStore
from shipfold.events.workflow import Stage
from shipfold.projections.state.run import RunState

INDEX_FILE_NAME = "index.md"
CONTRADICTIONS_FILE_NAME = "contradictions.md"
MAX_QUOTED_CHARACTERS = 80


def get_knowledge_directory(run: RunState) -> str:
    """Return the knowledge directory of the workflow of `run`, or "" if it has none."""
    directories = (stage.build_options.knowledge_directory for stage in run.workflow_index.stages.values())
    return next(filter(None, directories), "").strip("/")


async def validate_knowledge_changes(
    store: CommitStore, run: RunState, stage: Stage, commit: str, changed_paths: list[str]
) -> list[str]:
    """Return the errors in `changed_paths` that concern the knowledge directory.

    A knowledge stage may write only there. Any other stage may write there only if the spec names the directory.
    """
    directory = get_knowledge_directory(run)
    knowledge_paths = [path for path in changed_paths if directory and path.startswith(f"{directory}/")]
    if stage.build_options.knowledge_directory:
        if other_paths := [path for path in changed_paths if path not in knowledge_paths]:
            return [
                f"This task writes only in {directory}/. Revert your change to {path}." for path in other_paths
            ]
    elif not knowledge_paths:
        return []
    elif not any(directory in file.text for file in run.start_event.spec.files):
        return [
            f"{directory}/ may be changed only when the user asks. Revert your change to {path}."
            for path in knowledge_paths
        ]
    files = await store.list_files(commit)
    document_paths = [path for path in files if path.startswith(f"{directory}/") and path.endswith(".md")]
    documents = {path: MarkdownDocument.from_bytes(await store.read_file(commit, path)) for path in document_paths}
    return _validate_documents(directory, documents, files)


def _validate_documents(
    directory: str, documents: Mapping[str, MarkdownDocument], files: Collection[str]
) -> list[str]:
    """Return errors for missing, unindexed and unsourced `documents`, and for links to paths outside `files`."""
    index_path = f"{directory}/{INDEX_FILE_NAME}"
    contradictions_path = f"{directory}/{CONTRADICTIONS_FILE_NAME}"
    errors = [f"{path} is missing." for path in (index_path, contradictions_path) if path not in documents]
    existing_paths = _add_parent_directories(files)
    indexed_paths = _list_link_targets(index_path, documents.get(index_path, MarkdownDocument("")))
    for path, document in documents.items():
        errors += [
            f"{path} links to {target}, which does not exist."
            for target in _list_link_targets(path, document)
            if target not in existing_paths
        ]
        if path == index_path:
            continue
        if path not in indexed_paths:
            errors.append(f"{index_path} does not link to {path}.")
        if path == contradictions_path:
            errors += [
                f"{path} must link to both documents that disagree in: {entry[:MAX_QUOTED_CHARACTERS]}"
                for entry in document.list_items
                if len(MarkdownDocument(entry).links) < 2
            ]
            continue
        source_paths = _list_link_targets(path, document.get_section("Sources"))
        if all(source_path.startswith(f"{directory}/") for source_path in source_paths):
            errors.append(f'{path} needs a "Sources" section that links to the project files that it is based on.')
    return errors


def _add_parent_directories(files: Collection[str]) -> set[str]:
    """Return `files` together with all of their ancestor directories."""
    paths: set[str] = set()
    for file in files:
        parts = file.split("/")
        paths.update("/".join(parts[:length]) for length in range(1, len(parts) + 1))
    return paths


def _list_link_targets(path: str, document: MarkdownDocument) -> list[str]:
    """Return the project paths that `document`, located at `path`, links to."""
    local_urls = [url for url in map(urlsplit, document.links) if url.path and not (url.scheme or url.netloc)]
    directory = posixpath.dirname(path)
    return [posixpath.normpath(posixpath.join(directory, unquote(url.path))).lstrip("/") for url in local_urls]
