"""Runs a judge agent, validates its judgement and builds the result. The model does not choose the verdict."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from shipfold.actors.agent.loop import FinishTool, run_agent
from shipfold.actors.agent.tool_schema import build_choice_fields, define_arguments, get_choices
from shipfold.actors.analysis import file_types
from shipfold.actors.browser.evidence import BrowserEvidence
from shipfold.actors.gates.diff_partitions import find_partition, render_diff
from shipfold.actors.gates.mutation import run_mutant, validate_mutant
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.diff import Diff, read_diff
from shipfold.actors.review.citations import CitationValidator, build_citation_validator
from shipfold.actors.review.judge_browser import open_browser_evidence
from shipfold.actors.review.judgement import Judgement, build_judgement_fields, parse_judgement
from shipfold.actors.review.review_scope import ReviewScope, build_stage_scope
from shipfold.actors.review.verdicts import deduplicate_findings, derive_verdict
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.results import BlockedResult, JudgeResult
from shipfold.events.run import RunStarted
from shipfold.events.value_objects import CheckChange, Finding, Mutant, MutantResult

MAX_LISTED_TESTS = 300
MAX_LISTED_FILES = 100


async def run_judge_stage(context: TaskContext) -> JudgeResult | BlockedResult:
    """Execute a judge stage. It passes without a model call if it has no finding or scenario to check."""
    scope = await build_stage_scope(context)
    if scope.verifies_findings and not scope.findings:
        return JudgeResult("ship", scope.commit, summary="there is no finding to check")
    if context.stage.judge_options.scenario_directory and not scope.has_pending_items:
        return JudgeResult("ship", scope.commit, summary="no QA scenario is pending")
    return await run_judge(context, scope)


async def run_judge(context: TaskContext, scope: ReviewScope) -> JudgeResult | BlockedResult:
    """Run a judge agent on `scope` until it submits a valid judgement or reports that it is blocked."""
    diff = await read_diff(context.store, scope.base, scope.commit)
    validator = await build_citation_validator(context.store, context.bus.blobs, context.run, scope.commit)
    rerun_mutants = await _rerun_mutants(context, diff, scope.findings)
    async with open_browser_evidence(
        context, scope.commit, [criterion.id for criterion in scope.criteria]
    ) as browser:
        session = _ReviewSession(context, scope, diff, validator, browser, rerun_mutants)
        return await run_agent(
            context,
            FinishTool(session.build_argument_type(), session.accept_judgement),
            commit=await _squash_history(context.store, scope, context.run.start_event),
            prompt_variables=await session.build_prompt_variables(),
            build_extra_tools=lambda _: browser.build_tools(),
        )


async def _rerun_mutants(context: TaskContext, diff: Diff, findings: list[Finding]) -> dict[str, MutantResult]:
    """Run the mutants that caused any of `findings` on `diff.commit`, and return the results by finding id."""
    results = {}
    for finding in findings:
        previous_result = context.run.review.mutant_results.get(finding.id)
        if previous_result is None:
            continue
        mutant = previous_result.mutant
        if await validate_mutant(context.store, diff.commit, mutant):
            # The mutated code was rewritten, so the judge decides whether the finding still applies.
            results[finding.id] = MutantResult(mutant, "broken")
        else:
            results[finding.id] = await run_mutant(context, diff, mutant)
    return results


async def _squash_history(store: CommitStore, scope: ReviewScope, start_event: RunStarted) -> str:
    """Return a commit with the tree of `scope.commit` whose ancestry has none of the run's commit messages."""
    head = previous_commit = start_event.base
    for commit, message in ((scope.base, "The earlier work of the run"), (scope.commit, "The work to be judged")):
        if commit != previous_commit:
            head = await store.create_commit(await store.get_tree_id(commit), head, message, start_event.author)
            previous_commit = commit
    return head


@dataclass(frozen=True)
class _ReviewSession:
    """The prompt variables and the `finish` tool of a judge task."""

    context: TaskContext
    scope: ReviewScope
    diff: Diff
    validator: CitationValidator
    browser: BrowserEvidence
    rerun_mutants: dict[str, MutantResult]  # By the id of the open finding that the mutant caused.

    async def build_prompt_variables(self) -> dict[str, Any]:
        """Return the variables of the template `judge.md`."""
        context = self.context
        diff_text = ""
        recently_changed_paths = []
        if self.scope.is_code_review and not context.stage.judge_options.is_black_box:
            diff_text = await render_diff(
                context.store, context.run.start_event.spec, context.task.items, self.diff
            )
            diff_text = diff_text or "Nothing has changed."
            previous_results = self._list_previous_results()
            if previous_results and not self.scope.verifies_findings:
                previous_commit = previous_results[-1].commit
                recently_changed_paths = await context.store.list_changed_paths(previous_commit, self.scope.commit)
        passed_tests = self.validator.list_passed_tests(list(self.diff.entries))
        return {
            "scope": self.scope,
            "browser": self.browser.is_browser_offered,
            "diff": diff_text,
            "recently_changed_paths": recently_changed_paths[:MAX_LISTED_FILES],
            "partition": find_partition(context.task.items),
            "tests": passed_tests[:MAX_LISTED_TESTS],
            "test_count": len(passed_tests),
            "has_per_test_results": self.validator.outcomes is not None,
            "mutants": self._get_mutant_limit(),
            "killed": self._find_mutant_finding_ids("killed"),
            "surviving": self._find_mutant_finding_ids("survived"),
            "resolved_findings": [
                record for record in context.run.review.findings.values() if record.status != "open"
            ],
        }

    def build_argument_type(self) -> type[Any]:
        """Return the struct type for the arguments of `finish`."""
        fields = build_judgement_fields(
            self.scope,
            has_surviving_mutants=bool(self._find_mutant_finding_ids("survived")),
            max_mutants=self._get_mutant_limit(),
        )
        return define_arguments("Submit your judgement.", fields + build_choice_fields(self.context.stage))

    async def accept_judgement(self, arguments: Struct) -> JudgeResult | list[str]:
        """Return the result for the `finish` call with `arguments`, or the errors that the judge must correct."""
        judgement = parse_judgement(arguments)
        stage = self.context.stage
        is_lenient = stage.judge_options.is_lenient
        mutants = list(dict.fromkeys(judgement.mutants))[: self._get_mutant_limit()]
        errors = await self._validate_judgement(judgement, mutants)
        is_passing = derive_verdict(judgement.findings, judgement.evidence, is_lenient=is_lenient) == "ship"
        evidence, screenshot_errors = await self.browser.validate_screenshots(
            judgement.evidence, is_passing=is_passing
        )
        if errors or screenshot_errors:
            return errors + screenshot_errors

        surviving_ids = self._find_mutant_finding_ids("survived")
        harmless_ids = surviving_ids.intersection(judgement.harmless)
        mutant_results = [
            replace(result, status="harmless") if finding_id in harmless_ids else result
            for finding_id, result in self.rerun_mutants.items()
        ]
        mutant_results += [await run_mutant(self.context, self.diff, mutant) for mutant in mutants]
        # The test results determine whether a mutant's finding is closed, unless the judge marks it harmless.
        closed_ids = ({*judgement.closed, *self._find_mutant_finding_ids("killed")} - surviving_ids) | harmless_ids

        decisions = {decision.id: decision for decision in judgement.changes}
        rejected_changes = [change for change in self.scope.changes if not decisions[change.id].allowed]
        new_findings = list(judgement.findings)
        new_findings += [
            _build_rejection_finding(change, decisions[change.id].reason) for change in rejected_changes
        ]
        new_findings += [result.finding for result in mutant_results if result.status == "survived"]
        ignored_ids = self._find_waived_finding_ids() | harmless_ids
        findings = deduplicate_findings(
            [finding for finding in self.scope.findings if finding.id not in closed_ids],
            [finding for finding in new_findings if finding.id not in ignored_ids],
        )
        return JudgeResult(
            verdict=derive_verdict(findings, evidence, is_lenient=is_lenient),
            commit=self.scope.commit,
            findings=findings,
            closed_finding_ids=tuple(sorted(closed_ids)),
            evidence=evidence,
            choices=get_choices(stage, arguments),
            mutant_results=tuple(mutant_results),
            allowed_change_ids=tuple(change.id for change in self.scope.changes if decisions[change.id].allowed),
            rejected_change_ids=tuple(change.id for change in rejected_changes),
            summary=judgement.summary,
        )

    async def _validate_judgement(self, judgement: Judgement, mutants: list[Mutant]) -> list[str]:
        """Return the errors in the evidence, findings and change decisions of `judgement`, and in `mutants`."""
        errors = await self.validator.validate_evidence(self.scope.criteria, judgement.evidence)
        open_ids = {finding.id for finding in self.scope.findings}
        errors += [
            f"{finding_id} is not one of the open findings."
            for finding_id in judgement.closed
            if finding_id not in open_ids
        ]
        errors += [
            f"To block, the finding {finding.title!r} must name an existing file and a line, or a criterion's id."
            for finding in judgement.findings
            if finding.is_blocking and self.scope.is_code_review and not self._has_valid_location(finding)
        ]
        decided_ids = {decision.id for decision in judgement.changes}
        errors += [
            f"`changes` has no entry for the declared change {change.id}."
            for change in self.scope.changes
            if change.id not in decided_ids
        ]
        for mutant in mutants:
            errors += await validate_mutant(self.context.store, self.scope.commit, mutant)
        return errors

    def _has_valid_location(self, finding: Finding) -> bool:
        """Return whether `finding` names a criterion, or a line of an existing or deleted file."""
        has_file = finding.file in self.validator.files or finding.file in self.diff.entries
        return bool(has_file and finding.line) or finding.criterion in self.context.run.criteria

    def _list_previous_results(self) -> list[JudgeResult]:
        """Return the results of this step's earlier rounds on the same work branch."""
        current_task = self.context.task
        return [
            task.result
            for task in self.context.run.tasks.values()
            if task.step == current_task.step
            and task.work_branch == current_task.work_branch
            and isinstance(task.result, JudgeResult)
        ]

    def _get_mutant_limit(self) -> int:
        """Return how many mutants the judge may propose.

        Only one round may propose them: no test suite kills every mutant, so the rounds might never end.
        """
        if not self.scope.is_code_review or self.scope.verifies_findings:
            return 0
        if not any(map(file_types.is_production_code, self.diff.new_texts)):
            return 0
        for judge_result in self._list_previous_results():
            if any(result.status != "broken" for result in judge_result.mutant_results):
                return 0
        return self.context.stage.judge_options.max_mutants

    def _find_mutant_finding_ids(self, status: str) -> set[str]:
        return {finding_id for finding_id, result in self.rerun_mutants.items() if result.status == status}

    def _find_waived_finding_ids(self) -> set[str]:
        """Return the ids of the dismissed and the accepted findings, which cannot be raised again."""
        records = self.context.run.review.findings
        return {finding_id for finding_id, record in records.items() if record.status in ("dismissed", "accepted")}


def _build_rejection_finding(change: CheckChange, reason: str) -> Finding:
    title = f"A change to the checks that the spec does not require: {change.description}"
    return Finding("major", title, reason, change.path)
