"""Produces and commits the document of a `write` stage: from a template, an existing file or an agent."""

import re

from msgspec.structs import replace

from shipfold.actors.agent.tools.web_fetch import list_fetched_urls
from shipfold.actors.analysis.document_validation import (
    INLINE_DOCUMENT_NAME,
    mark_unsourced_claims,
    validate_document,
)
from shipfold.actors.analysis.markdown import MarkdownDocument
from shipfold.actors.analysis.text_file import REPLACEMENT_CHARACTER, TextFile
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.workspace.workspace import open_workspace
from shipfold.events.errors import HaltError, InvalidInputError
from shipfold.events.results import DocumentResult
from shipfold.events.value_objects import Criterion, derive_criterion_id
from shipfold.projections.scheduler.expressions import get_batch_member_ids, render_template
from shipfold.projections.state.run import RunState, TaskState

# Captures a list item's optional id and its text, after an optional checkbox.
_CRITERION_LINE = re.compile(r"^(?:\[[ xX]\] )?(?:\**([A-Za-z][\w.-]*\d)\**:\** )?(.+)", re.MULTILINE)


def list_required_files(run: RunState, task: TaskState) -> list[str]:
    """Return the paths that the agent of `task` must write, for each member of its batch."""
    member_ids = get_batch_member_ids(task.items[-1]) if task.items else ("",)
    paths = []
    for member_id in member_ids:
        for template in task.stage.write_options.required_files:
            paths.append(_render_stage_template(run, task, template, id=member_id))
    return list(dict.fromkeys(paths))


def prefix_criterion_ids(item_ids: tuple[str, ...], criteria: tuple[Criterion, ...]) -> tuple[Criterion, ...]:
    """Return `criteria` with `item_ids` as a prefix of each id, since concurrent agents all start from C1."""
    prefix = "".join(f"{item_id}." for item_id in item_ids)
    return tuple(replace(criterion, id=prefix + criterion.id.removeprefix(prefix)) for criterion in criteria)


async def write_template_document(context: TaskContext) -> DocumentResult:
    """Render the stage's template, and commit the text if the stage has an output path.

    The template's `before` variable is the file at the run's base commit, so a later round duplicates nothing.
    """
    stage = context.stage
    path = _render_stage_template(context.run, context.task, stage.write_options.output_path)
    base_data = await context.store.read_file(context.run.start_event.base, path) if path else None
    base_file = TextFile.decode(path, base_data or b"")
    base_text = base_file.normalized_text
    text = _render_stage_template(context.run, context.task, stage.write_options.template, before=base_text)
    summary = stage.description or f"Write {path or stage.name}"
    document = DocumentResult(text.encode(errors="replace").decode(), summary=summary)
    if not path or text == base_text.strip():
        return document
    return await _commit_document(context, document, {path: _encode_document(stage.name, base_file, text)})


async def adopt_approved_document(context: TaskContext) -> DocumentResult | None:
    """Return the file at the stage's `adopt` path, if it is approved, has criteria and has no feedback."""
    path_template = context.stage.write_options.adopt_path
    if not path_template or context.request.feedback:
        return None
    path = _render_stage_template(context.run, context.task, path_template)
    markdown = MarkdownDocument.from_bytes(await context.store.read_file(context.run.start_event.base, path))
    criterion_lines = markdown.get_section("Criteria").list_items
    statuses = [status.casefold() for status in markdown.get_header_values("Status")]
    if statuses != ["approved"] or not criterion_lines:
        return None

    criteria: dict[str, Criterion] = {}
    for declared_id, text in _CRITERION_LINE.findall("\n".join(criterion_lines)):
        criterion_id = declared_id if declared_id and declared_id not in criteria else derive_criterion_id(text)
        criteria[criterion_id] = Criterion(criterion_id, text)
    return DocumentResult(
        markdown.text,
        summary=f"{path} is already approved",
        criteria=prefix_criterion_ids(context.task.item_ids, tuple(criteria.values())),
        choices={"adopted": path},
    )


async def submit_document(context: TaskContext, document: DocumentResult) -> DocumentResult | list[str]:
    """Validate an agent's `document` and required files, and commit them. Return the errors if there are any."""
    stage = context.stage
    options = stage.write_options
    snapshot = context.transcript.snapshot or context.request.head
    files = {}
    for path in list_required_files(context.run, context.task):
        files[path] = await context.store.read_file(snapshot, path) or b""

    if files:
        texts = {path: MarkdownDocument.from_bytes(data).text for path, data in files.items()}
    else:
        texts = {INLINE_DOCUMENT_NAME: document.text}
    errors = [error for name, text in texts.items() for error in validate_document(stage, name, text)]
    if errors:
        return errors

    if options.requires_sources:
        document = replace(
            document, text=mark_unsourced_claims(document.text, list_fetched_urls(context.transcript))
        )
    if path_template := options.output_path or options.adopt_path:
        path = _render_stage_template(context.run, context.task, path_template)
        current_file = TextFile.decode(path, await context.store.read_file(context.request.head, path) or b"")
        if current_file.has_unknown_encoding and REPLACEMENT_CHARACTER in document.text:
            return [f"`text` has U+FFFD where {path} has bytes that are not UTF-8. Write the actual characters."]
        if options.output_path:
            files[path] = _encode_document(stage.name, current_file, document.text.rstrip())
    return await _commit_document(context, document, files)


def _render_stage_template(run: RunState, task: TaskState, template: str, **variables: str) -> str:
    return render_template(run, task.stage.name, task.item_ids, template, **variables)


def _encode_document(stage_name: str, existing_file: TextFile, text: str) -> bytes:
    """Return `text` in the encoding of `existing_file`. Raises HaltError if that cannot represent it."""
    try:
        return existing_file.encode_document(f"{text}\n")
    except InvalidInputError as error:
        raise HaltError(f"stage {stage_name} cannot write its document: {error}") from error


async def _commit_document(
    context: TaskContext, document: DocumentResult, files: dict[str, bytes]
) -> DocumentResult:
    """Commit `files` and return `document` with that commit as its head. No commit is made if nothing changed."""
    if not files:
        return document
    parent_commit = context.request.head
    async with open_workspace(context, parent_commit) as workspace:
        for path, data in files.items():
            try:
                workspace.write_file(path, data)
            except (InvalidInputError, OSError) as error:
                raise HaltError(f"stage {context.stage.name} cannot write {path}: {error}") from error
        tree_id = await workspace.write_tree()
    if tree_id == await context.store.get_tree_id(parent_commit):
        return document
    message = context.stage.description or f"Write {next(iter(files))}"
    commit = await context.store.create_commit(tree_id, parent_commit, message, context.run.start_event.author)
    return replace(document, head=commit)
