"""The arguments of a judge's `finish` tool: their schema for a review scope, and their typed values."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from shipfold.actors.agent.tool_schema import ArgumentField
from shipfold.actors.review.review_scope import ReviewScope
from shipfold.events.value_objects import Evidence, Finding, Mutant


class ChangeDecision(Struct, frozen=True):
    """The decision on a declared change to the checks."""

    id: str
    allowed: Annotated[bool, Meta(description="True only if the spec requires it, and it changes nothing else.")]
    reason: str


class Judgement(Struct, frozen=True):
    """All arguments that a judge can submit, except the stage's choices. Those not in its schema are empty."""

    summary: str
    findings: tuple[Finding, ...]
    evidence: tuple[Evidence, ...] = ()
    changes: tuple[ChangeDecision, ...] = ()
    closed: tuple[str, ...] = ()  # Finding ids.
    harmless: tuple[str, ...] = ()  # Finding ids.
    mutants: tuple[Mutant, ...] = ()


def parse_judgement(arguments: Struct) -> Judgement:
    """Convert `arguments`, which has the fields from `build_judgement_fields`, to a Judgement."""
    return msgspec.convert(arguments, Judgement, from_attributes=True)


def build_judgement_fields(
    scope: ReviewScope, *, has_surviving_mutants: bool, max_mutants: int
) -> list[ArgumentField]:
    """Return the fields of Judgement that apply to `scope`."""
    fields = [ArgumentField("summary", str, "What you examined and what you conclude, in a few sentences.")]
    if scope.criteria:
        description = "One entry for each criterion that you were given."
        fields.append(ArgumentField("evidence", tuple[Evidence, ...], description))
    if scope.changes:
        description = "One entry for each declared change to the checks."
        fields.append(ArgumentField("changes", tuple[ChangeDecision, ...], description))
    if scope.findings:
        description = "Ids of the open findings that you have verified no longer apply."
        fields.append(ArgumentField("closed", tuple[str, ...], description))
    if has_surviving_mutants:
        description = "Ids of findings whose mutant changes nothing that the spec asks for."
        fields.append(ArgumentField("harmless", tuple[str, ...], description, ()))
    if max_mutants:
        description = f"At most {max_mutants}, as your task describes."
        fields.append(ArgumentField("mutants", tuple[Mutant, ...], description))
    fields.append(ArgumentField("findings", tuple[Finding, ...], "New findings only. Empty if there are none."))
    return fields
