"""Model text in a commit message has no effect on a terminal, git or a forge."""

import subprocess

import pytest

from shipfold.projections import markup
from tests.support.environment import run_git
from tests.support.mock_forge import write_short_workflow
from tests.support.scripted_model import ScriptedModel, build_finish_call, build_write_calls

ACTIVE_FRAGMENTS = [
    "\x1b",
    "\u202e",
    "\u200f",
    "@maintainer",
    "Fixes #7",
    "closes GH-8",
    "resolves https://forge.example/shop/hats/issues/9",
    "[skip ci]",
]


@pytest.mark.parametrize("fragment", ACTIVE_FRAGMENTS)
def test_commit_messages_and_markdown_neutralize_the_same_text(fragment):
    message = markup.neutralize_commit_message(f"Add a {fragment}\n\nIt {fragment}.")
    assert fragment not in message
    assert fragment not in markup.escape_markdown(f"It {fragment}.").replace("\\", "")
    assert markup.neutralize_commit_message(message) == message


def test_ordinary_message_is_unchanged():
    message = "fix(parser): accept naïve dates\n\nThe parser has two modes: strict and lax.\n\n- `a < b` holds"
    assert markup.neutralize_commit_message(message) == message


def test_git_directives_are_disabled():
    message = markup.neutralize_commit_message("fixup! Before\n\n---\ndiff --git a/x b/x\nBREAKING CHANGE: all")
    assert not any(
        line.startswith(("fixup!", "---", "diff -", "BREAKING CHANGE:")) for line in message.split("\n")
    )


async def test_delivered_message_has_no_active_text_and_no_trailer(environment):
    environment.commit_files({"notes.txt": ""})
    summary = (
        " ".join(ACTIVE_FRAGMENTS) + "\n\nSigned-off-by: A <a@example.com>\nCo-autho\0red-by : B <b@example.com>"
    )
    run = await environment.execute_run(
        ScriptedModel("a", overrides={"a#*": [build_write_calls("a"), build_finish_call(summary=summary)]}),
        *write_short_workflow(),
    )
    message = run_git(environment.repo, "log", "-1", "--format=%B", run.delivery.branch)
    assert "a@example.com" in message.replace("\u2060", "")
    assert [fragment for fragment in ACTIVE_FRAGMENTS if fragment in message] == []
    assert subprocess.check_output(["git", "interpret-trailers", "--parse"], input=message, text=True) == ""
