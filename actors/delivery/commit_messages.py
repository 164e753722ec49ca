"""Passes commit messages through the user's commit-msg hook, which may reject or modify them."""

import textwrap
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from shipfold.actors.delivery.hooks import find_hook, open_hook_runner
from shipfold.actors.git.branch_names import format_branch_name
from shipfold.actors.git.signing import MessageEditor
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.errors import HaltError
from shipfold.events.results import BuildResult
from shipfold.projections.markup import neutralize_commit_message, strip_control_characters
from shipfold.projections.state.run import RunState

_RUNNER_SCRIPT = Path(__file__).with_name("commit_msg.sh")
_BODY_LINE_WIDTH = 72


@dataclass(frozen=True)
class _HookResult:
    message: str  # As the hook left it.
    error: str  # Empty if the hook accepted the message.


def list_build_subjects(run: RunState) -> list[str]:
    """Return the distinct subjects that the implementers of `run` have written, oldest first."""
    results = (task.result for task in run.tasks.values())
    subjects = (result.subject for result in results if isinstance(result, BuildResult))
    return list(dict.fromkeys(filter(None, subjects)))


def get_squash_subject(run: RunState) -> str:
    """Return the subject of one commit that has all the work of `run`."""
    subjects = list_build_subjects(run)
    return subjects[0] if len(subjects) == 1 else run.start_event.spec.title


async def check_commit_message(context: TaskContext, message: str) -> str:
    """Return the hook's error for `message`, or "" if it accepts the message or this host has no hook."""
    hook = await _find_commit_hook(context)
    if not hook:
        return ""
    async with _open_commit_hook(context, hook) as run_hook:
        return (await run_hook(f"{neutralize_commit_message(message)}\n")).error


async def find_message_editor(context: TaskContext) -> MessageEditor | None:
    """Return a function that passes messages through the hook, or None if there is no hook."""
    hook = await _find_commit_hook(context)
    return partial(_edit_messages, context, hook) if hook else None


async def _find_commit_hook(context: TaskContext) -> Path | None:
    start_event = context.run.start_event
    repo = Path(start_event.repo)
    if not (context.run.settings.commit_hook and start_event.host == context.host.id and repo.is_dir()):
        return None
    return await find_hook(repo, "commit-msg")


async def _edit_messages(context: TaskContext, hook: Path, messages: list[str]) -> list[str]:
    """Return an accepted variant of each of `messages`. Raise HaltError if one has no such variant."""
    accepted_messages = []
    async with _open_commit_hook(context, hook) as run_hook:
        for message in messages:
            errors = []
            for variant in _list_variants(message, list_build_subjects(context.run)):
                result = await run_hook(variant)
                if not result.error:
                    accepted_messages.append(result.message)
                    break
                errors.append(result.error)
            else:
                raise HaltError(
                    f"the commit-msg hook {hook} rejected the message {message.partition('\n')[0]!r}. It ran in "
                    "the sandbox, with the run's grants: add any that it needs, or skip it with "
                    f"`shipfold resume --set commit_hook=false`.\n{errors[0]}"
                )
    return accepted_messages


def _list_variants(message: str, build_subjects: list[str]) -> list[str]:
    """Return `message`, then rewordings of it. No agent can correct a message that shipfold itself wrote."""
    subject, _, body = message.strip().partition("\n")
    subjects = [subject, f"chore: {subject[:1].lower()}{subject[1:]}", *build_subjects[:1]]
    wrapped_body = "\n".join(textwrap.fill(line, _BODY_LINE_WIDTH) for line in body.strip().split("\n"))
    variants = [f"{neutralize_commit_message(f'{candidate}\n\n{wrapped_body}')}\n" for candidate in subjects]
    return list(dict.fromkeys([message, *variants]))


@asynccontextmanager
async def _open_commit_hook(
    context: TaskContext, hook: Path
) -> AsyncIterator[Callable[[str], Awaitable[_HookResult]]]:
    """Yield a function that runs `hook` on a message.

    The checkout is of the base commit, so no file that an agent wrote can affect the verdict or the message.
    """
    start_event = context.run.start_event
    ref = f"refs/heads/{format_branch_name(context.run.settings.branch, start_event)}"
    async with open_hook_runner(context, Path(start_event.repo), hook, start_event.base) as runner:

        async def run_hook(message: str) -> _HookResult:
            error = await runner.run_script(_RUNNER_SCRIPT, [ref], {"message": message.encode(errors="replace")})
            if error:
                return _HookResult(message, error)
            output = runner.read_output_file("message").decode(errors="replace")
            return _HookResult(f"{strip_control_characters(output).strip() or message.strip()}\n", "")

        yield run_hook
