"""End-to-end runs in which slices are built concurrently: ports, path reservations and merges."""

import re
import threading

from tests.support.mock_llm import call_tool
from tests.support.scripted_model import ScriptedModel, build_finish_call, build_write_calls


async def test_concurrent_slices_have_distinct_ports_and_reserved_paths(environment):
    barrier = threading.Barrier(2, timeout=120)
    status = {}

    def make_builder(name, other_name):
        def build_reply(request):
            if request.turn == 1:
                barrier.wait()
                write_free_path, write_reserved_path = (
                    call_tool("write", path=path, content="") for path in (f"{name}.txt", f"{other_name}.py")
                )
                return [
                    *build_write_calls(name),
                    write_free_path,
                    write_reserved_path,
                    call_tool("run", command="echo $PORT $SHIPFOLD_PORTS"),
                ]
            if name == "one":
                status.update(environment.run_cli_json("status"))
            barrier.wait()
            return build_finish_call()

        return build_reply

    overrides = {"build/one#1": make_builder("one", "two"), "build/two#1": make_builder("two", "one")}
    run = await environment.execute_run(
        ScriptedModel("one", "two", "three", needs={"three": ["one"]}, overrides=overrides)
    )
    assert run.state == "delivered"
    first_messages, second_messages = (
        environment.model.get_task_requests(f"build/{name}#1")[1].body["messages"] for name in ("one", "two")
    )
    assert "two.py is reserved by slice/two" in first_messages[-2]["content"]
    ports = [set(re.findall(r"\d{5}", messages[-1]["content"])) for messages in (first_messages, second_messages)]
    assert ports[0]
    assert ports[1]
    assert not ports[0] & ports[1]
    assert "one.txt" in status["reservations"]["slice/one"]["paths"]
    assert status["waits"] == {"slice/three": "one to merge"}
    assert min(ports[0]) in status["reservations"]["build/one#1"]["resources"][0]


async def test_merge_conflict_is_routed_to_the_implementer_with_markers(environment):
    """Two slices can change the same file if the first merges before the second reserves it."""
    first_slice_merged = threading.Event()

    def reply_after_merge(request):
        first_slice_merged.wait(120)
        if request.turn == 1:
            return [*build_write_calls("two"), call_tool("write", path="shared.txt", content="two\n")]
        return None

    overrides = {
        "build/one#1": [
            [*build_write_calls("one"), call_tool("write", path="shared.txt", content="one\n")],
            build_finish_call(),
        ],
        "build/three#1": lambda _: first_slice_merged.set(),
        "build/two#1": reply_after_merge,
        "build/two#2": [
            call_tool("read", path="shared.txt"),
            call_tool("write", path="shared.txt", content="both\n"),
            build_finish_call(),
        ],
    }
    environment.commit_files({"shared.txt": "base\n"})
    run = await environment.execute_run(
        ScriptedModel("one", "two", "three", needs={"three": ["one"]}, overrides=overrides)
    )
    initial_request, after_read, _ = environment.model.get_task_requests("build/two#2")
    assert "conflicts with yours in: shared.txt" in initial_request.prompt
    assert re.search(r"(?s)<<<<<<<.*one.*=======.*two.*>>>>>>>", after_read.last_message)
    assert run.state == "delivered"


async def test_slices_that_fail_only_in_combination_are_not_merged(environment):
    exclusive_test = "import glob, unittest\nclass Alone(unittest.TestCase):\n    def test_it(self):\n"
    exclusive_test += "        self.assertEqual(len(glob.glob('*.own')), 1)\n"
    barrier = threading.Barrier(2, timeout=120)

    def make_builder(name):
        def build_reply(request):
            if request.turn == 1:
                barrier.wait()
                return [
                    *build_write_calls(name),
                    *(
                        call_tool("write", path=path, content=exclusive_test)
                        for path in (f"{name}.own", f"test_{name}_own.py")
                    ),
                ]

        return build_reply

    blocked_replies = [call_tool("blocked", reason="they cannot both hold")]
    overrides = {
        "build/one#1": make_builder("one"),
        "build/two#1": make_builder("two"),
        "build/*": blocked_replies,
        "postmortem*": blocked_replies,
    }
    script = ScriptedModel("one", "two", overrides=overrides)
    script.overrides = {
        "build/*#1": lambda request: overrides[request.task_id](request) or build_finish_call(),
        **overrides,
    }
    run = await environment.execute_run(script)
    assert run.state == "halted"
    assert len(run.merge_tasks) == 1
    assert environment.list_branches() == ["partial/name-things"]
    assert "together they fail" in next(
        request.prompt for request in environment.model.requests if request.task_id.endswith("#2")
    )
