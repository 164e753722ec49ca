"""`shipfold watch` on a terminal."""

import os

from tests.support.pseudo_terminal import run_cli_on_terminal
from tests.support.scripted_model import ScriptedModel, build_finish_call, build_write_calls


def capture_watch_output(environment, **variables):
    inherited_variables = {name: value for name, value in os.environ.items() if name != "CI"}
    env = inherited_variables | {"TERM": "xterm"} | variables
    exit_status, output = run_cli_on_terminal(environment, "watch", env=env)
    assert exit_status == 0
    return output


async def test_watch_shows_live_display_on_terminal_and_plain_lines_in_ci(environment):
    replies = [build_write_calls("one"), build_finish_call(summary="[b]x\x1b]0;title\x07")]
    await environment.execute_run(ScriptedModel("one", overrides={"build/*": replies}))

    live_output = capture_watch_output(environment)
    assert "━" in live_output
    assert "1 of 1 criteria met" in live_output
    assert "[b]x" in live_output
    assert "\x1b]" not in live_output

    ci_output = capture_watch_output(environment, CI="true")
    assert "merge/one#1: merged as" in ci_output
    assert "\x1b" not in ci_output
    assert "━" not in ci_output
