"""A run never continues without the host settings that it started with, and a backup of nats/ includes them."""

import shutil

import pytest
from msgspec.structs import replace

from shipfold.actors.runtime.run_cache import append_pending_events, open_run_log
from shipfold.events import codec
from shipfold.events.errors import InvalidInputError
from shipfold.events.run import RunResumed
from shipfold.ops import bootstrap
from shipfold.ops.processes import foreground
from shipfold.ops.queries import run_lookup
from shipfold.ops.runs import run_requirements
from shipfold.ops.settings import config, host_requirements
from tests.support.crash_injection.processes import ForkedCommand
from tests.support.mock_llm import MockLlmServer, serve_in_thread
from tests.support.scripted_model import ScriptedModel

HALT_AT_FIRST_CALL = ("--set", "tokens=1")
RAISE_TOKEN_LIMIT = "tokens=9000000"


@pytest.fixture(autouse=True)
def default_provider(monkeypatch):
    """A mock of the hosted provider. A test fails if it receives a request."""
    requests = []
    with serve_in_thread(MockLlmServer(requests.append)) as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
        yield provider
    assert requests == []


def delete_run_state(environment):
    shutil.rmtree(environment.directory / "home/nats/host/runs")


async def test_backup_of_nats_directory_restores_settings_and_delivery(environment, monkeypatch):
    run = await environment.execute_run(ScriptedModel("a"), *HALT_AT_FIRST_CALL, "--set", "sandbox.network=false")
    assert run.state == "halted"
    shutil.copytree(environment.directory / "home/nats", environment.directory / "restored/nats")
    shutil.rmtree(environment.directory / "home")
    monkeypatch.setenv("SHIPFOLD_HOME", str(environment.directory / "restored"))

    assert bootstrap.create_host().load_settings(run.id).sandbox.is_offline
    resumed_run = await environment.resume_run(RAISE_TOKEN_LIMIT)
    assert resumed_run.state == "delivered"
    assert resumed_run.delivery.branch in environment.list_branches()
    assert environment.model.url.encode() not in b"".join(
        map(codec.encode_event, await environment.read_events(run.id))
    )


async def test_resume_and_fork_fail_until_every_missing_setting_is_supplied(environment):
    run = await environment.execute_run(ScriptedModel("a"), *HALT_AT_FIRST_CALL, "--set", "sandbox.network=false")
    delete_run_state(environment)
    (environment.directory / "user.toml").write_text('api_base = "http://127.0.0.1:9"\nsandbox.network = true\n')

    for command in ("resume", "fork"):
        process = ForkedCommand(environment.directory, command, run.id)
        assert process.wait_for_exit() == 2
        assert "--api-base URL" in process.output and "--set sandbox.network=false" in process.output
    flags = [RAISE_TOKEN_LIMIT, f"api_base={environment.model.url}"]
    with pytest.raises(InvalidInputError, match=r"lacks: sandbox\.network\. "):
        await environment.resume_run(*flags)
    async with bootstrap.open_bus() as bus:
        assert await run_lookup.list_candidate_run_ids(bus) == [run.id]
    assert (await environment.resume_run(*flags, "sandbox.network=false")).state == "delivered"


async def test_resume_fails_while_granted_variable_is_unset(environment, monkeypatch):
    monkeypatch.setenv("TEST_DATABASE", "fixtures")
    await environment.execute_run(
        ScriptedModel("a"), *HALT_AT_FIRST_CALL, "--set", 'sandbox.env=["TEST_DATABASE", "NEVER_SET"]'
    )
    monkeypatch.delenv("TEST_DATABASE")
    with pytest.raises(InvalidInputError, match=r"not set here: \$TEST_DATABASE\. "):
        await environment.resume_run(RAISE_TOKEN_LIMIT)
    monkeypatch.setenv("TEST_DATABASE", "")
    assert (await environment.resume_run(RAISE_TOKEN_LIMIT)).state == "delivered"


async def test_worker_without_settings_halts_run_before_any_model_call(environment):
    run = await environment.execute_run(ScriptedModel("a"), *HALT_AT_FIRST_CALL)
    delete_run_state(environment)
    pool = bootstrap.generate_private_pool_name()
    async with bootstrap.open_bus() as bus:
        history = open_run_log(bus.log, run.id)

        async def resume_without_check():
            await history.append_with_retry(
                lambda _: RunResumed(pool, settings=replace(run.settings, tokens=9_000_000))
            )
            await append_pending_events(history)

        assert await foreground.run_in_foreground(bus, run.id, pool, resume_without_check, False) == 3
        await history.apply_new_events()
    assert "requires host settings that this host lacks: api_base" in history.state.stop_event.reason


async def test_follow_up_run_inherits_settings_or_is_rejected(environment):
    run = await environment.execute_run(ScriptedModel("a"), "--set", "sandbox.network=false")
    follow_up = await environment.execute_run(ScriptedModel("b"), "--from", run.id, *HALT_AT_FIRST_CALL)
    assert bootstrap.create_host().load_settings(follow_up.id).sandbox.is_offline
    delete_run_state(environment)
    with pytest.raises(InvalidInputError, match=r"lacks: sandbox\.network\. "):
        await environment.execute_run(ScriptedModel("b"), "--from", run.id)


async def test_planner_rejects_request_whose_settings_are_on_another_host(environment):
    environment.commit_files({"existing.txt": ""})
    arguments = environment.prepare_run_arguments(ScriptedModel("a"))
    assert ForkedCommand(environment.directory, "submit", *arguments).wait_for_exit() == 0
    delete_run_state(environment)
    async with bootstrap.open_bus() as bus, bus.queues.open_queue("rejections", "shipfold.rejected.*") as queue:
        with ForkedCommand(environment.directory, "actor", "planner"):
            assert b"no planner's host has: api_base" in (await queue.receive_message()).data


@pytest.mark.parametrize("source", ["user file", "environment"])
def test_endpoint_from_user_file_or_environment_is_required(source, environment, monkeypatch):
    if source == "user file":
        monkeypatch.delenv("OPENAI_BASE_URL")
        (environment.directory / "user.toml").write_text('api_base = "http://127.0.0.1:9"\n')
    requirements = host_requirements.describe_defaults(
        bootstrap.create_host().load_settings("r"), {}, ["openai/local-1.5"]
    )
    assert host_requirements.find_missing(requirements, {}, config.load_user_layer()) == ()
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    assert host_requirements.find_missing(requirements, {}, {}) == ('endpoints."openai/local-1.5".api_base',)


def test_host_default_satisfies_grant_only_if_it_contains_every_element():
    requirements = host_requirements.describe_layer({"sandbox": {"env": ["A", "B"]}})
    assert host_requirements.find_missing(requirements, {}, {"sandbox": {"env": ["B", "C", "A"]}}) == ()
    assert host_requirements.find_missing(requirements, {}, {"sandbox": {"env": ["A"]}}) == ("sandbox.env",)


@pytest.mark.parametrize("is_state_lost", [False, True])
async def test_format_1_run_resumes_only_with_its_state_or_explicit_endpoint(
    is_state_lost, environment, monkeypatch
):
    monkeypatch.setattr(run_requirements, "record_at_start", lambda host, start_event, requested: start_event)
    run = await environment.execute_run(ScriptedModel("a"), *HALT_AT_FIRST_CALL)
    assert run.host_settings is None
    directory = environment.directory / "home"
    if not is_state_lost:  # Recreate the directory layout of format 1.
        shutil.copytree(directory / "nats/host/runs", directory / "runs", dirs_exist_ok=True)
        (directory / "host").symlink_to(run.start_event.host)
    else:
        shutil.rmtree(directory / "runs")
    shutil.rmtree(directory / "nats/host")

    flags = [RAISE_TOKEN_LIMIT]
    if is_state_lost:
        with pytest.raises(InvalidInputError, match=r"format 1.*--api-base URL"):
            await environment.resume_run(*flags)
        flags.append(f"api_base={environment.model.url}")
    resumed_run = await environment.resume_run(*flags)
    assert resumed_run.state == "delivered"
    assert "api_base" in resumed_run.host_settings
