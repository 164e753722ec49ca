"""Complete runs: no output contains a secret, and the delivered tree is what the agent wrote."""

import json
import random
import re
import shlex
from urllib.parse import quote

import pytest

from shipfold.actors.agent.tools.builtin import (
    BackgroundArguments,
    BuiltinTools,
    ReadArguments,
    RunArguments,
    SearchArguments,
)
from shipfold.events.errors import InvalidInputError
from shipfold.ops import bootstrap, host_state
from shipfold.ops.paths import get_home_directory
from shipfold.ops.queries import run_lookup
from shipfold.ops.runs import user_input
from tests.support.environment import run_git
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import (
    GATE,
    ScriptedModel,
    build_finish_call,
    build_module_source,
    build_spec,
    build_test_source,
    build_write_calls,
)
from tests.support.task_fixture import open_ready_workspace, open_task_context

TOKEN = "q7Zp2Lx9Vb4Nk8Rt3Wm6Yc1H"
MARKER = "Zq7Kx"  # Begins and ends every generated secret, and is unchanged by all encodings.


class RecordingScript(ScriptedModel):
    """Records the body of every model request."""

    def __init__(self, *names, **options):
        super().__init__(*names, **options)
        self.requests = []

    def __call__(self, request):
        self.requests.append(request.body)
        return super().__call__(request)


async def read_all_output(script, run):
    """Return the model requests, every event and gate output, and the files of every commit and snapshot."""
    [store] = (get_home_directory() / "runs" / run.id).glob("store-*.git")
    async with bootstrap.open_bus() as bus:
        messages = [message.data for message in await bus.log.read_messages("shipfold.>")]
        blobs = [await bus.blobs.read_blob(gate.output_blob) for gate in run.gate_runs.values()]
        blobs += [
            await bus.blobs.read_blob(gate.test_results_blob)
            for gate in run.gate_runs.values()
            if gate.test_results_blob
        ]
    assert messages and blobs
    stored = b"\n".join(messages + blobs).decode(errors="replace")
    return json.dumps(script.requests) + stored + read_objects(store)


def read_objects(store):
    objects = run_git(store, "--git-dir=.", "cat-file", "--batch-all-objects", "--batch-check").splitlines()
    blob_ids = [line.split()[0] for line in objects if " blob " in line]
    return run_git(store, "--git-dir=.", "show", *blob_ids)


@pytest.mark.parametrize("seed", range(3))
async def test_random_secrets_reach_no_output_and_change_no_delivered_file(environment, monkeypatch, seed):
    generator = random.Random(seed)
    variable_value, url_password, file_value, gate_password = (
        MARKER + "".join(generator.sample(['"', "'", "\\", "\\n", "/", "&", "%41", "é", " ", "$x"], 8)) + MARKER
        for _ in range(4)
    )
    settings_text = "DATABASE = 'shop_development'\nCACHE = \"cache-primary-01\"\nQUOTED = 'it\"s\\a word'\n"
    project_words = [
        "shop_development",
        "cache-primary-01",
        'it"s\\a word',
        "test_name",
        environment.directory.name,
    ]
    variables = {f"WORD_{index}_PASSWORD": word for index, word in enumerate(project_words)}
    variables |= {"API_SECRET": variable_value, "DATABASE_URL": f"postgres://app:{quote(url_password, '')}@db/app"}
    variables |= {"DEBUG": "1", "NODE_ENV": "test"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    print_script = (
        "import json, os, urllib.parse as url\n"
        "for value in (os.getenv('API_SECRET'), os.getenv('PGPASSWORD', ''), os.getenv('DATABASE_URL')):\n"
        "    print(value, repr(value), json.dumps(value), url.quote(value), url.unquote(value))\n"
        "print(open('.env').read(), 'mode', os.getenv('NODE_ENV'), os.getenv('DEBUG'))\n"
    )
    environment.commit_files({"settings.py": settings_text, "show.py": print_script, ".gitignore": ".env\n"})
    (environment.repo / ".env").write_text(f"MAIL_PASSWORD={json.dumps(file_value, ensure_ascii=False)}\n")

    def build_slice(request):
        if "findings" in request.finish_fields:
            return None
        results = [message["content"] for message in request.body["messages"] if message["role"] == "tool"]
        if request.turn == 1:
            return [
                call_tool("read", path="settings.py"),
                call_tool("run", command="cat settings.py"),
                call_tool("run", command="python show.py; cp .env copy.txt"),
            ]
        if request.turn == 2:
            return [
                call_tool("write", path="by_read.py", content=re.sub(r"(?m)^\d+\t", "", results[0]) + "\n"),
                call_tool("write", path="by_cat.py", content=results[1].rpartition("[exit")[0]),
                *build_write_calls("a"),
            ]
        if "copy.txt cannot be committed" in request.last_message:
            return call_tool("run", command="rm copy.txt")
        return build_finish_call()

    script = RecordingScript("a", overrides={"*/a#1": build_slice})
    grants = ["--set", f"sandbox.env={json.dumps(list(variables))}", "--set", 'sandbox.read=[".env"]']
    gate = f"PGPASSWORD={shlex.quote(gate_password)} python show.py && {GATE}"
    run = await environment.execute_run(script, *grants, gate=gate)

    assert run.state == "delivered", run.stop_event.reason
    expected = {
        "by_read.py": settings_text,
        "by_cat.py": settings_text,
        "a.py": build_module_source("a"),
        "test_a.py": build_test_source("a"),
    }
    changed_paths = run_git(environment.repo, "diff", "--name-only", "main", run.stop_event.branch).split()
    assert {
        path: run_git(environment.repo, "show", f"{run.stop_event.branch}:{path}") + "\n" for path in changed_paths
    } == expected
    output = await read_all_output(script, run)
    assert re.findall(f".{{0,40}}{MARKER}.{{0,40}}", output) == []
    for expected_text in (
        "[redacted:API_SECRET]",
        "[redacted:MAIL_PASSWORD]",
        "mode test 1",
        "cannot be committed",
    ):
        assert expected_text in output


async def test_gate_password_survives_resume_and_its_loss_is_detected(environment):
    environment.commit_files({"README": ""})
    script = RecordingScript("a", overrides={"plan*": lambda request: 401})
    gate = f'export PGPASSWORD={TOKEN}; echo "$PGPASSWORD"; test "${{#PGPASSWORD}}" = {len(TOKEN)} && {GATE}'
    run = await environment.execute_run(script, gate=gate)
    assert run.state == "halted"

    settings_path = host_state.get_run_directory(get_home_directory(), run.id) / host_state.RUN_SETTINGS
    settings = json.loads(settings_path.read_text())
    [name] = settings.pop("command_secrets")
    settings_path.write_text(json.dumps(settings))
    with pytest.raises(InvalidInputError, match=f"command_secrets.{name}"):
        await environment.resume_run()

    script.overrides = {}
    run = await environment.resume_run(
        f"command_secrets.{name}={TOKEN}", f"gates.build=API_TOKEN={TOKEN[::-1]} true"
    )
    assert run.state == "delivered", run.stop_event.reason
    output = await read_all_output(script, run)
    assert TOKEN not in output and TOKEN[::-1] not in output


async def test_secret_in_test_id_spec_and_steer_is_redacted_and_citation_matches(environment, monkeypatch):
    monkeypatch.setenv("API_TOKEN", TOKEN)
    environment.commit_files({"README": ""})
    test_source = (
        "import os, pytest, a\n\n@pytest.mark.parametrize('key', [os.environ['API_TOKEN']])\n"
        "def test_name(key):\n    assert a.name() == 'a'\n"
    )

    class CitingScript(RecordingScript):
        def build_verdict(self, request):
            arguments = json.loads(super().build_verdict(request)["arguments"])
            for evidence in arguments.get("evidence", ()):
                evidence["tests"] = ["test_a::test_name[[redacted:API_TOKEN]]"]
            return build_finish_call(**arguments)

        def build_reply(self, request):
            if "findings" in request.finish_fields or "items" in request.finish_fields or request.turn > 1:
                return super().build_reply(request)
            return [build_write_calls("a")[0], call_tool("write", path="test_a.py", content=test_source)]

    script = CitingScript("a", overrides={"plan*": lambda request: 401})
    grant = 'sandbox.env=["API_TOKEN"]'
    await environment.execute_run(
        script, "--set", grant, gate="python -m pytest", spec_text=f"{build_spec('a')}\nThe key is {TOKEN}.\n"
    )
    async with bootstrap.open_bus() as bus:
        await user_input.steer_run(await run_lookup.load_run(bus, None), f"Use {TOKEN}")
    script.overrides = {}
    run = await environment.resume_run()
    assert run.state == "delivered", run.stop_event.reason
    output = await read_all_output(script, run)
    assert TOKEN not in output and "Use [redacted:API_TOKEN]" in output


async def test_word_written_by_the_model_is_not_redacted_if_it_equals_a_password(environment, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "orchid")
    environment.commit_files({"README": ""})
    script = RecordingScript("a")
    turns = [
        [*build_write_calls("a"), call_tool("write", path="flowers.txt", content="orchid\n")],
        build_finish_call(),
    ]
    script.overrides = {
        "*/a#1": lambda request: None if "findings" in request.finish_fields else turns[request.turn - 1]
    }
    run = await environment.execute_run(script, "--set", 'sandbox.env=["DB_PASSWORD"]')
    assert run_git(environment.repo, "show", f"{run.stop_event.branch}:flowers.txt") == "orchid"
    assert "[redacted" not in json.dumps(script.requests)


async def test_tools_show_no_part_of_a_secret(environment, monkeypatch):
    environment.commit_files({".gitignore": ".env\n"})
    (environment.repo / ".env").write_text(f"API_TOKEN={TOKEN}\n")
    async with (
        open_task_context(environment, "--set", 'sandbox.read=[".env"]') as context,
        open_ready_workspace(context) as workspace,
    ):
        tools = BuiltinTools(context, workspace)
        with pytest.raises(InvalidInputError):
            await tools.read_file(ReadArguments(".env"))
        assert "copy will not be committed" in await tools.run_command(RunArguments("cp .env copy"))
        assert await tools.read_file(ReadArguments("copy")) == "1\tAPI_TOKEN=[redacted:API_TOKEN]"
        assert await tools.search_files(SearchArguments("API_TOKEN=q")) == "No match."
        assert "again will not be committed" in await tools.run_command(
            RunArguments("echo '[redacted:API_TOKEN]' > again")
        )

        command = "head -c 20 .env; until [ -e go ]; do sleep 0.05; done; tail -c +21 .env"
        output = await tools.manage_background_command(BackgroundArguments(command, wait=0))
        while not output.startswith("API_TOKEN"):
            output = await tools.manage_background_command(BackgroundArguments(wait=0.05))
        assert output.startswith("API_TOKEN=[redacted:API_TOKEN]\n")
        workspace.write_file("go", b"")
        assert (await tools.manage_background_command(BackgroundArguments(wait=60))).startswith(
            "[redacted:API_TOKEN]\n[exit status 0"
        )


async def test_output_of_an_external_agent_is_redacted_in_the_log(environment, agent_model, monkeypatch):
    monkeypatch.setenv("API_TOKEN", TOKEN)
    environment.commit_files({"README": ""})
    turns = [
        call_tool("run", command="echo $API_TOKEN"),
        [*build_write_calls("a"), call_tool("write", path="key.txt", content=TOKEN)],
        build_finish_call(),
        call_tool("run", command="rm key.txt"),
        build_finish_call(summary=f"The key is {TOKEN}"),
        build_finish_call(),
    ]
    script = ScriptedModel("a", overrides={"build/a#1": turns})
    run = await environment.execute_run(
        script, "--set", 'sandbox.env=["API_TOKEN"]', "--set", f'models.implementer=["{agent_model}"]'
    )
    assert run.state == "delivered", run.stop_event.reason
    results = [request.last_message for request in environment.model.get_task_requests("build/a#1")]
    assert "key.txt cannot be committed" in results[3] and "arguments contain the value of a secret" in results[5]
    output = await read_all_output(RecordingScript(), run) + run_git(
        environment.repo, "log", "-p", run.stop_event.branch
    )
    assert TOKEN not in output and "[redacted:API_TOKEN]" in output


async def test_token_of_the_embedded_server_is_redacted(environment):
    environment.commit_files({"README": ""})
    async with open_task_context(environment) as context, open_ready_workspace(context) as workspace:
        result = await workspace.run_command(f"echo {context.bus.url}", 60)
    assert "://[redacted:NATS_URL]@" in result.output
