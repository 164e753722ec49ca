"""A test that is skipped because the sandbox denies a network address halts the run."""

import pytest

from tests.support.mock_site import serve_site
from tests.support.scripted_model import ScriptedModel

PROBING_TEST = """import socket, unittest


class T(unittest.TestCase):
    def test_service(self):
        try:
            socket.create_connection(({host!r}, {port})).close()
        except OSError:
            self.skipTest("no service")
"""


@pytest.mark.parametrize(
    ("host", "setting"), [("localhost", "sandbox.hosts"), ("service.example", "allow_skips_without")]
)
async def test_skip_caused_by_a_denial_halts_before_any_call(environment, host, setting):
    with serve_site({}) as service:
        environment.commit_files({"test_service.py": PROBING_TEST.format(host=host, port=service.server_port)})
        run = await environment.execute_run(ScriptedModel("one"))
        assert (run.state, environment.model.requests) == ("halted", [])
        target = f"localhost:{service.server_port}" if host == "localhost" else host
        assignment = f'{setting}=["{target}"]'
        assert assignment in run.stop_event.reason
        run = await environment.resume_run(assignment)
    assert run.state == "delivered"
    assert ("skipped" in run.baseline.summary) == (setting == "allow_skips_without")
