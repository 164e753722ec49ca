"""Withholds deploy credentials from scripts that agents changed, until the user approves those scripts."""

import re

from shipfold.actors.delivery_config import DeployTarget
from shipfold.actors.gates.gate_config import trace_commands
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.diff import read_diff
from shipfold.events.results import AnswerResult, BlockedResult
from shipfold.events.run import UserInputRequested
from shipfold.events.value_objects import Question
from shipfold.projections.state.run import RunState

APPROVAL_ANSWER = "approved"

_INTERPRETER = r"(?:python[\d.]*|node|deno|bun|tsx|ts-node|ruby|perl|php|(?:ba|z|da)?sh|source|exec|env|run)"
# Group 1 is a token in command position, or the first operand of an interpreter.
_EXECUTED_PATH = re.compile(
    rf"""(?:^|[;&|`]|(?<!\w)\(|\b{_INTERPRETER}[ \t]|(?<!\S)\.[ \t])
    (?=[ \t@]*(?:(?:-\S+|\w+=\S*)[ \t]+)*["']?(?:\./)?([\w./@-]+))""",
    re.MULTILINE | re.VERBOSE,
)


async def request_script_approval(
    store: CommitStore, run: RunState, step: str, commit: str, target: DeployTarget
) -> BlockedResult | None:
    """Return a question for the user if `target` would give its credentials to a script that `run` changed.

    Return None if no such script exists, or if the user approved the scripts of `commit` in `step`.
    """
    credential_names = (*target.env, *target.read_paths, *target.write_paths)
    if not credential_names or _is_commit_approved(run, step, commit):
        return None
    diff = await read_diff(store, run.start_event.base, commit)
    commands = [target.command, target.status_command]
    base_scripts, scripts = await trace_commands(store, diff, commands, _EXECUTED_PATH.findall)
    changed_scripts = [
        f"{part} in {path}" if part != "the script" else path
        for (path, part), text in sorted(scripts.items())
        if base_scripts.get((path, part)) != text
    ]
    if not changed_scripts:
        return None
    summary = (
        f"The deploy command runs {', '.join(changed_scripts)}, which this run changed. "
        f"That code would get access to {', '.join(credential_names)}. Review it with `shipfold diff {run.id}`, "
        "then approve it or cancel the run."
    )
    question = Question(f"Run the changed scripts of {commit[:10]} with the credentials?", (APPROVAL_ANSWER,))
    return BlockedResult(summary=summary, questions=(question,))


def _is_commit_approved(run: RunState, step: str, commit: str) -> bool:
    return any(
        isinstance(task.request, UserInputRequested)
        and (task.step, task.request.commit) == (step, commit)
        and isinstance(task.result, AnswerResult)
        and task.result.answers == (APPROVAL_ANSWER,)
        for task in run.tasks.values()
    )
