"""The review state of a run: the status of each finding, and the latest verdict on each criterion."""

from dataclasses import dataclass, field
from typing import Literal

from shipfold.events.results import JudgeResult
from shipfold.events.value_objects import CheckChange, Evidence, Finding, MutantResult
from shipfold.projections.state.identifiers import StepId, TaskId

type FindingStatus = Literal["open", "fixed", "dismissed", "filed", "accepted"]


@dataclass
class FindingRecord:
    """A finding, with its origin and its current status."""

    finding: Finding
    step: StepId  # The judge step that is responsible for closing it.
    commit: str
    status: FindingStatus
    closed_by: str = ""  # A task id.


@dataclass(frozen=True)
class CriterionVerdict:
    """The evidence that the task `task_id` recorded for one criterion on `commit`."""

    evidence: Evidence
    commit: str
    task_id: TaskId


@dataclass
class ReviewState:
    """The accumulated results of all judge tasks."""

    findings: dict[str, FindingRecord] = field(default_factory=dict)  # By finding id.
    verdicts: dict[str, CriterionVerdict] = field(default_factory=dict)  # By criterion id.
    mutant_results: dict[str, MutantResult] = field(default_factory=dict)  # The latest, by finding id.
    check_changes: dict[str, CheckChange] = field(default_factory=dict)  # By change id.
    allowed_changes: dict[str, TaskId] = field(default_factory=dict)  # The task that allowed each change id.

    def record_judge_result(self, task_id: TaskId, result: JudgeResult, *, is_second_review: bool) -> None:
        """Apply `result`. If `is_second_review`, the findings that it closes are dismissed instead of fixed."""
        for finding_id in result.closed_finding_ids:
            record = self.findings.get(finding_id)
            if record and record.status == "open":
                record.status = "dismissed" if is_second_review else "fixed"
                record.closed_by = task_id
        for finding in result.findings:
            record = self.findings.get(finding.id)
            if record is None or (finding.is_blocking and record.status in ("fixed", "filed")):
                status: FindingStatus = "open" if finding.is_blocking else "filed"
                self.findings[finding.id] = FindingRecord(finding, task_id.step, result.commit, status)
        for evidence in result.evidence:
            if not self._is_unmet_by_peer(evidence.criterion, result.commit, task_id.step):
                self.verdicts[evidence.criterion] = CriterionVerdict(evidence, result.commit, task_id)
        for mutant_result in result.mutant_results:
            self.mutant_results[mutant_result.finding.id] = mutant_result
        for change_id in result.allowed_change_ids:
            self.allowed_changes[change_id] = task_id
        for change_id in result.rejected_change_ids:
            self.check_changes.pop(change_id, None)
            self.allowed_changes.pop(change_id, None)

    def _is_unmet_by_peer(self, criterion_id: str, commit: str, step: StepId) -> bool:
        """Return whether another step of the same stage judged the criterion unmet on `commit`.

        Such a verdict is never overwritten, so a criterion is met only if the judges of a stage are unanimous.
        """
        verdict = self.verdicts.get(criterion_id)
        if not verdict or verdict.evidence.met or verdict.commit != commit:
            return False
        other_step = verdict.task_id.step
        return other_step != step and other_step.stage_name == step.stage_name

    def accept_findings(self, steps: tuple[str, ...]) -> None:
        """Mark the open findings of `steps` as accepted by the user."""
        for record in self.list_open_findings():
            if record.step in steps:
                record.status = "accepted"

    def defer_findings(self, finding_ids: tuple[str, ...]) -> None:
        """Mark the findings as deferred. Delete the verdicts on their criteria, which must be judged again."""
        for finding_id in finding_ids:
            record = self.findings[finding_id]
            record.status = "filed"
            self.verdicts.pop(record.finding.criterion, None)

    def list_open_findings(self) -> list[FindingRecord]:
        return [record for record in self.findings.values() if record.status == "open"]
