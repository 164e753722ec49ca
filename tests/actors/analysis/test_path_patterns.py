"""Patterns and paths whose names contain glob characters."""

import pytest

from shipfold.actors.analysis.file_types import matches_pattern
from shipfold.actors.analysis.markdown import MarkdownDocument
from shipfold.actors.project_docs.qa_scenarios import matches_any_path
from shipfold.projections.state.reservations import can_patterns_overlap


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["[slug]", "[user-id]", "[...slug]", "[[...slug]]", "(shop)", "{id}", "a b", "é"])
@pytest.mark.parametrize("template", ["app/{}/page.tsx", "app/{}", "app/{}/", "app/{}/**", "**/{}/*.tsx"])
def test_directory_name_matches_itself_and_no_other(name, template):
    pattern = template.format(name)
    for path, expected in ((f"app/{name}/page.tsx", True), ("app/other/page.tsx", False)):
        assert matches_pattern(pattern, path) is expected
        assert matches_any_path((pattern,), [path]) is expected
        assert can_patterns_overlap(pattern, path) is (expected or pattern.startswith("**"))


def test_gitignore_syntax_still_applies():
    assert matches_pattern("test_[ab].py", "tests/test_a.py")
    assert matches_pattern(r"app/\[slug\]/*", "app/[slug]/page.tsx")
    assert not matches_any_path(("app/**", "!app/[slug]/page.tsx"), ["app/[slug]/page.tsx"])


def test_directory_that_starts_with_a_gitignore_operator_matches():
    assert matches_pattern("#notes/", "#notes/a.md")
    assert matches_pattern("!first", "!first/a.md")


def test_header_distinguishes_a_list_from_bracketed_names():
    assert MarkdownDocument("Paths: [locale]/cart/[id]").get_header_values("Paths") == ("[locale]/cart/[id]",)
    assert MarkdownDocument("Paths: [[locale]/a, b/[id]]").get_header_values("Paths") == ("[locale]/a", "b/[id]")
