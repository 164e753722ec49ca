"""Tests that are required in addition to the criteria: planned tests, and live tests for mocked dependencies.

The verifier receives each as a criterion, so it is met only with a citation that shipfold has validated.
"""

import re

from shipfold.actors.analysis import file_types
from shipfold.actors.analysis.plan_validation import PLANNED_TEST_ENTRY, PLANNED_TEST_ID
from shipfold.actors.analysis.test_ids import get_test_name, strip_test_parameters
from shipfold.actors.analysis.test_parser import parse_test_file
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.diff import Diff, read_text
from shipfold.events.settings import Gates
from shipfold.events.value_objects import Criterion, Evidence, Item

LIVE_CRITERION_PREFIX = "live/"
_LIVE_TEST_INSTRUCTIONS = (
    "Each external dependency that this file mocks, such as a database, a service or the clock, also has a live "
    "test, which uses the real dependency. Cite those tests. Set `by_reading` only if the file mocks nothing "
    "outside the project, or if the gates cannot reach the real dependency and a live test exists for manual runs."
)
_MOCK_CALL = re.compile(
    r"\b(?:\w*[mM]ock\w*|spyOn|stub\w*|nock|sinon|respx|setupServer|useFakeTimers|freeze_time)\s*[.(]"
    r"|(?<![\w.])(?<!\. )patch\s*[.(]|monkeypatch\s*\.\s*setattr"
)


def list_planned_test_criteria(item: Item) -> list[Criterion]:
    """Return a criterion for each entry in `item.tests` that has an id."""
    matches = filter(None, map(PLANNED_TEST_ENTRY.match, item.tests))
    return [Criterion(f"{item.id}/{match[1]}", f"{match[2]} (The plan requires this test.)") for match in matches]


def list_live_test_criteria(diff: Diff) -> list[Criterion]:
    """Return a criterion for each test file to which `diff` adds a mock."""
    return [
        Criterion(LIVE_CRITERION_PREFIX + path, _LIVE_TEST_INSTRUCTIONS)
        for path, source in diff.new_texts.items()
        if file_types.is_test_code(path)
        and len(_MOCK_CALL.findall(source)) > len(_MOCK_CALL.findall(diff.old_texts.get(path, "")))
    ]


async def validate_required_test_citation(
    store: CommitStore, gates: Gates, commit: str, evidence: Evidence
) -> list[str]:
    """Return an error if `evidence` cites no test for a planned test, or only mocked tests for a live test."""
    if match := re.fullmatch(rf"[^/]+/({PLANNED_TEST_ID})", evidence.criterion):
        is_deferred = match[1].startswith("E2E") and gates.scoped  # Only the full gates run end-to-end tests.
        return [] if evidence.tests or is_deferred else ["a planned test is met only if you cite it in `tests`."]
    if not (evidence.criterion.startswith(LIVE_CRITERION_PREFIX) and evidence.tests):
        return []
    path = evidence.criterion.removeprefix(LIVE_CRITERION_PREFIX)
    parsed_file = parse_test_file(path, await read_text(store, commit, path))
    definitions = parsed_file.definitions if parsed_file else []
    mocked_test_names = {
        definition.name
        for definition in definitions
        if any(_MOCK_CALL.search(str(statement)) for statement in definition.statements)
    }
    cited_names = {get_test_name(strip_test_parameters(test_id)) for test_id in evidence.tests}
    if cited_names <= mocked_test_names:
        return ["each test that you cite uses a mock, so none is a live test."]
    return []
