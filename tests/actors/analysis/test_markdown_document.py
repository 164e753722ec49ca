"""Parsing of the Markdown in guides, QA scenarios and specs."""

import pytest

from shipfold.actors.analysis.markdown import MarkdownDocument


@pytest.mark.parametrize(
    "header",
    [
        "# Cart\nPaths: **/cart.py, web/\n\n- Open the cart.",
        "**Paths:** `**/cart.py`, `web/`",
        '\ufeff---\r\npaths: ["**/cart.py", "web/"]\r\n---',
        "---\npaths:\n  - '**/cart.py'\n  - web/\n---",
        "Paths:\n\n* **/cart.py\n* web/",
    ],
)
def test_header_values_are_independent_of_formatting(header):
    document = MarkdownDocument.from_bytes(f"{header}\n\n1. Go.\n".encode())
    assert document.get_header_values("Paths") == ("**/cart.py", "web/")


def test_section_includes_subsections_and_ignores_headings_in_code():
    document = MarkdownDocument("# 2. Handoff notes\n## Data\nRows.\n# Other\n```\n# Tokens\nBlue.\n```\n")
    assert (document.get_section("Hand-off").text, document.get_section("Tokens").text) == ("## Data\nRows.", "")
