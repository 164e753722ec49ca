"""Parsing of malformed and truncated result streams."""

import pytest

from shipfold.actors.analysis.result_formats import INCOMPLETE_REPORT_ID, parse_results


@pytest.mark.parametrize(
    "data",
    [b'"start"\n', b'"start"\n["a", "passed", ""]\n2\n', b'"start"\n0\n["a", "passed", ""]\n', b"{"],
    ids=["no end", "missing record", "record after end", "malformed"],
)
def test_corrupt_stream_is_a_failure(data):
    assert list(parse_results(".jsonl", data))[-1][:2] == (INCOMPLETE_REPORT_ID, "failed")
