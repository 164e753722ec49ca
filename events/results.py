"""The results of tasks: one struct for each kind of stage."""

from typing import Literal

from msgspec import Struct, field

from shipfold.events.base import ValueObject
from shipfold.events.settings import Gates
from shipfold.events.value_objects import (
    CheckChange,
    Criterion,
    Decision,
    Evidence,
    Finding,
    Item,
    MutantResult,
    Question,
)

HIDDEN_TESTS_GATE_KIND = "acceptance"  # Reruns the test commands with the hidden acceptance tests added.
CANARY_GATE_KIND = "acceptance-canary"  # Its `failing` lists the acceptance files that were replaced.
# These gate kinds run the tests on deliberately broken code, so `passed` means that a test detected the defect.
MUTATION_GATE_KINDS = ("without-code", "mutant", CANARY_GATE_KIND)
FULL_DIFF_PARTITION = Item("part-1", "The whole change", tags=("cohort",))


class GateRun(ValueObject, frozen=True):
    """One execution of a gate command on one git tree."""

    key: str  # Cache key of the tree, command and setup. A passing run is never repeated for the same key.
    kind: str = field(name="link")  # Such as setup, format, build or test.
    command: str
    commit: str
    tree: str
    passed: bool
    exit_status: int | None = field(name="status")  # None if the command was terminated at a limit.
    seconds: float
    output_blob: str = field(name="output")
    # The outcome of each test. Empty if the runner reported only an exit status.
    test_results_blob: str = field(default="", name="tests")
    counts: dict[str, int] = field(default_factory=dict)  # Number of tests by outcome.
    failing: tuple[str, ...] = ()
    flaky: tuple[str, ...] = ()  # Tests that failed and then passed on this tree.
    tolerated: tuple[str, ...] = ()  # Failures that did not fail the check. Set only inside a task result.
    rewritten_paths: tuple[str, ...] = field(default=(), name="rewrote")  # Tracked code that the command changed.
    artifacts: dict[str, str] = field(default_factory=dict)  # Blob names of the files in $SHIPFOLD_EVIDENCE.
    attempt_count: int = field(default=1, name="tries")  # Executions with this key since the last resume.
    epoch: int = 0


class BaseResult(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    """The fields that all task results have."""

    summary: str = ""
    head: str = ""  # The new head of the work branch, if the task changed it.
    base: str = ""  # The new base of the work branch, if the task merged the trunk into it.
    questions: tuple[Question, ...] = ()
    decisions: tuple[Decision, ...] = ()


class PlannerResult(BaseResult, frozen=True, kw_only=True):
    """The fields that `write` and `plan` results have in common."""

    criteria: tuple[Criterion, ...] = ()
    gates: Gates | None = None
    choices: dict[str, str] = field(default_factory=dict)


class DocumentResult(PlannerResult, frozen=True, tag="document"):
    """The result of a `write` stage."""

    text: str


class PlanResult(PlannerResult, frozen=True, tag="plan"):
    """The result of a `plan` stage."""

    items: tuple[Item, ...]


class BuildResult(BaseResult, frozen=True, tag="built"):
    """The result of a `build` stage."""

    notes: str = ""  # Passed to later tasks of the same item.
    memory: str = ""  # Passed to all later tasks of the run.
    declared_check_changes: tuple[str, ...] = field(default=(), name="changes_checks")  # Same format as in Item.
    subject: str = ""  # Of the commit message, if the implementer wrote one.


class CheckResult(BaseResult, frozen=True, tag="checked"):
    """The result of a `check` stage, or of a `deliver` stage whose checks failed."""

    passed: bool
    commit: str
    gates: tuple[GateRun, ...] = ()
    passed_gate_count: int = field(default=0, name="reached")  # The number of pipeline steps that passed.
    failure_count: int = field(default=0, name="failures")
    failing: tuple[str, ...] = ()  # Test ids, or descriptions of other failures.
    check_changes: tuple[CheckChange, ...] = field(default=(), name="changes")
    # The diff, split into parts of reviewable size. The `goal` of each part lists its files.
    diff_partitions: tuple[Item, ...] = field(default=(FULL_DIFF_PARTITION,), name="cohorts")


class JudgeResult(BaseResult, frozen=True, tag="judged"):
    """The result of a `judge` stage."""

    verdict: Literal["ship", "fix", "rework"]
    commit: str
    findings: tuple[Finding, ...] = ()  # New findings, and earlier findings that are still open.
    closed_finding_ids: tuple[str, ...] = field(default=(), name="closed")
    evidence: tuple[Evidence, ...] = ()
    choices: dict[str, str] = field(default_factory=dict)
    mutant_results: tuple[MutantResult, ...] = field(default=(), name="trials")
    allowed_change_ids: tuple[str, ...] = field(default=(), name="allowed")  # Ids of CheckChange values.
    rejected_change_ids: tuple[str, ...] = field(default=(), name="refused")


class DiagnosisResult(BaseResult, frozen=True, tag="diagnosis"):
    """The result of a `diagnose` stage."""

    route: str  # The stage at which the next round starts.
    causes: tuple[str, ...]
    retained_work: tuple[str, ...] = field(default=(), name="keep")
    changes: tuple[str, ...] = ()
    examined_evidence: tuple[str, ...] = field(default=(), name="read")


class AnswerResult(BaseResult, frozen=True, tag="answer"):
    """The user's response to an input request. `summary` is the user's free-text comment."""

    approved: bool = True
    answers: tuple[str, ...] = ()  # One for each question, in order.


class MergeResult(BaseResult, frozen=True, tag="merged"):
    """The result of merging a work branch into its parent branch."""

    commit: str  # The new head of the parent branch.


class DeliveryResult(BaseResult, frozen=True, tag="delivered"):
    """The result of delivering a branch, or of a deployment."""

    commit: str
    branch: str = ""
    url: str = ""
    gates: tuple[GateRun, ...] = ()
    # Set if criteria or findings had to be judged again during delivery.
    judge_result: JudgeResult | None = field(default=None, name="judged")
    unobserved_tests: tuple[str, ...] = ()  # Cited as evidence, but absent from this commit's test results.
    filtered_commit: str = ""  # `commit` after the user's filters, commit-msg hook and signing, if they change it.

    @property
    def branch_commit(self) -> str:
        """The id of the delivered commit in the user's repository."""
        return self.filtered_commit or self.commit


class PublicationResult(BaseResult, frozen=True, tag="shipped"):
    """The result of publishing the delivered branch: merge, push, pull request and issues."""

    merge_commit: str = field(default="", name="merged")  # The new head of `target_branch`.
    target_branch: str = field(default="", name="into")
    gates: tuple[GateRun, ...] = ()  # Run on the merge result, if the target branch had moved.
    auto_merge_blockers: tuple[str, ...] = field(default=(), name="held")  # Why an autonomous run did not merge.
    pushed_ref: str = field(default="", name="pushed")  # In the form remote/branch.
    pull_request: str = ""  # The URL.
    issues: dict[str, str] = field(default_factory=dict)  # Issue URLs by finding id.
    error: str = field(default="", name="failed")  # Why the remaining publication steps were not performed.
    modified_tip: str = ""  # The published commit, if the user changed the branch after delivery.


class BlockedResult(BaseResult, frozen=True, tag="blocked"):
    """The task could not produce a result. `summary` is the reason."""


TaskResult = (
    DocumentResult
    | PlanResult
    | BuildResult
    | CheckResult
    | JudgeResult
    | DiagnosisResult
    | AnswerResult
    | MergeResult
    | DeliveryResult
    | PublicationResult
    | BlockedResult
)
