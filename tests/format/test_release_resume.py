"""Runs that a release left unfinished resume to delivery, with a real NATS server, git and sandbox."""

import json
from base64 import b64decode
from collections import defaultdict

import pytest

from shipfold.actors.browser import chromium
from shipfold.events import subjects
from shipfold.ops import bootstrap
from shipfold.ops.paths import get_home_directory
from shipfold.ops.queries import run_lookup
from shipfold.ops.runs import user_input
from tests.format import archive
from tests.format.scenarios import build_scenarios
from tests.support.environment import run_git
from tests.support.mock_site import serve_site
from tests.support.prerequisites import skip_if_unavailable

# A scenario, and the task and type of the last event that was stored.
CRASH_POINTS = [
    ("slices-short", "change#1", "tools.returned"),
    ("slices-full", "review/one/part-1#1", "task.concluded"),
    ("debate", "drafts/second#1", "model.called"),
    ("roadmap", "mend/one#1", "model.replied"),
    ("launch", "market#1", "task.requested"),
    ("launch", "production#1", "person.asked"),
]


def truncate_log(messages, task_id, event_type):
    """Return `messages` up to and including the first event of `event_type` for `task_id`."""
    for index, message in enumerate(messages):
        event = json.loads(message["data"])
        if event["type"] == event_type and task_id in (event.get("task"), message["subject"].split(".")[-1]):
            return messages[: index + 1]
    raise AssertionError(f"the log has no {event_type} for {task_id}")


def get_history_filter(subject):
    _, kind, owner_id, *_ = subject.split(".")
    if kind == "run":
        return subjects.get_run_address(owner_id).subject_filter
    return subjects.get_host_address(owner_id).subject_filter if kind == "host" else subject


def restore_home(contents, run_id):
    """Write the files of SHIPFOLD_HOME in the release's layout."""
    run_directory = get_home_directory() / "runs" / run_id
    run_directory.mkdir(parents=True)
    (get_home_directory() / "host").symlink_to(contents["host_id"])
    for name, text in contents["host_files"].items():
        (run_directory / name).write_text(text)


def restore_repository(environment, contents, status_at_crash):
    """Create the user's repository, with the delivered branch only if it existed at the crash."""
    (environment.directory / "repo.bundle").write_bytes(b64decode(contents["bundle"]))
    run_git(environment.directory, "clone", "-q", "--bare", "repo.bundle", "reference.git")
    run_git(
        environment.directory,
        "clone",
        "-q",
        "--no-local",
        "--single-branch",
        "--branch=main",
        "reference.git",
        "repo",
    )
    run_git(environment.repo, "remote", "remove", "origin")
    if branch := status_at_crash["branch"]:
        run_git(environment.repo, "fetch", "-q", "../reference.git", f"{branch}:{branch}")


async def restore_store(contents, messages):
    """Append `messages` byte for byte, and store the blobs that preceded the next message."""
    crash_time = json.loads(contents["messages"][len(messages)]["data"])["time"]
    versions = defaultdict(int)
    async with bootstrap.open_bus() as bus:
        for blob in contents["blobs"]:
            if blob["stored_at"] <= crash_time:
                await bus.blobs.store_blob(b64decode(blob["data"]), blob["name"])
        for message in messages:
            history = get_history_filter(message["subject"])
            data = message["data"].encode()
            versions[history] = await bus.log.append_message(message["subject"], data, history, versions[history])


def count_recorded_replies(messages):
    counts = defaultdict(int)
    for message in messages:
        if json.loads(message["data"])["type"] == "model.replied":
            counts[message["subject"].split(".")[-1]] += 1
    return counts


@pytest.mark.parametrize(("scenario_name", "task_id", "event_type"), CRASH_POINTS)
async def test_unfinished_run_resumes_to_the_tree_of_the_release(environment, scenario_name, task_id, event_type):
    skip_if_unavailable("needs Chromium" if scenario_name == "launch" and not chromium.find_chromium() else "")
    with serve_site({"/": "<h1>Live</h1>"}) as web_site:
        environment.model.script = build_scenarios(web_site.url)[scenario_name].model
        replacements = {
            archive.NEUTRAL_DIRECTORY: str(environment.directory),
            archive.NEUTRAL_MODEL_URL: environment.model.url,
            archive.NEUTRAL_SITE_URL: web_site.url,
        }
        contents = archive.load_archive(scenario_name, replacements)
        messages = truncate_log(contents["messages"], task_id, event_type)
        status_at_crash = contents["statuses"][len(archive.select_run_messages(messages)) - 1]
        restore_home(contents, status_at_crash["run"])
        restore_repository(environment, contents, status_at_crash)
        await restore_store(contents, messages)

        run = await environment.resume_run()
        if scenario_name == "launch":
            assert [request.task_id for request in run.input_requests] == ["production#1"], run.stop_event.reason
            async with bootstrap.open_bus() as bus:
                await user_input.submit_approval(await run_lookup.load_run(bus, run.id))
            run = await environment.resume_run()
            assert run.deployment_url == f"{web_site.url}/?production"

    assert run.state == "delivered", run.stop_event.reason
    expected = contents["statuses"][-1]
    expected_tree = run_git(environment.directory / "reference.git", "rev-parse", f"{expected['commit']}^{{tree}}")
    assert run_git(environment.repo, "rev-parse", f"{expected['branch']}^{{tree}}") == expected_tree
    reply_counts = count_recorded_replies(messages)
    assert [
        request.task_id for request in environment.model.requests if request.turn <= reply_counts[request.task_id]
    ] == []
