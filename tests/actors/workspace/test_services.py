"""Tests of `[services]`, with a real Redis."""

import socket
import threading

import psutil
import pytest
from msgspec.structs import replace

from shipfold.actors.gates.gate_results import read_gate_output
from shipfold.actors.gates.runner import open_gate_runner
from shipfold.actors.review.judge_browser import serve_commit
from shipfold.actors.workspace.workspace import open_workspace
from shipfold.events.errors import HaltError, InvalidInputError
from tests.support.mock_llm import call_tool
from tests.support.prerequisites import require_program
from tests.support.scripted_model import GATE, ScriptedModel, build_finish_call, build_write_calls
from tests.support.task_fixture import get_command_output, open_task_context, snapshot_after_command

REDIS_SETTINGS = """
[services.cache]
command = "redis-server --bind 127.0.0.1 --port $PORT"
ready = "redis-cli -p $PORT ping"
port = 26379
env.CACHE_PORT = "$PORT"
"""
INCREMENT_COMMAND = "redis-cli -p $CACHE_PORT incr counter"


@pytest.fixture(autouse=True)
def redis_project(environment):
    require_program("redis-server")
    environment.commit_files({"shipfold.toml": REDIS_SETTINGS})


def open_base_workspace(context):
    return open_workspace(context, context.run.start_event.base)


async def test_four_concurrent_slices_and_their_gates_have_separate_data(environment):
    names = ("one", "two", "three", "four")
    barrier = threading.Barrier(len(names), timeout=120)

    def build_reply(request):
        name = request.task_id.removeprefix("build/").removesuffix("#1")
        if request.turn == 1:
            return [*build_write_calls(name), call_tool("run", command=f"redis-cli -p 26379 rpush names {name}")]
        if request.turn == 2:
            barrier.wait()
            return call_tool("run", command="redis-cli -p $CACHE_PORT lrange names 0 -1")
        return build_finish_call()

    script = ScriptedModel(*names, overrides={"build/*#1": build_reply})
    run = await environment.execute_run(script, gate=f'test "$({INCREMENT_COMMAND})" = 1 && {GATE}')
    assert run.state == "delivered"
    for name in names:
        requests = environment.model.get_task_requests(f"build/{name}#1")
        assert "- cache: at $CACHE_PORT" in requests[0].prompt
        assert requests[2].last_message == f"{name}\n[exit status 0]"


async def test_service_that_exits_halts_before_any_model_call(environment):
    run = await environment.execute_run(
        ScriptedModel("one"), "--set", "services.cache.command=redis-server --port $PORT --no-such-option"
    )
    assert run.state == "halted"
    assert "The service cache exited before it was ready" in run.halt.reason
    assert "Bad directive" in run.halt.reason
    assert not environment.model.requests


async def test_each_gate_has_empty_data_and_services_are_in_the_cache_key(environment):
    async with (
        open_task_context(environment) as context,
        open_gate_runner(context, context.run.start_event.base) as runner,
    ):
        command = f"{INCREMENT_COMMAND} && redis-cli -p $CACHE_PORT save"
        for _ in range(2):
            gate_run = await runner.run_gate("format", command)
            assert await read_gate_output(context.bus.blobs, gate_run) == "1\nOK\n[exit status 0]"
        crashed_run = await runner.run_gate("format", "redis-cli -p $CACHE_PORT shutdown; sleep 0.5; false")
        assert "The service cache has exited" in await read_gate_output(context.bus.blobs, crashed_run)

        assert runner.find_cached_run("format", command)
        services = context.run.settings.services
        services["cache"] = replace(services["cache"], port=26380)
        assert runner.find_cached_run("format", command) is None


@pytest.mark.parametrize("flags", [("--no-sandbox",), ("--set", "sandbox.network=true")])
async def test_instances_on_the_host_loopback_have_distinct_ports_and_are_stopped(environment, flags):
    async with (
        open_task_context(environment, *flags) as context,
        open_base_workspace(context) as first,
        open_base_workspace(context) as second,
    ):
        ports = set()
        for workspace in (first, second):
            assert await workspace.start_services() == ""
            assert await get_command_output(workspace, INCREMENT_COMMAND) == "1"
            ports.add(workspace.services.ports["cache"])
    assert len(ports - {26379}) == 2
    assert not ports & {entry.laddr.port for entry in psutil.net_connections() if entry.status == "LISTEN"}
    assert not list(first.temp_directory.glob("cache-*"))


@pytest.mark.parametrize(
    ("assignments", "expected_message"),
    [
        (
            ["services.cache.ready=echo waiting; exit 1", "services.cache.ready_seconds=0.2"],
            r"(?s)=0\.2.*waiting\n",
        ),
        (["services.cache.command=exit 0", "services.cache.ready=exit 1"], "in the foreground"),
        (["sandbox.network=true", "services.cache.ready=exit 0"], "passes before the service has started"),
        (
            ["sandbox.network=true", "services.cache.command=sleep 9", "services.cache.env.CACHE_PORT='1'"],
            r"on \$PORT",
        ),
        (['sandbox.hosts=["localhost:26379"]'], "forwards localhost:26379 to your own server"),
    ],
)
async def test_unusable_service_halts_with_its_cause(environment, assignments, expected_message):
    flags = [f"--set={assignment}" for assignment in assignments]
    async with open_task_context(environment, *flags) as context, open_base_workspace(context) as workspace:
        with pytest.raises(HaltError, match=expected_message):
            await workspace.start_services()


async def test_error_does_not_suggest_granting_the_users_server_on_the_same_port(environment):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        flags = [f"--set=services.cache.port={listener.getsockname()[1]}", "--set=services.cache.command=exit 1"]
        async with open_task_context(environment, *flags) as context, open_base_workspace(context) as workspace:
            with pytest.raises(HaltError, match="Connection refused") as error_info:
                await workspace.start_services()
    assert "sandbox.hosts" not in str(error_info.value)


async def test_incomplete_service_is_rejected(environment):
    with pytest.raises(InvalidInputError, match=r"services\.queue\.ready is required"):
        await environment.execute_run(ScriptedModel("one"), "--set", "services.queue.command=sleep 9")


async def test_service_that_a_change_breaks_fails_the_gate(environment):
    environment.commit_files({"serve.sh": "redis-server --port $1"})
    flag = "--set=services.cache.command=bash $PROJECT_DIRECTORY/serve.sh $PORT"
    async with open_task_context(environment, flag) as context:
        commit = await snapshot_after_command(context, "echo 'echo broken; exit 3' > serve.sh")
        async with open_gate_runner(context, commit) as runner:
            gate_run = await runner.run_gate("test", "true")
        assert not gate_run.passed
        assert "broken\n[exit status 3]" in await read_gate_output(context.bus.blobs, gate_run)


async def test_exited_service_restarts_and_another_sandbox_reaches_it(environment, backend_flags):
    async with (
        open_task_context(environment, *backend_flags) as context,
        open_base_workspace(context) as workspace,
    ):
        await workspace.start_services()
        await get_command_output(workspace, f"{INCREMENT_COMMAND}; redis-cli -p $CACHE_PORT shutdown; sleep 0.5")
        assert (await get_command_output(workspace, INCREMENT_COMMAND)).endswith("restarted with empty data.]\n1")

        command = f'echo "[$CACHE_PORT]"; source "$SHIPFOLD_SERVICES"; {INCREMENT_COMMAND}'
        async with workspace.start_command(command, read_paths=[environment.repo]) as running_command:
            await running_command.process.wait()
            assert running_command.read_output() == "[]\n2\n"
        assert await workspace.create_snapshot() == ""


async def test_app_for_judges_has_the_services(environment):
    async with open_task_context(environment) as context:
        context.ports = (21000, 21001)
        command = f"{INCREMENT_COMMAND} && redis-server --port $PORT"
        async with (
            serve_commit(context, context.run.start_event.base, command) as app,
            await app.connect_local(26379) as stream,
        ):
            await stream.send(b"GET counter\r\n")
            assert await stream.receive() == b"$1\r\n1\r\n"
