"""Detection of expected-failure marks in test source."""

import pytest

from shipfold.actors.analysis.skip_marks import SKIP_MARK, has_skip_mark


@pytest.mark.parametrize(
    "statement",
    ['test.failing("a", ', 'it.fails("a", ', 'test.fail("a", ', 'test("a", { expectFailure: true }, '],
)
def test_expected_failure_mark_is_found_in_source(statement):
    text = f'{statement}() => {{\n  check();\n}});\ntest("b", () => {{\n  check({{ skip: 2 }});\n}});\n'
    assert len(SKIP_MARK.findall(text)) == 1
    assert (has_skip_mark("a.test.js", text, "a"), has_skip_mark("a.test.js", text, "b")) == (True, False)
