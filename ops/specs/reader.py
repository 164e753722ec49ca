"""Combines a spec's files into a `Spec` with a title and criteria that have unique ids."""

import re
from collections import Counter
from collections.abc import Sequence

from shipfold.events.errors import InvalidInputError
from shipfold.events.value_objects import Criterion, Spec, SpecFile, derive_criterion_id
from shipfold.ops.specs.blocks import find_json_error, strip_emphasis
from shipfold.ops.specs.criteria import KNOWN_HEADING, Statement, parse_document

MAX_TITLE_CHARACTERS = 72
_DOCUMENT_TYPE_PREFIX = re.compile(r"^(?:feature specification|specification|spec|feature|prd|change):\s*", re.I)
_GENERIC_TITLE = re.compile(
    r"\W*(?:(?:requirements|design)(?: document)?|spec(?:ification)?|why|overview|summary|introduction|goals?"
    r"|(?:added|modified) requirements|prd|)\W*",
    re.I,
)


def parse_spec(files: Sequence[SpecFile], attachments: Sequence[SpecFile] = (), fallback_title: str = "") -> Spec:
    """Return the spec that `files` contain. `fallback_title` replaces a generic title such as "Overview".

    Raises InvalidInputError if all files are empty or a JSON file is malformed.
    """
    if not any(file.text.strip() for file in files):
        raise InvalidInputError(f"the spec is empty: {', '.join(file.name for file in files)}")
    for file in files:
        if file.name.lower().endswith(".json") and (json_error := find_json_error(file.text)):
            raise InvalidInputError(f"{file.name} is not valid JSON: {json_error}")

    documents = [parse_document(file.text) for file in files]
    statements = [statement for document in documents for statement in document.statements]
    if any(statement.kind == "criterion" and not statement.may_be_reference for statement in statements):
        statements = [statement for statement in statements if statement.kind != "requirement"]
    statements = _deduplicate_statements(statements)
    criteria = []
    scenarios = []
    for statement, statement_id in zip(statements, _assign_ids(statements), strict=True):
        if statement.kind == "scenario":
            scenarios.append(Criterion(statement_id, statement.text))
        else:
            criteria.append(Criterion(statement_id, statement.text))

    title = _DOCUMENT_TYPE_PREFIX.sub("", strip_emphasis(documents[0].title))
    if _GENERIC_TITLE.fullmatch(title) or KNOWN_HEADING.fullmatch(title):
        title = fallback_title or (statements[0].text if statements else title or files[0].name)
    excluded_headings = [heading for document in documents for heading in document.excluded_headings]
    return Spec(
        title=_truncate_title(title),
        files=tuple(files),
        criteria=tuple(criteria),
        scenarios=tuple(scenarios),
        attachments=tuple(attachments),
        excluded_sections=tuple(dict.fromkeys(excluded_headings)),
    )


def _truncate_title(title: str) -> str:
    """Return `title`, or if it is too long its first clause, or else as many words as fit."""
    title = " ".join(title.split())
    if len(title) <= MAX_TITLE_CHARACTERS:
        return title
    if clause := re.match(rf"(.{{20,{MAX_TITLE_CHARACTERS}}}?)[.:;!?] ", title):
        return clause[1]
    return title[: MAX_TITLE_CHARACTERS + 1].rpartition(" ")[0] or title[:MAX_TITLE_CHARACTERS]


def _deduplicate_statements(statements: list[Statement]) -> list[Statement]:
    """Remove references to ids that are defined elsewhere, and repetitions of the same id and text."""
    defined_ids = {statement.id for statement in statements if not statement.may_be_reference}
    texts_by_id: dict[str, set[str]] = {}
    unique_statements = []
    for statement in statements:
        if statement.may_be_reference:
            is_duplicate = statement.id in defined_ids or statement.id in texts_by_id
        else:
            is_duplicate = statement.text in texts_by_id.get(statement.id, ())
        if not (statement.id and is_duplicate):
            unique_statements.append(statement)
            texts_by_id.setdefault(statement.id, set()).add(statement.text)
    return unique_statements


def _assign_ids(statements: list[Statement]) -> list[str]:
    """Return a unique id for each statement.

    It is the declared id, the position in a numbered group, or a digest of the text. Collisions get a suffix.
    """
    declared_ids = {statement.id for statement in statements}
    assigned_ids: dict[str, None] = {}
    counts_by_prefix: Counter[str] = Counter()
    for statement in statements:
        candidate_id = statement.id
        if not candidate_id and not statement.is_numbered:
            candidate_id = ".".join(filter(None, (statement.group_id, derive_criterion_id(statement.text))))
        prefix = f"{candidate_id}-" if candidate_id else f"{statement.group_id}."
        offset = 1 if candidate_id else 0  # The first duplicate of "FR-1" is "FR-1-2"; a group starts at "2.1".
        while (
            not candidate_id
            or candidate_id in assigned_ids
            or (candidate_id != statement.id and candidate_id in declared_ids)
        ):
            counts_by_prefix[prefix] += 1
            candidate_id = f"{prefix}{counts_by_prefix[prefix] + offset}"
        assigned_ids[candidate_id] = None
    return list(assigned_ids)
