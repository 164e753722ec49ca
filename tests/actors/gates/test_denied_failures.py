"""A gate that fails on the base commit because of a denial halts the run before any model call."""

from tests.support.mock_site import serve_site
from tests.support.scripted_model import ScriptedModel

CONNECTING_TEST = """import socket, unittest


class T(unittest.TestCase):
    def test_service(self):
        socket.create_connection(({host!r}, {port})).close()
"""


async def test_denied_connection_halts_until_it_is_granted(environment):
    with serve_site({}) as service:
        environment.commit_files(
            {"test_service.py": CONNECTING_TEST.format(host="localhost", port=service.server_port)}
        )
        run = await environment.execute_run(ScriptedModel("one"))
        assert (run.state, environment.model.requests) == ("halted", [])
        assignment = f'sandbox.hosts=["localhost:{service.server_port}"]'
        assert assignment in run.stop_event.reason
        run = await environment.resume_run(assignment)
    assert (run.state, run.baseline.failing) == ("delivered", ())


async def test_accepted_denial_starts_from_the_failing_base(environment):
    environment.commit_files({"test_service.py": CONNECTING_TEST.format(host="service.example", port=80)})
    run = await environment.execute_run(ScriptedModel("one"))
    assignment = 'allow_skips_without=["service.example"]'
    assert assignment in run.stop_event.reason
    run = await environment.resume_run(assignment, "tolerate_red_base=true")
    assert (run.state, run.baseline.failing) == ("delivered", ("test_service.T::test_service",))


async def test_hidden_file_halts_until_it_is_granted(environment, tmp_path, monkeypatch):
    data_file = tmp_path / "user/datasets/rows.csv"
    data_file.parent.mkdir(parents=True)
    data_file.write_text("1\n")
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    source = CONNECTING_TEST.replace("socket.create_connection(({host!r}, {port}))", f"open({str(data_file)!r})")
    environment.commit_files({"test_data.py": source})
    run = await environment.execute_run(ScriptedModel("one"))
    assert (run.state, environment.model.requests) == ("halted", [])
    assignment = 'sandbox.read=["~/datasets/rows.csv"]'
    assert assignment in run.stop_event.reason
    assert (await environment.resume_run(assignment)).state == "delivered"
