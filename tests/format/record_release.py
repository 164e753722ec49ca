"""Records the archives in `releases/`. The installed `shipfold` must be the release that `archive.RELEASE` names.

    RELEASE_VENV/bin/python -m tests.format.record_release [SCENARIO...]

Its imports from `shipfold` are therefore the release's API, and must not follow renames in this version.
The archives are the reference for later versions: never record them again to make a test pass.
"""

import dataclasses
import getpass
import hashlib
import json
import lzma
import os
import re
import socket
import sys
import tempfile
from base64 import b64encode
from pathlib import Path

import anyio
import msgspec

from shipfold.events import codec, subjects
from shipfold.events.errors import Halt
from shipfold.events.run import RunEvent
from shipfold.ops import home
from shipfold.projections import fold
from shipfold.projections.expressions import as_items, entries, evaluate, render, scope
from shipfold.projections.outline import split
from shipfold.projections.status import status
from tests.format import archive
from tests.format.scenarios import GATE, build_scenarios
from tests.support.environment import Environment, run_git
from tests.support.mock_llm import MockLlmServer, serve_in_thread
from tests.support.mock_site import serve_site

ENGINE = archive.TemplateEngine(render, evaluate, entries, as_items, Halt)


def run_to_delivery(environment, scenario):
    environment.commit_files({"README.md": "# Names\n"} | scenario.files)
    flags = [
        *environment.prepare_run_arguments(scenario.model, GATE, scenario.spec),
        "--workflow",
        scenario.workflow,
    ]
    flags += [f"--set={setting}" for setting in scenario.settings]
    process = environment.run_cli("run", *flags, "--json")
    while (run_status := json.loads(process.stdout))["state"] == "waiting":
        command = ["answer", "--recommended"] if run_status["asked"][0].get("questions") else ["approve"]
        process = environment.run_cli(*command, run_status["run"], "--json")
    assert run_status["state"] == "delivered", process.stderr
    return run_status["run"]


async def export_store():
    async with home.open_bus() as bus:
        stored_messages = await bus.log.read(subjects.EVERYTHING)
        messages = [{"subject": stored.subject, "data": stored.data.decode()} for stored in stored_messages]
        blobs = [(blob, await bus.blobs.get(blob.name)) for blob in await bus.blobs.inventory()]
    return messages, blobs


def list_attribute_paths(path, value, visited):
    """Yield an expression for each public attribute below `value`, once for each type and attribute."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from list_attribute_paths(f"{path}[{key!r}]", member, visited)
    elif isinstance(value, list | tuple):
        for index, member in enumerate(value):
            yield from list_attribute_paths(f"{path}[{index}]", member, visited)
    elif isinstance(value, msgspec.Struct) or dataclasses.is_dataclass(value):
        if type(value) not in visited:
            visited.add(type(value))
            yield path
        for name in dir(value):
            if name.startswith("_"):
                continue
            member = getattr(value, name)
            if (type(value), name, bool(member)) not in visited:
                visited.add((type(value), name, bool(member)))
                yield f"{path}.{name}"
            yield from list_attribute_paths(f"{path}.{name}", member, visited)


def compute_expectations(messages):
    """Return the release's statuses and template values for the run in `messages`."""
    run_messages = archive.select_run_messages(messages)
    events = [codec.decode(message["data"].encode(), RunEvent) for message in run_messages]
    stored_events = [json.loads(message["data"]) for message in run_messages]
    sources = list(archive.list_sources(stored_events[0]["workflow"]["stages"]))
    statuses = []
    evaluations = []
    for event_count in range(1, len(events) + 1):
        run = fold.fold(events[:event_count])
        statuses.append(json.loads(msgspec.json.encode(status(run))))
        # The steps that the previous and the next event name are those that the engine evaluates in this state.
        adjacent_events = stored_events[event_count - 1 : event_count + 1]
        steps = {event.get("task") or event.get("step") or "" for event in adjacent_events}
        targets = {split(step) for step in steps if step}
        if event_count == len(events):
            targets = {split(step) for step in run.steps} | {(stage_name, ()) for stage_name, _, _ in sources}
        for stage_name, item_ids in sorted(targets):
            for source_index, (owner, key, source) in enumerate(sources):
                if owner == stage_name:
                    expected = archive.evaluate_source(ENGINE, run, stage_name, item_ids, key, source)
                    evaluations.append([event_count, item_ids, source_index, expected])

    attributes = []
    visited = set()
    for stage_name, item_ids in map(split, reversed(run.steps)):
        if stage_name not in run.outline.stages:
            continue
        for name, value in scope(run, stage_name, item_ids).items():
            paths = list(list_attribute_paths(name, value, visited))
            if name not in visited:
                visited.add(name)
                paths.append(name)
            for path in paths:
                source = "{{ " + path + " }}"
                attributes.append([stage_name, item_ids, source, render(run, stage_name, item_ids, source)])
    return {"statuses": statuses, "evaluations": evaluations, "attributes": attributes}


def record_scenario(name, scenario, environment, site_url):
    run_id = run_to_delivery(environment, scenario)
    messages, blobs = anyio.run(export_store)
    run_git(environment.repo, "bundle", "create", "-q", "../repo.bundle", "--branches")
    replacements = {
        str(environment.directory): archive.NEUTRAL_DIRECTORY,
        sys.base_prefix: "/python",
        environment.model.url: archive.NEUTRAL_MODEL_URL,
        site_url: archive.NEUTRAL_SITE_URL,
        f'"{socket.gethostname()}:': '"host:',
    }
    local_names = "|".join(map(re.escape, (socket.gethostname(), getpass.getuser())))
    local_paths = "|".join(map(re.escape, (sys.prefix, str(Path.home()), tempfile.gettempdir())))
    local_pattern = re.compile(rf'(?:{local_paths})/|"(?:{local_names})[":@]')

    def replace_local_names(text):
        for local, neutral in replacements.items():
            text = text.replace(local, neutral)
        match = local_pattern.search(text)
        assert not match, text[max(0, match.start() - 200) : match.end() + 200]
        return text

    stored_blobs = []
    for blob, data in blobs:
        neutral_data = replace_local_names(data.decode("latin-1")).encode("latin-1")
        if neutral_data != data:
            assert blob.name == hashlib.sha256(data).hexdigest(), f"blob {blob.name} is not command output"
            replacements[blob.name] = hashlib.sha256(neutral_data).hexdigest()
        blob_name = replacements.get(blob.name, blob.name)
        stored_blobs.append(
            {"name": blob_name, "data": b64encode(neutral_data).decode(), "stored_at": blob.stored}
        )
    messages = [message | {"data": replace_local_names(message["data"])} for message in messages]
    host_files = (home.home() / "runs" / run_id).glob("*.json")
    contents = {
        "messages": messages,
        "blobs": stored_blobs,
        "host_id": os.readlink(home.home() / "host"),
        "host_files": {path.name: replace_local_names(path.read_text()) for path in host_files},
        "bundle": b64encode((environment.directory / "repo.bundle").read_bytes()).decode(),
    }
    contents |= compute_expectations(messages)
    archive.get_archive_path(name).write_bytes(lzma.compress(json.dumps(contents).encode()))


def main():
    with serve_site({"/": "<h1>Live</h1>"}) as web_site:
        scenarios = build_scenarios(web_site.url)
        for name in sys.argv[1:] or scenarios:
            with tempfile.TemporaryDirectory() as directory, serve_in_thread(MockLlmServer(None)) as model:
                Path(directory, "gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
                os.environ["GIT_CONFIG_GLOBAL"] = f"{directory}/gitconfig"
                os.environ["SHIPFOLD_HOME"] = f"{directory}/home"
                os.environ["SHIPFOLD_CONFIG"] = f"{directory}/user.toml"
                record_scenario(name, scenarios[name], Environment(Path(directory), model), web_site.url)


if __name__ == "__main__":
    main()
