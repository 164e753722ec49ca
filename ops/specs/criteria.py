"""Extracts the criteria of one document, from its headings and ids. No spec format has a dedicated parser."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal
from unicodedata import normalize

from shipfold.events.value_objects import slugify
from shipfold.ops.specs.blocks import LABEL_LEVEL, Block, parse_blocks

# A `requirement` becomes a criterion only if the spec has no section of criteria.
type StatementKind = Literal["criterion", "scenario", "requirement"]

MAX_HEADING_CHARACTERS = 200  # An ancestor heading is matched again for each subsection, so it is truncated.

_CRITERIA_PHRASES = (
    r"(?:acceptance|success|exit|done|completion|verification) criteri(?:a|on)|acceptance (?:scenarios|tests)"
    r"|(?:implementation|acceptance|completion|conformance|verification|testing|test|final|qa) checklist"
    r"|definition of done|done when|validation matrix"
)
_CRITERIA_WORDS = r"criteria|checklist|acceptance|acs?|dod"
_NUMBERING = r"[\W\d_]{0,12}"
KNOWN_HEADING = re.compile(
    rf"{_NUMBERING}(?:{_CRITERIA_PHRASES}|{_CRITERIA_WORDS}|requirements|out of scope|notes)\W{{0,8}}", re.I
)
_CRITERIA_HEADING = re.compile(
    rf"\b(?:{_CRITERIA_PHRASES})\b|^{_NUMBERING}(?:{_CRITERIA_WORDS})\W*(?:\(.*\))?$", re.I
)
_REQUIREMENTS_HEADING = re.compile(
    rf"^{_NUMBERING}(?:(?:non-?)?functional |added |modified )?requirements\W*(?:\(|$)", re.I
)
_SCENARIOS_HEADING = re.compile(r"\b(?:scenarios|journeys)\b", re.I)
_SCENARIO_TITLE = re.compile(r"\s*scenario(?: outline| \d+)?\s*:\s*(.+)", re.I)
# These sections refer to criteria that are defined elsewhere, or assess the spec itself. Headings that describe
# the product, such as "Field mapping" and "Login is not required", match neither this pattern nor the next.
_CROSS_REFERENCE_HEADING = re.compile(
    rf"(?:^{_NUMBERING}|\b(?:criteria|requirements?|n?frs?|acs?|scenarios?|story|stories|tests?) )"
    r"(?:mapping|covered|references|traceability|cross-?check)\W*(?:$|\(|(?:matrix|table)\b)"
    r"|\b(?:mapping|traceability|cross-?check)\b.{0,20}\b(?:criteria|requirements)\b|coverage summary|\breview &",
    re.I,
)
_EXCLUDED_HEADING = re.compile(
    r"\((?:optional|recommended|future|later)\)|[(\[,\u2013\u2014-] ?not required\b"
    rf"|^{_NUMBERING}(?:not required|out[ -]of[ -]scope|non-?goals|nice[ -]to[ -]haves?|future work|stretch goals"
    r"|removed requirements)\b",
    re.I,
)
_GENERIC_ID = r"[A-Z][A-Z0-9]{0,7}(?:-[A-Z]{1,8})?[-_.]?\d{1,5}(?:[.-]\d{1,4}){0,4}[a-z]?"
_CRITERION_ID = r"(?i:AC|N?FR|SC|REQ|DOD)[-_]?\d{1,5}(?:[.-]\d{1,4}){0,4}[a-z]?"
# A generic id requires a delimiter or emphasis, so that "UTF-8 is accepted" has no id.
_LEADING_ID = re.compile(
    rf"(?:[*_`]{{1,2}}[(\[]?({_GENERIC_ID}|{_CRITERION_ID})[)\]]?[:.]?[*_`]{{1,2}}(?=\s*[:.(A-Z\u2013\u2014-]|$)[:.]?"
    rf"|[(\[]({_GENERIC_ID}|{_CRITERION_ID})[)\]]:?|({_GENERIC_ID}|{_CRITERION_ID})(?::|[.)](?=\s)|\s+[\u2013\u2014-](?=\s)|$)"
    rf"|[*_`]{{0,2}}({_CRITERION_ID})[*_`]{{0,2}}(?=\s)|(\d{{1,3}}(?:\.\d{{1,3}}){{1,3}})[.:]?(?=\s+[A-Z][a-z]*\s))"
    r"\s*(?:[\u2013\u2014-]\s+)?"
)
_ID_IN_BOLD_PREFIX = re.compile(rf"(\*\*|__)({_GENERIC_ID}|{_CRITERION_ID})(?::|\s+[\u2013\u2014-])\s+")
_GROUP_HEADING = re.compile(r"(requirement|user story|story)\s+(\d+(?:\.\d+)*)\b", re.I)
# Matches `column=cell`. The cell is part of the pattern because a Status column can hold an HTTP status.
_METADATA_CELL = re.compile(
    r"(?:#|no\.?|id)=\W*\d*\W*|(?:covered by|covers|refs?)=.*|priority=\W*(?:p\d|must|should|could)\W*"
    r"|(?:status|done)=\W*(?:x|yes|no|done|to ?do|tbd|wip|in progress|not started|pass(?:ed)?)?\W*",
    re.I,
)
_NORMATIVE_KEYWORD = re.compile(r"\b(?:must|shall)\b", re.I)
_LIST_INTRODUCTION = re.compile(r"\b(?:following|below|above|these|criteria)\b|:\W*$", re.I)
_STEP_KEYWORD = re.compile(r"\W*(given|when|then|and|but)\b", re.I)


@dataclass
class Statement:
    """A candidate criterion or scenario."""

    kind: StatementKind
    text: str
    id: str = ""  # As written in the document.
    group_id: str = ""  # The id of the enclosing story or requirement.
    may_be_reference: bool = False  # Outside a section of criteria, where an id may only refer to a criterion.
    is_numbered: bool = False  # In an ordered list within its group.


@dataclass
class ParsedDocument:
    """The result of `parse_document`."""

    title: str = ""
    statements: list[Statement] = field(default_factory=list)
    excluded_headings: list[str] = field(default_factory=list)  # Of sections that are marked as not required.


@dataclass
class _DocumentSection:
    """The blocks between two consecutive headings."""

    headings: list[Block]  # The section's heading and its ancestors, outermost first.
    body: list[Block] = field(default_factory=list)


def parse_document(text: str) -> ParsedDocument:
    """Return the title, the statements and the excluded sections of `text`."""
    blocks = parse_blocks(text, KNOWN_HEADING)
    if not blocks:
        return ParsedDocument()
    first_block = blocks[0]
    document = ParsedDocument(first_block.text.partition("\n")[0])
    has_title = first_block.kind == "heading" and not KNOWN_HEADING.fullmatch(first_block.text)

    sections = _split_sections(blocks)
    for section, next_section in zip(sections, [*sections[1:], _DocumentSection([])], strict=True):
        headings = section.headings
        body = section.body
        has_subsections = bool(headings) and next_section.headings[:-1] == headings
        if has_subsections and not _is_statement_heading(headings[-1].text):
            body = [block for block in body if not _is_introduction(block)]
        heading_texts = [heading.text[:MAX_HEADING_CHARACTERS] for heading in headings[:-1]]
        heading_texts += [heading.text for heading in headings[-1:]]
        # A title such as "X: definition of done" must not turn subsections on scope or assumptions into criteria.
        title = ""
        if has_title and len(headings) > 1 and headings[0] is first_block:
            title = heading_texts.pop(0)

        statements = list(_extract_statements(heading_texts, body, title))
        excluded_heading = next(filter(_EXCLUDED_HEADING.search, heading_texts), None)
        if excluded_heading is None:
            document.statements += statements
        elif statements:
            document.excluded_headings.append(excluded_heading)
    return document


def _split_sections(blocks: list[Block]) -> list[_DocumentSection]:
    sections = [_DocumentSection([])]
    for block in blocks:
        section = sections[-1]
        headings = section.headings
        if block.kind != "heading":
            section.body.append(block)
            continue

        is_plain_label = block.level == LABEL_LEVEL and not KNOWN_HEADING.fullmatch(block.text)
        if is_plain_label and headings and _is_statement_heading(headings[-1].text):
            if headings[-1].level == LABEL_LEVEL and _is_statement_heading(block.text):
                sections.append(_DocumentSection([*headings[:-1], block]))
            else:
                section.body.append(Block("prose", block.text))
            continue

        ancestors = [heading for heading in headings if heading.level < block.level]
        if is_plain_label and block.text and not section.body:
            # A label such as "All of these hold:" directly after "Acceptance criteria:" continues that section.
            labels = [heading for heading in headings if heading.level == LABEL_LEVEL]
            ancestors += [label for label in labels if _CRITERIA_HEADING.search(label.text)][:1]
        sections.append(_DocumentSection([*ancestors, block]))
    return sections


def _is_statement_heading(heading: str) -> bool:
    """Return whether `heading` starts a single criterion or scenario."""
    return bool(_SCENARIO_TITLE.match(heading) or re.match(rf"{_CRITERION_ID}\b", heading))


def _is_introduction(block: Block) -> bool:
    """Return whether `block`, which precedes subsections, is prose that states no criterion."""
    return block.kind == "prose" and not _LEADING_ID.match(block.text) and not _is_normative(block.text)


def _is_normative(prose: str) -> bool:
    """Return whether `prose` that accompanies a list or subsections is itself a criterion."""
    if _STEP_KEYWORD.match(prose):
        return True
    return bool(_NORMATIVE_KEYWORD.search(prose)) and not _LIST_INTRODUCTION.search(prose)


def _extract_statements(headings: list[str], body: list[Block], title: str) -> Iterator[Statement]:
    """Yield the statements of one section. `headings` excludes the document's `title`."""
    heading = headings[-1] if headings else ""
    is_statement_heading = _is_statement_heading(heading)
    if not is_statement_heading and _CROSS_REFERENCE_HEADING.search(heading):
        return
    in_criteria = any(
        _CRITERIA_HEADING.search(text) and not _CROSS_REFERENCE_HEADING.search(text) for text in headings
    )
    in_scenarios = not in_criteria and any(map(_SCENARIOS_HEADING.search, headings))
    in_requirements = any(map(_REQUIREMENTS_HEADING.search, headings)) or bool(_CRITERIA_HEADING.search(title))

    heading_id, _ = split_id(heading)
    is_scenario_heading = in_scenarios and re.match(_GENERIC_ID, heading_id) and not heading_id.startswith("US")
    if is_statement_heading or is_scenario_heading:
        statement = _build_section_statement(heading, body, "criterion" if is_statement_heading else "scenario")
        if statement.text:
            yield statement
        return

    group_id = next(filter(None, map(_parse_group_id, reversed(headings))), "")
    is_numbered = bool(group_id) and any(block.is_numbered for block in body)
    for statement_id, text in _join_steps(_extract_candidates(body, in_criteria=in_criteria)):
        if in_criteria:
            yield Statement("criterion", text, statement_id, group_id, is_numbered=is_numbered)
        elif re.fullmatch(_CRITERION_ID, statement_id):
            yield Statement("criterion", text, statement_id, may_be_reference=not in_requirements)
        elif in_scenarios and re.match(_GENERIC_ID, statement_id):
            yield Statement("scenario", text, statement_id, may_be_reference=True)
        elif in_requirements:
            yield Statement("requirement", text, statement_id, group_id, is_numbered=is_numbered)


def _build_section_statement(heading: str, body: list[Block], kind: StatementKind) -> Statement:
    """Return one statement that consists of `heading` and the whole `body`."""
    if scenario := _SCENARIO_TITLE.match(heading):
        first_line = scenario[1]
        statement_id = slugify(normalize("NFC", first_line))
    else:
        statement_id, first_line = split_id(heading)
    body_lines = [f"- {block.text}" if block.kind == "item" else block.text for block in body]
    text = "\n".join(filter(None, [first_line, *body_lines]))
    return Statement(kind, text, statement_id, may_be_reference=not scenario)


def _extract_candidates(body: list[Block], *, in_criteria: bool) -> Iterator[tuple[str, str]]:
    """Yield the id and the text of each part of `body` that can be a statement."""
    has_list = any(block.kind in ("item", "row") for block in body)
    for block in body:
        if block.kind == "item":
            yield split_id(block.text)
        elif block.kind == "row":
            row_id, text = _parse_row(block)
            if text:
                yield row_id, text
        elif block.kind == "code" and in_criteria:
            for scenario in re.split(r"(?im)^\s*scenario(?: outline)?:", block.text)[1:]:
                yield "", scenario.strip()
        elif block.kind == "prose":
            for sentence in _split_sentences(block.text):
                sentence_id, text = split_id(sentence)
                is_criterion = in_criteria and (not has_list or _is_normative(text))
                if text and (sentence_id or is_criterion):
                    yield sentence_id, text


def _split_sentences(prose: str) -> list[str]:
    """Split `prose` before each line that starts with an id, or with a capital letter after a full stop."""
    sentences: list[list[str]] = []
    for line in prose.split("\n"):
        if not sentences or _LEADING_ID.match(line) or (sentences[-1][-1].endswith(".") and line[:1].isupper()):
            sentences.append([])
        sentences[-1].append(line)
    return [" ".join(lines) for lines in sentences]


def _parse_row(row: Block) -> tuple[str, str]:
    """Return the id of a table row, and its text without metadata cells."""
    (first_column, first_cell), *other_cells = row.cells
    row_id, first_text = split_id(first_cell)
    cells = [("" if row_id else first_column, first_text), *other_cells]
    texts = [cell for column, cell in cells if cell and not _METADATA_CELL.fullmatch(f"{column}={cell}")]
    return row_id, " | ".join(texts)


def _join_steps(candidates: Iterator[tuple[str, str]]) -> list[tuple[str, str]]:
    """Merge consecutive Given, When and Then `candidates` into one."""
    statements: list[tuple[str, list[str]]] = []
    previous_keyword = ""
    for candidate_id, text in candidates:
        match = _STEP_KEYWORD.match(text)
        keyword = match[1].lower() if match else ""
        if keyword == "when" and previous_keyword == "given":
            previous_line = statements[-1][1][-1]
            is_continuation = not re.search(r"(?i)\b(?:when|then)\b", previous_line)
        else:
            is_continuation = bool(previous_keyword) and keyword in ("then", "and", "but")

        if is_continuation and not candidate_id:
            statements[-1][1].append(text)
        else:
            statements.append((candidate_id, [text]))
        if keyword not in ("and", "but"):
            previous_keyword = keyword
    return [(statement_id, "\n".join(lines)) for statement_id, lines in statements if any(lines)]


def _parse_group_id(heading: str) -> str:
    """Return the id of the story or requirement that `heading` starts, or an empty string."""
    if match := _GROUP_HEADING.match(heading):
        return f"US{match[2]}" if match[1].lower() == "user story" else match[2]
    heading_id, _ = split_id(heading)
    return heading_id if re.match(_GENERIC_ID, heading_id) else ""


def split_id(text: str) -> tuple[str, str]:
    """Return the id at the start of `text`, or an empty string, and the remaining text."""
    if match := _LEADING_ID.match(text):
        return next(filter(None, match.groups())), text[match.end() :]
    if match := _ID_IN_BOLD_PREFIX.match(text):
        return match[2], match[1] + text[match.end() :]
    return "", text
