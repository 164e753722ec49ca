"""Runs that move between hosts that share a NATS server but no disk."""

from contextlib import ExitStack

from shipfold.actors.runtime.run_cache import open_run_log
from shipfold.events import subjects
from shipfold.ops import bootstrap
from tests.support.crash_injection.audit import BUILD_TASK_ID, AppendingModel, create_blocking_model
from tests.support.crash_injection.processes import ForkedCommand, wait_until
from tests.support.environment import run_git
from tests.support.nats_servers import NatsCluster, get_stream_info
from tests.support.prerequisites import require_program


async def test_run_finishes_on_second_host_after_cluster_leader_and_first_host_fail(environment, monkeypatch):
    require_program("openssl")
    script = create_blocking_model(3)
    environment.commit_files({"first.txt": "1\n"})
    environment.commit_files({"second.txt": "2\n"})

    def start_on_host(host_name, *arguments):
        env = {"SHIPFOLD_HOME": str(environment.directory / host_name)}
        return ForkedCommand(environment.directory, *arguments, env=env)

    with NatsCluster(environment.directory / "cluster") as cluster, ExitStack() as stack:
        for name, value in cluster.env.items():
            monkeypatch.setenv(name, value)
        run_arguments = [*environment.prepare_run_arguments(script), "--repo", f"file://{environment.repo}"]
        first_process = stack.enter_context(start_on_host("a", "run", *run_arguments))
        await wait_until(lambda: script.blocked.is_set() or first_process.wait_for_exit(0) is not None)
        assert script.blocked.is_set(), first_process.output
        async with bootstrap.open_bus() as bus:
            stream_info = await get_stream_info(bus)
            assert stream_info["config"]["num_replicas"] == 3
            cluster.kill_server(int(stream_info["cluster"]["leader"][-1]))
            first_process.kill_and_wait()
            second_process = stack.enter_context(start_on_host("b", "resume", "--api-base", environment.model.url))
            assert second_process.wait_for_exit() == 0, second_process.output
            last_entry = await bus.log.find_last_message("shipfold.run.>")
            run_log = open_run_log(bus.log, subjects.parse_run_id(last_entry.subject))
            await run_log.apply_new_events()
        run = run_log.state
        assert [request.turn for request in environment.model.get_task_requests(BUILD_TASK_ID)] == [1, 2, 3, 3, 4]
        assert environment.list_branches() == ["main"]

        run_git(environment.directory, "init", "-q", "unrelated")
        rejected_fetch = start_on_host("c", "fetch", run.id, "--repo", "unrelated")
        assert rejected_fetch.wait_for_exit() == 2
        assert "lacks the commit" in rejected_fetch.output
        for _ in range(2):
            assert start_on_host("c", "fetch", run.id, "--repo", "repo").wait_for_exit() == 0
    assert environment.list_branches() == ["feat/name-things", "main"]
    assert run_git(environment.repo, "rev-parse", "feat/name-things") == run.delivery.commit
    assert run_git(environment.repo, "show", "feat/name-things:one.txt") == "1\n2"
    run_git(environment.repo, "fsck", "--strict")


async def test_delivery_halts_on_wrong_host_and_resumes_on_repository_host(environment):
    script = AppendingModel("one", command_count=1)
    arguments = environment.prepare_run_arguments(script)
    assert ForkedCommand(environment.directory, "run", *arguments, kill_after_appends=1).wait_for_exit() < 0
    async with bootstrap.open_bus() as bus:
        other_host_env = {"SHIPFOLD_HOME": str(environment.directory / "other"), "NATS_URL": bus.url}
        process = ForkedCommand(
            environment.directory, "resume", "--api-base", environment.model.url, env=other_host_env
        )
        assert process.wait_for_exit() == 3
        assert "is on another host" in process.output
    assert (await environment.resume_run()).state == "delivered"
    assert len(script.requests) == 6


async def test_planner_rejects_request_instead_of_creating_missing_repository(environment):
    environment.commit_files({"existing.txt": ""})
    arguments = environment.prepare_run_arguments(AppendingModel("one"))
    assert ForkedCommand(environment.directory, "submit", *arguments).wait_for_exit() == 0
    environment.repo.rename(environment.directory / "on another host")
    async with bootstrap.open_bus() as bus, bus.queues.open_queue("rejections", "shipfold.rejected.*") as queue:
        with ForkedCommand(environment.directory, "actor", "planner"):
            assert b"no planner's host has the repository" in (await queue.receive_message()).data
    assert not environment.repo.exists()
