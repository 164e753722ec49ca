"""The value objects that events contain. Class docstrings and `Meta` descriptions appear in tool schemas."""

import hashlib
import re
from typing import Annotated, Literal, get_args
from unicodedata import normalize

from msgspec import Meta, field

from shipfold.events.base import ValueObject

Role = Literal["planner", "implementer", "verifier", "reviewer", "postmortem"]
ROLES: tuple[Role, ...] = get_args(Role)
Severity = Literal["blocker", "major", "minor", "cosmetic"]


def slugify(text: str, max_length: int = 40) -> str:
    """Convert `text` to a slug that is valid in ids, subjects and branch names.

    The slug is truncated to `max_length`, at a word boundary if there is one. If `text` has no ASCII letter or
    digit, its digest is returned.
    """
    slug = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    if len(slug) > max_length:
        slug = slug[: max_length + 1].rpartition("-")[0] or slug[:max_length]
    return slug or compute_digest(text)


def compute_digest(*parts: str) -> str:
    """Return the first 12 hexadecimal digits of the SHA-256 hash of `parts`."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]


class Criterion(ValueObject, frozen=True):
    """An acceptance criterion."""

    id: str
    text: Annotated[str, Meta(description="One observable property of the finished work.")]


def derive_criterion_id(text: str) -> str:
    """Return an id for a criterion that has none. It depends only on `text`, so other edits do not change it."""
    tokens = re.findall(r"\w+", normalize("NFC", text).casefold())
    return "C-" + compute_digest(*tokens)[:6]


class SpecFile(ValueObject, frozen=True):
    """One file of a spec, or one attachment."""

    name: str
    text: str
    data: bytes = b""  # The original bytes, if they differ from the encoded `text`.


class Spec(ValueObject, frozen=True):
    """A parsed spec: its files and the criteria extracted from them."""

    title: str
    files: tuple[SpecFile, ...]
    criteria: tuple[Criterion, ...] = ()
    scenarios: tuple[Criterion, ...] = ()
    attachments: tuple[SpecFile, ...] = ()  # Files that the spec references.
    inherited: tuple[Criterion, ...] = ()  # Criteria of the previous run, in a follow-up run.
    # Sections that the author marked as not required. No criteria are extracted from them.
    excluded_sections: tuple[str, ...] = field(default=(), name="left_out")
    omitted_attachments: tuple[str, ...] = ()  # Referenced files that were not attached, each with the reason.


class Item(ValueObject, frozen=True):
    """One element of the list that a stage iterates over, such as a slice, feature, screen or model."""

    id: Annotated[str, Meta(pattern="^[a-z0-9][a-z0-9-]{0,47}$", description="Short, like parse-dates.")]
    title: Annotated[str, Meta(description="One imperative line; it becomes the commit subject.")]
    goal: Annotated[str, Meta(description="What to build, for someone who has not seen your reasoning.")] = ""
    out_of_scope: str = ""
    dependencies: Annotated[
        tuple[str, ...], Meta(description="Ids of the items that must be merged before this item starts.")
    ] = field(default=(), name="needs")
    paths: Annotated[
        tuple[str, ...], Meta(description="Files, directories or globs that it will change, including tests.")
    ] = ()
    resources: Annotated[
        tuple[str, ...], Meta(description="Resources that it needs exclusively, such as database or migrations.")
    ] = ()
    criteria: Annotated[
        tuple[str, ...], Meta(description="Ids of the criteria and scenarios that it satisfies.")
    ] = ()
    tests: Annotated[
        tuple[str, ...], Meta(description="The tests that verify it, like 'UT-1 rejects an empty name'.")
    ] = ()
    declared_check_changes: Annotated[
        tuple[str, ...],
        Meta(description="Existing tests or test config that the spec requires it to change, as 'path: reason'."),
    ] = field(default=(), name="changes_checks")
    tags: Annotated[
        tuple[str, ...],
        Meta(
            description="screen: users see it in a browser. public: changes an interface that others rely on. "
            "docs: no code. refactor: same behaviour. Or another tag that your task names."
        ),
    ] = ()
    size: Annotated[int, Meta(ge=1, le=10, description="Effort, from 1 to 10. Used only for scheduling.")] = 1
    todo_lines: Annotated[
        tuple[str, ...], Meta(description="In a roadmap only: the to-do lines that it covers, verbatim.")
    ] = field(default=(), name="wishes")


class Finding(ValueObject, frozen=True):
    """A defect that a judge reports."""

    severity: Severity
    title: Annotated[str, Meta(description="The defect, in one line.")]
    detail: Annotated[str, Meta(description="How it fails, and how to verify a fix.")]
    file: str = ""
    line: int = 0
    criterion: Annotated[str, Meta(description="The id of the criterion that it violates, if any.")] = ""

    @property
    def id(self) -> str:
        """A fingerprint of the finding. It excludes `line`, which changes with every edit."""
        title_tokens = re.findall(r"\w+", self.title.lower())
        return "F-" + compute_digest(self.file, self.criterion, *title_tokens)[:6]

    @property
    def location(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    @property
    def is_blocking(self) -> bool:
        return self.severity in ("blocker", "major")


class Evidence(ValueObject, frozen=True):
    """A judge's verdict on one criterion, with the supporting evidence."""

    criterion: Annotated[str, Meta(description="The criterion's id.")]
    met: bool
    reason: Annotated[str, Meta(description="What you observed that shows it is met, or what is missing.")]
    files: Annotated[tuple[str, ...], Meta(description="Paths of the files that implement it.")] = ()
    tests: Annotated[
        tuple[str, ...], Meta(description="Ids of passing tests that verify it, as the gate lists them.")
    ] = ()
    screenshots: Annotated[
        tuple[str, ...], Meta(description="Ids of screenshots that you took and that show it.")
    ] = ()
    verified_by_inspection: Annotated[
        bool, Meta(description="True only if it is not behaviour (docs, layout, config), so it needs no test.")
    ] = field(default=False, name="by_reading")


class Mutant(ValueObject, frozen=True):
    """A small defect that is injected into a copy of the code, to check that a test detects it."""

    file: str
    original_text: Annotated[str, Meta(description="Text that occurs exactly once in the file.")] = field(
        name="old"
    )
    replacement_text: Annotated[str, Meta(description="The replacement. The code must still build.")] = field(
        name="new"
    )
    broken_behavior: Annotated[str, Meta(description="The specified behaviour that it breaks, in one line.")] = (
        field(name="breaks")
    )


class MutantResult(ValueObject, frozen=True):
    """The result of running the tests on a mutant. `broken` means that it did not build, which is inconclusive."""

    mutant: Mutant
    status: Literal["killed", "survived", "broken", "harmless"] = field(name="fate")
    killed_by: tuple[str, ...] = ()  # Test ids.

    @property
    def finding(self) -> Finding:
        """The finding to report if the mutant survives."""
        mutant = self.mutant
        # Stored events refer to this finding by an id that is derived from `title`, so its text must not change.
        title = f"No test notices this fault: {mutant.broken_behavior}"
        detail = (
            f"Every test still passes with `{mutant.original_text}` replaced by `{mutant.replacement_text}`. "
            "Add one that does not."
        )
        return Finding("major", title, detail, mutant.file)


class CheckChange(ValueObject, frozen=True):
    """A declared change to a test or to the gate configuration."""

    path: str
    description: str = field(name="what")  # The change that shipfold detected.
    reason: str = field(name="why")  # The justification in the declaration.
    declared_by: Literal["plan", "implementer"] = field(name="by")
    work_branch: str = field(name="lane")

    @property
    def id(self) -> str:
        return "X-" + compute_digest(self.path, self.description, self.work_branch)[:6]


class AcceptanceFile(ValueObject, frozen=True):
    """A test file supplied by the user. Its content is a blob, so that hidden tests cannot leak into a prompt."""

    path: str
    blob: str
    hidden: bool = False


class Question(ValueObject, frozen=True):
    """A question for the user."""

    text: str
    options: Annotated[tuple[str, ...], Meta(description="Two to four likely answers to select from.")] = ()
    recommended: Annotated[str, Meta(description="The option that you would choose. Always give one.")] = ""


class Decision(ValueObject, frozen=True):
    """A decision that was made without asking the user."""

    choice: str
    reason: str = field(name="why")
    rejected_alternative: str = field(name="rejected")
    cost_to_change: str
    cost_to_users: str


class Spend(ValueObject, frozen=True):
    """Resource usage: cost, tokens, model calls and working time."""

    usd: float = 0.0
    input_tokens: int = field(default=0, name="input")  # Includes `cached_tokens`.
    output_tokens: int = field(default=0, name="output")
    cached_tokens: int = field(default=0, name="cached")
    call_count: int = field(default=0, name="calls")
    unpriced_call_count: int = field(default=0, name="unpriced")  # Calls of unknown cost, excluded from `usd`.
    seconds: float = 0.0  # Working time, which excludes waits and system sleep.

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Spend) -> Spend:
        return Spend(
            self.usd + other.usd,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.call_count + other.call_count,
            self.unpriced_call_count + other.unpriced_call_count,
            self.seconds + other.seconds,
        )

    @property
    def formatted_cost(self) -> str:
        if not self.unpriced_call_count:
            return f"${self.usd:.2f}"
        return f"${self.usd:.2f} and an unknown amount" if self.usd else "unknown cost"
