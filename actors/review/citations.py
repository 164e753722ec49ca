"""Validates a judge's evidence: the cited files must exist, and the cited tests must have passed."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from shipfold.actors.analysis import file_types
from shipfold.actors.analysis.result_formats import Outcomes, list_tests_with_outcome
from shipfold.actors.analysis.skip_marks import has_skip_mark
from shipfold.actors.analysis.test_ids import find_test_file, strip_test_parameters
from shipfold.actors.gates.gate_results import list_test_runs, load_outcomes
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.diff import read_text
from shipfold.actors.git.grep import find_matching_files
from shipfold.actors.review.required_tests import validate_required_test_citation
from shipfold.bus.blobs import BlobStore
from shipfold.events.value_objects import Criterion, Evidence
from shipfold.projections.state.run import RunState

MAX_SEARCHED_NAME_CHARACTERS = 500
MAX_RANKING_PATHS = 300  # Changed paths that determine the order of the listed tests.


@dataclass(frozen=True)
class CitationValidator:
    """Checks citations against the files and the recorded test results of `commit`."""

    store: CommitStore
    run: RunState
    commit: str
    files: set[str]
    outcomes: Outcomes | None
    has_exit_status_only_run: bool  # Whether a passing test command reported no per-test results.

    @cached_property
    def passed_test_ids(self) -> set[str]:
        """The ids of the passed cases, and the ids without parameters of the tests with no failed case."""
        passed_cases = list_tests_with_outcome(self.outcomes, "passed")
        failed_tests = set(map(strip_test_parameters, list_tests_with_outcome(self.outcomes, "failed")))
        passed_tests = set(map(strip_test_parameters, passed_cases)) - failed_tests
        return passed_tests.union(passed_cases)

    def list_passed_tests(self, changed_paths: list[str]) -> list[str]:
        """Return a line for each passed test, starting with those whose ids mention any of `changed_paths`."""
        stems = {path.rpartition("/")[2].partition(".")[0] or path for path in changed_paths[:MAX_RANKING_PATHS]}
        case_counts = Counter(map(strip_test_parameters, list_tests_with_outcome(self.outcomes, "passed")))
        lines = []
        for test_id in sorted(case_counts, key=lambda test_id: not any(stem in test_id for stem in stems)):
            case_count = case_counts[test_id]
            lines.append(f"{test_id} ({case_count} cases)" if case_count > 1 else test_id)
        return lines

    async def validate_evidence(self, criteria: list[Criterion], evidence: tuple[Evidence, ...]) -> list[str]:
        """Return errors unless `evidence` has one entry for each of `criteria`, with valid citations if met."""
        expected_ids = [criterion.id for criterion in criteria]
        entry_counts = Counter(entry.criterion for entry in evidence)
        errors = [
            f"Give exactly one entry for the criterion {criterion_id}."
            for criterion_id in expected_ids
            if entry_counts[criterion_id] != 1
        ]
        errors += [
            f"{criterion_id} is not one of the criteria that you were given."
            for criterion_id in entry_counts
            if criterion_id not in expected_ids
        ]
        for entry in evidence:
            if entry.met:
                errors += [f"{entry.criterion}: {error}" for error in await self.validate_citations(entry)]
        return errors

    async def validate_citations(self, evidence: Evidence) -> list[str]:
        """Return the reasons why the citations in `evidence` do not show that its criterion is met."""
        if not evidence.files:
            return ["a criterion with no file cited is not met."]
        errors = [f"there is no file {path} in this commit." for path in evidence.files if path not in self.files]
        errors += await validate_required_test_citation(self.store, self.run.gates, self.commit, evidence)
        if not (evidence.tests or evidence.screenshots):
            errors += self._validate_missing_execution(evidence)
        for test_id in evidence.tests:
            if test_id in self.passed_test_ids or await self._is_unreported_test(test_id):
                continue
            if self.outcomes is None:
                errors.append(
                    f"no file of this commit has a test called {test_id}, or it has a skip or expected-failure "
                    "mark. If its title is computed, cite its file."
                )
            else:
                errors.append(f"no test with the id {test_id} passed on this commit.")
        return errors

    def _validate_missing_execution(self, evidence: Evidence) -> list[str]:
        """Return an error if `evidence`, which cites no test and no screenshot, requires either."""
        if evidence.verified_by_inspection:
            if any(scenario.id == evidence.criterion for scenario in self.run.start_event.spec.scenarios):
                return ["a scenario has to be run, not read. Cite the test that runs it, or your screenshot."]
            return []
        is_qa_scenario = evidence.criterion.endswith(".md")  # The judge executes those manually.
        if is_qa_scenario or file_types.has_only_documentation(evidence.files):
            return []
        return [
            "behaviour with no passing test is not met. Cite a test, or set `by_reading` if the criterion is not "
            "behavioural."
        ]

    async def _is_unreported_test(self, test_id: str) -> bool:
        """Return whether `test_id` exists, has no skip mark, and may have run without per-test results."""
        if self.outcomes is None and (test_id in self.files or test_id in self.run.gates.test):
            return not file_types.is_documentation(test_id)
        test_name = re.split(r"::| > |\n", strip_test_parameters(test_id).replace("\0", ""))[-1].strip()
        if " " not in test_name:
            test_name = test_name.rpartition(".")[2]
        if not test_name:
            return False
        paths = await self._find_unskipped_occurrences(test_name)
        if self.outcomes is None:
            return bool(paths)
        # Some runners reported their tests, so this test must be in a file that another runner may have run.
        paths = [path for path in paths if file_types.is_test_code(path) or path.endswith(".rs")]
        if not self.has_exit_status_only_run:
            paths = [path for path in paths if not file_types.has_reporting_runner(path)]
        return bool(paths) and not any(
            find_test_file(reported_id, paths, {}) or strip_test_parameters(reported_id).endswith(test_name)
            for reported_id in self.outcomes
        )

    async def _find_unskipped_occurrences(self, test_name: str) -> list[str]:
        """Return the non-documentation paths that contain `test_name` and do not mark that test as skipped."""
        paths = []
        for path in await find_matching_files(self.store, self.commit, [test_name[:MAX_SEARCHED_NAME_CHARACTERS]]):
            if file_types.is_documentation(path):
                continue
            if not has_skip_mark(path, await read_text(self.store, self.commit, path), test_name):
                paths.append(path)
        return paths


async def build_citation_validator(
    store: CommitStore, blobs: BlobStore, run: RunState, commit: str
) -> CitationValidator:
    """Load the file list and the recorded test results of `commit`."""
    files = set(await store.list_files(commit))
    test_runs = list_test_runs(run, await store.get_tree_id(commit))
    has_exit_status_only_run = any(gate_run.passed and not gate_run.test_results_blob for gate_run in test_runs)
    return CitationValidator(
        store, run, commit, files, await load_outcomes(blobs, test_runs), has_exit_status_only_run
    )


async def list_unobserved_tests(
    store: CommitStore, blobs: BlobStore, run: RunState, commit: str, final_evidence: tuple[Evidence, ...]
) -> tuple[str, ...]:
    """Return the cited tests that no runner reported as passed on `commit`. `final_evidence` is the latest."""
    evidence_by_criterion = {
        criterion_id: verdict.evidence for criterion_id, verdict in run.review.verdicts.items()
    }
    evidence_by_criterion |= {evidence.criterion: evidence for evidence in final_evidence}
    cited_tests = {test_id for evidence in evidence_by_criterion.values() for test_id in evidence.tests}
    validator = await build_citation_validator(store, blobs, run, commit)
    return tuple(sorted(cited_tests - validator.passed_test_ids))


async def list_unproven_criteria(
    store: CommitStore, blobs: BlobStore, run: RunState, commit: str
) -> list[Criterion]:
    """Return the criteria of `run` that have no passing verdict, or whose evidence is outdated on `commit`."""
    validator = await build_citation_validator(store, blobs, run, commit)
    unproven_criteria = []
    for criterion in list(run.criteria.values()):
        verdict = run.review.verdicts.get(criterion.id)
        if verdict and verdict.evidence.met:
            changed_paths = set(await store.list_changed_paths(verdict.commit, commit))
            is_unchanged = changed_paths.isdisjoint(verdict.evidence.files)
            if is_unchanged and not await validator.validate_citations(verdict.evidence):
                continue
        unproven_criteria.append(criterion)
    return unproven_criteria
