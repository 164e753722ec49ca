"""Creates pull requests and issues through the user's `gh` or `glab` command and its login."""

import os
import re
import shutil
import subprocess
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
import msgspec

from shipfold.actors.delivery.delivered_branch import BranchTip
from shipfold.actors.delivery.remote_url import resolve_remote_project
from shipfold.actors.git.cli import decode_output
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.errors import HaltError
from shipfold.events.journal import EffectCompleted, EffectIntended
from shipfold.events.limits import FORGE_TIMEOUT_SECONDS, MAX_FORGE_BODY_CHARACTERS
from shipfold.projections import markup
from shipfold.projections.reports import markdown
from shipfold.projections.reports.deferred_issues import list_deferred_issues

_PROGRAM_BY_FORGE = {"github": "gh", "gitlab": "glab"}
_NONINTERACTIVE_VARIABLES = {
    "GH_PROMPT_DISABLED": "1",
    "GH_NO_UPDATE_NOTIFIER": "1",
    "GLAB_CHECK_UPDATE": "false",
    "NO_COLOR": "1",
}
_RECENT_ISSUE_COUNT = 100  # These are searched for an issue that a worker filed just before it crashed.
_MAX_TITLE_CHARACTERS = 200
_MAX_ARGUMENT_BYTES = 120_000  # Linux limits one command-line argument to 128 KiB.


@dataclass(frozen=True)
class ForgeClient:
    """A client for one GitHub or GitLab project. Its methods raise HaltError if `program` fails."""

    program: str  # `gh` or `glab`.
    project: str  # In the form host/owner/name.
    repo: Path

    @property
    def is_github(self) -> bool:
        return self.program == "gh"

    async def check_access(self) -> None:
        """Raise HaltError unless `program` can read `project` with the user's login."""
        try:
            await self.find_pull_request("shipfold-access-check", "")
        except HaltError as error:
            raise HaltError(
                f"cannot access {self.project}: run `{self.program} auth login`, or correct the remote. {error}"
            ) from error

    async def find_pull_request(self, branch: str, commit: str) -> str:
        """Return the URL of an open pull request for `branch`, or of a closed one at `commit`, or else ""."""
        if self.is_github:
            fields = "url,state,headRefOid,isCrossRepository"
            urls = [
                request["url"]
                for request in await self._list_resources(
                    "pr", f"--head={branch}", "--state=all", f"--json={fields}"
                )
                if not request["isCrossRepository"]
                and (request["state"] == "OPEN" or request["headRefOid"] == commit)
            ]
        else:
            urls = [
                request["web_url"]
                for request in await self._list_resources(
                    "mr", f"--source-branch={branch}", "--all", "--output=json"
                )
                if request["source_project_id"] == request["target_project_id"]
                and (request["state"] == "opened" or request["sha"] == commit)
            ]
        return str(urls[0]) if urls else ""

    async def create_pull_request(
        self, branch: str, target_branch: str, title: str, body: str, *, draft: bool
    ) -> str:
        """Create a pull request and return its URL. An empty `target_branch` means the default branch."""
        options = [f"--head={branch}" if self.is_github else f"--source-branch={branch}"]
        if target_branch:
            options.append(f"--base={target_branch}" if self.is_github else f"--target-branch={target_branch}")
        if draft:
            options.append("--draft")
        return await self._create_resource("pr" if self.is_github else "mr", title, body, *options)

    async def get_issue(self, number: str) -> tuple[str, str]:
        """Return the title and body of an issue. Comments are excluded, because anyone can write one."""
        output_option = "--json=title,body" if self.is_github else "--output=json"
        output = await self._run_program("issue", "view", number, output_option)
        issue = msgspec.json.decode(output, type=dict[str, Any])
        return issue["title"], issue.get("body") or issue.get("description") or ""

    async def list_recent_issues(self) -> dict[str, str]:
        """Return the body of each of the most recent issues, by URL."""
        if self.is_github:
            issues = await self._list_resources(
                "issue", "--state=all", f"--limit={_RECENT_ISSUE_COUNT}", "--json=url,body"
            )
            return {issue["url"]: issue["body"] for issue in issues}
        issues = await self._list_resources("issue", "--all", f"--per-page={_RECENT_ISSUE_COUNT}", "--output=json")
        return {issue["web_url"]: issue["description"] or "" for issue in issues}

    async def create_issue(self, title: str, body: str) -> str:
        """Create an issue and return its URL."""
        return await self._create_resource("issue", title, body)

    async def _create_resource(self, resource_type: str, title: str, body: str, *options: str) -> str:
        title = " ".join(markup.neutralize_text(title).split())[:_MAX_TITLE_CHARACTERS]
        arguments = (resource_type, "create", *options, f"--title={title}")
        if self.is_github:
            output = await self._run_program(*arguments, "--body-file=-", input=body)
        else:  # glab accepts the body only as an argument.
            description = body.encode(errors="replace")[:_MAX_ARGUMENT_BYTES].decode(errors="ignore")
            output = await self._run_program(*arguments, f"--description={description}", "--yes")
        urls: list[str] = re.findall(r"https?://\S+", output)
        return urls[-1] if urls else ""

    async def _list_resources(self, resource_type: str, *options: str) -> list[dict[str, Any]]:
        output = await self._run_program(resource_type, "list", *options)
        try:
            return msgspec.json.decode(output, type=list[dict[str, Any]])
        except ValueError as error:
            raise HaltError(
                f"{self.program} {resource_type} list printed no JSON, so it may be too old: {output[:200]}"
            ) from error

    async def _run_program(self, *arguments: str, input: str = "") -> str:
        """Run `program` on `project`, and return its standard output."""
        _require_program(self.program)
        project = self.project if self.is_github else f"https://{self.project}"
        command_name = " ".join([self.program, *arguments[:2]])
        with anyio.move_on_after(FORGE_TIMEOUT_SECONDS):
            process = await anyio.run_process(
                [self.program, *arguments, f"--repo={project}"],
                input=input.encode(errors="replace") or None,
                stdin=None if input else subprocess.DEVNULL,
                cwd=self.repo,
                env=os.environ | _NONINTERACTIVE_VARIABLES,
                check=False,
                start_new_session=True,
            )
            if process.returncode:
                raise HaltError(f"{command_name} failed: {decode_output(process.stderr)}")
            return decode_output(process.stdout)
        raise HaltError(f"{command_name} timed out after {FORGE_TIMEOUT_SECONDS} s")


async def create_forge_client(repo: Path, remote: str, forge_name: str) -> ForgeClient:
    """Return a client for the project of `remote`. By default, `gh` would prefer a remote named `upstream`.

    If `forge_name` is empty, infer it from the host name. Raise HaltError if the forge is unknown or its program
    is not installed.
    """
    host, path = await resolve_remote_project(repo, remote)
    forge_name = forge_name or next((name for name in _PROGRAM_BY_FORGE if name in host), "")
    if not forge_name:
        raise HaltError(f'cannot infer the forge of {host}: set ship.forge = "github" or "gitlab"')
    program = _PROGRAM_BY_FORGE[forge_name]
    _require_program(program)
    return ForgeClient(program, f"{host}/{path}", repo)


async def open_pull_request(context: TaskContext, repo: Path, branch: str, tip: BranchTip) -> str:
    """Return the URL of the pull request for the remote `branch`, after creating it if none exists."""
    run = context.run
    settings = context.host_settings.ship
    if "pr" not in context.transcript.completed_effects:
        client = await create_forge_client(repo, settings.remote, settings.forge)
        await context.append_journal_event(EffectIntended("pr", branch))
        url = await client.find_pull_request(branch, tip.commit)
        if not url:
            preamble = f"{markdown.describe_modified_tip(tip.commit)}\n\n" if tip.is_modified else ""
            report = markdown.render_markdown_report(
                run, max_characters=MAX_FORGE_BODY_CHARACTERS - len(preamble), include_title=False
            )
            url = await client.create_pull_request(
                branch,
                settings.target_branch or run.start_event.base_branch,
                run.start_event.spec.title,
                preamble + report,
                draft=settings.draft or bool(run.accepted_issues),
            )
        await context.append_journal_event(EffectCompleted("pr", url))
    return context.transcript.completed_effects["pr"]


async def file_issues(context: TaskContext, repo: Path) -> AsyncIterator[tuple[str, str]]:
    """Yield the id and URL of each deferred issue of the run, after creating it if the forge lacks it."""
    run = context.run
    settings = context.host_settings.ship
    issues = list_deferred_issues(run)
    if not issues:
        return
    client = await create_forge_client(repo, settings.remote, settings.forge)
    known_urls: dict[str, str] = {}
    for publication in run.publications:
        known_urls |= publication.issues
    known_urls |= context.transcript.completed_effects
    recent_issues = await client.list_recent_issues()
    for issue in issues:
        marker = f"Found by shipfold in the run {run.id}, as {issue.id}."
        url = known_urls.get(issue.id) or next((url for url, body in recent_issues.items() if marker in body), "")
        if not url:
            # The body is a list, because GitLab executes a line that starts with a slash as a quick action.
            body = markup.format_bullet_list(map(markup.escape_markdown, issue.body.split("\n\n")))
            await context.append_journal_event(EffectIntended(issue.id))
            url = await client.create_issue(issue.title, f"{body[:MAX_FORGE_BODY_CHARACTERS]}\n\n{marker}")
            await context.append_journal_event(EffectCompleted(issue.id, url))
        yield issue.id, url


def _require_program(program: str) -> None:
    if not shutil.which(program):
        raise HaltError(f"{program} is not installed, or is not on PATH")
