"""The structured data that the status projection derives from a halt."""

import pytest

from shipfold.events.run import HaltRequested
from shipfold.projections.reports.status import get_suggested_limits
from tests.support.decider import DeciderHarness
from tests.support.environment import PLAIN_WORKFLOW


@pytest.mark.parametrize(
    ("resume_flags", "expected"),
    [
        ("--rounds 2", {"rounds": "2"}),
        ("--budget 2e+06", {"budget": "2e+06"}),
        ("--set tokens=2000 --set hours=0.5", {"tokens": "2000", "hours": "0.5"}),
        ("--set deploy.hours=3", {}),
        ('--gate "budget 5"', {}),
        ("", {}),
    ],
)
def test_suggested_limits_are_parsed_from_stored_resume_flags(resume_flags, expected):
    harness = DeciderHarness(PLAIN_WORKFLOW.read_text())
    assert get_suggested_limits(harness.run) == {}
    harness.append_event(HaltRequested("limit reached", resume_flags))
    assert get_suggested_limits(harness.run) == expected
