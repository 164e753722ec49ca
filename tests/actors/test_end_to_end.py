"""End-to-end runs with a real NATS server, git and gates, and litellm over HTTP to a mock model."""

from tests.support.environment import run_git
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import GATE, ScriptedModel, build_finding, build_finish_call, build_write_calls


async def test_new_repository_gets_a_branch_with_a_commit_per_slice(environment):
    run = await environment.execute_run(ScriptedModel("one", "two", "three", needs={"three": ["one", "two"]}))
    assert run.state == "delivered"
    assert environment.list_branches() == ["feat/name-things"]
    assert run_git(environment.repo, "rev-parse", "feat/name-things") == run.delivery.commit
    assert run_git(environment.repo, "rev-parse", "feat/name-things^{tree}") == run.delivery.gates[-1].tree
    subjects = run_git(environment.repo, "log", "--format=%s", "feat/name-things").splitlines()
    assert subjects[0] == "Add three"
    assert sorted(subjects[1:3]) == ["Add one", "Add two"]
    assert len(subjects) == 4
    run_git(environment.repo, "fsck", "--strict")


async def test_user_checkout_is_not_modified(environment):
    environment.commit_files({"kept.txt": "committed\n", "test_old.py": "", "one.py": "# to be built\n"})
    (environment.repo / "kept.txt").write_text("edited\n")
    original_contents = {file: file.read_bytes() for file in environment.repo.rglob("*") if file.is_file()}
    run = await environment.execute_run(ScriptedModel("one"))
    assert run.state == "delivered"
    assert {file: file.read_bytes() for file in original_contents} == original_contents
    assert run_git(environment.repo, "show", f"{run.delivery.branch}:kept.txt") == "committed"
    assert "uncommitted" in run.start_event.notices[0]
    assert '<file path="one.py">\n# to be built' in environment.model.get_task_requests("build/one#1")[0].prompt


async def test_gate_failure_and_finding_reach_the_implementer(environment):
    overrides = {
        "build/one#1": [build_write_calls("one", "wrong"), build_finish_call()],
        "review/one#1": [build_finish_call(findings=[build_finding("one.py", "The name is unclear")])],
    }
    run = await environment.execute_run(ScriptedModel("one", overrides=overrides))
    assert run.state == "delivered"
    assert "'wrong' != 'one'" in environment.model.get_task_requests("build/one#2")[0].prompt
    assert "The name is unclear" in environment.model.get_task_requests("build/one#3")[0].prompt
    assert [record.status for record in run.review.findings.values()] == ["fixed"]


async def test_success_report_without_changes_is_not_delivered(environment):
    run = await environment.execute_run(
        ScriptedModel("one", overrides={"build/*": [build_finish_call(summary="All done; every test passes.")]}),
        gate="true",
    )
    assert run.state == "halted"
    assert environment.list_branches() == []


async def test_persistent_failure_halts_at_cap_and_retains_merged_work(environment):
    script = ScriptedModel(
        "one", "two", overrides={"build/two*": [build_write_calls("two", "wrong"), build_finish_call()]}
    )
    script.overrides["plan#[23]"] = [build_finish_call(items=script.build_plan_items()[1:])]
    run = await environment.execute_run(script)
    assert (run.state, environment.list_branches()) == ("halted", ["partial/name-things"])
    assert "postmortem reached its cap" in run.stop_event.reason

    script.overrides = {}
    assert (await environment.resume_run(rounds=1)).state == "delivered"
    assert environment.list_branches() == ["feat/name-things"]


async def test_evidence_with_unknown_file_or_test_is_rejected(environment):
    def build_citation(files, tests):
        return build_finish_call(
            findings=[], evidence=[{"criterion": "C1", "met": True, "reason": "x", "files": files, "tests": tests}]
        )

    replies = [
        build_finish_call(findings=[], evidence=[]),
        build_citation(["no.py"], []),
        build_citation(["one.py"], ["test_no"]),
        None,
    ]
    run = await environment.execute_run(ScriptedModel("one", overrides={"verify/*": replies}), gate="pytest -q")
    tool_results = [request.last_message for request in environment.model.get_task_requests("verify/one#1")[1:]]
    assert "exactly one entry" in tool_results[0]
    assert "no file no.py" in tool_results[1]
    assert "no test with the id test_no" in tool_results[2]
    assert run.state == "delivered"


async def test_invalid_plan_is_rejected_before_building(environment):
    cyclic_items = ScriptedModel("one", "two", needs={"one": ["two"], "two": ["one"]}).build_plan_items()
    await environment.execute_run(
        ScriptedModel(
            "one",
            "two",
            overrides={
                "plan#1": [build_finish_call(items=cyclic_items), build_finish_call(items=cyclic_items[:1]), None]
            },
        )
    )
    _, after_cycle, after_missing_item = environment.model.get_task_requests("plan#1")
    assert "form a dependency cycle" in after_cycle.last_message
    assert "No item owns the criterion C2" in after_missing_item.last_message
    assert "which is not an item id" in after_missing_item.last_message


async def test_plan_supplies_missing_criteria_and_gates(environment):
    script = ScriptedModel("one")
    proposal = {"criteria": [{"id": "C1", "text": "one.name() works"}], "gates": {"test": [GATE]}}
    script.overrides["plan#1"] = [build_finish_call(items=script.build_plan_items(), **proposal)]
    run = await environment.execute_run(script, gate=None, spec_text="Write a module that knows its name.")
    assert run.state == "delivered"
    assert run.gates.test == (GATE,)
    assert list(run.criteria) == ["C1"]


async def test_budget_halts_before_the_call_and_resume_raises_it(environment):
    run = await environment.execute_run(ScriptedModel("one"), "--model", "openai/gpt-4.1", "--budget", "0.01")
    assert (run.state, environment.model.requests) == ("halted", [])
    run = await environment.resume_run("budget=5")
    assert run.state == "delivered"
    assert 0 < run.spend.usd < 5
    assert run.spend.call_count == len(environment.model.requests)


async def test_task_ends_at_turn_limit(environment):
    run = await environment.execute_run(
        ScriptedModel(
            "one", overrides={"plan#1": lambda request: call_tool("run", command=f"echo {request.turn}")}
        ),
        "--set",
        "turns=3",
    )
    assert (run.state, len(environment.model.requests)) == ("halted", 3)
    assert "cap of 3 turns" in run.stop_event.reason


async def test_every_turn_and_tool_result_is_journaled(environment):
    run = await environment.execute_run(ScriptedModel("one"))
    assert [event.type for event in await environment.read_events(run.id, "build/one#1")] == [
        *("task.claimed", "conversation.opened", "model.called", "model.replied", "tools.returned"),
        *("model.called", "model.replied", "task.concluded"),
    ]
