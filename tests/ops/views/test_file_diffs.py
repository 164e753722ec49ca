"""Parsing git's diffs for display."""

import pytest

from shipfold.ops.views.file_diffs import parse_file_diffs
from tests.support.environment import run_git


def test_files_have_counts_and_line_numbers_despite_ambiguous_content(environment):
    environment.commit_files({"text": "unchanged\n-- removed\n", "binary": "a\0"})
    environment.commit_files(
        {"text": "unchanged\n++ added\ndiff --git a/x b/x\n", "binary": "b\0", "x b/y": "y\n"}
    )

    binary_file, text_file, nested_file = parse_file_diffs(run_git(environment.repo, "diff", "HEAD~"))

    assert (binary_file.path, binary_file.added_count, binary_file.removed_count) == ("binary", 0, 0)
    assert binary_file.lines[-1].text == "Binary files a/binary and b/binary differ"
    assert (text_file.path, text_file.added_count, text_file.removed_count) == ("text", 2, 1)
    assert text_file.lines == [
        ("@@ -1,2 +1,3 @@", None),
        (" unchanged", 1),
        ("--- removed", None),
        ("+++ added", 2),
        ("+diff --git a/x b/x", 3),
    ]
    assert nested_file.lines[1:] == [("+y", 1)]


@pytest.mark.parametrize("quote_path", ["true", "false"])
def test_paths_are_shown_as_they_are_named(environment, quote_path):
    paths = ["café/日本語.txt", "x b/y z.txt", 'say "é"\t\\.txt', "app/[slug]/page.tsx", "trailing space "]
    environment.commit_files({"old name": "renamed\n"})
    (environment.repo / "old name").unlink()
    environment.commit_files({path: path for path in paths} | {"néw b/name to x": "renamed\n"})

    patch = run_git(environment.repo, "-c", f"core.quotePath={quote_path}", "diff", "HEAD~")

    assert {file.path for file in parse_file_diffs(patch)} == {*paths, "néw b/name to x"}
