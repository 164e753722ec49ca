"""The built-in file and command tools, in a real workspace."""

import re

import pytest

from shipfold.actors import safe_files
from shipfold.actors.agent.tools.builtin import (
    BackgroundArguments,
    BuiltinTools,
    EditArguments,
    ReadArguments,
    RunArguments,
    SearchArguments,
    WriteArguments,
)
from shipfold.events.errors import InvalidInputError
from tests.support.task_fixture import find_processes, open_ready_workspace, open_task_context

SERVER_SOURCE = """
import http.server, os
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
print(server.server_port, flush=True)
server.serve_forever()
"""


async def test_edit_is_exact_and_search_reads_current_files(environment):
    environment.commit_files(
        {"dos.sh": "one\r\ntwo\r\ntwo\r\n", "src/a.py": "def needle(x):\n    pass\n", ".gitignore": "out/"}
    )
    async with open_task_context(environment) as context, open_ready_workspace(context) as workspace:
        tools = BuiltinTools(context, workspace)
        await tools.run_command(RunArguments("chmod +x dos.sh; mkdir out; echo needle | tee out/built src/b.txt"))
        await tools.edit_file(EditArguments("dos.sh", "one\ntwo", "1\n2"))
        assert workspace.read_file("dos.sh") == b"1\r\n2\r\ntwo\r\n"
        await tools.write_file(WriteArguments("dos.sh", "x\nx\n"))
        assert workspace.read_file("dos.sh") == b"x\r\nx\r\n"
        assert (workspace.root / "dos.sh").stat().st_mode & 0o100
        with pytest.raises(InvalidInputError, match="occurs 2 times"):
            await tools.edit_file(EditArguments("dos.sh", "x", "y"))
        with pytest.raises(InvalidInputError, match=r"starts at line 1:\ndef needle\(x\)"):
            await tools.edit_file(EditArguments("src/a.py", "def needle(y):", ""))
        assert (
            await tools.search_files(SearchArguments("nee+dle")) == "src/a.py:1:def needle(x):\nsrc/b.txt:1:needle"
        )
        assert await tools.search_files(SearchArguments("needle", "*.txt")) == "src/b.txt:1:needle"
        with pytest.raises(InvalidInputError):
            await tools.search_files(SearchArguments("("))


async def test_long_output_is_truncated_and_saved_to_file(environment, monkeypatch):
    environment.commit_files({"a": ""})
    async with open_task_context(environment) as context, open_ready_workspace(context) as workspace:
        tools = BuiltinTools(context, workspace)
        output = await tools.run_command(RunArguments("seq 20000"))
        assert output.startswith("1\n2\n")
        assert "\n20000\n[exit status 0" in output
        assert "\n9000\n" not in output
        output_file = re.search(r"output is in (\S+)]", output)[1]
        assert (await tools.read_file(ReadArguments(output_file, 9000, 1))).startswith("9000\t9000\n")
        monkeypatch.setattr(safe_files, "MAX_FILE_BYTES", 10)
        assert "big will not be committed" in await tools.run_command(RunArguments("seq 100 > big"))


@pytest.mark.parametrize("network", ["true", "false"])
async def test_background_server_serves_later_commands_and_stops_with_workspace(environment, network):
    environment.commit_files({"server.py": SERVER_SOURCE, "page": "hello"})
    process_marker = str(environment.directory)
    async with open_task_context(environment, "--set", f"sandbox.network={network}") as context:
        async with open_ready_workspace(context) as workspace:
            tools = BuiltinTools(context, workspace)
            output = await tools.manage_background_command(
                BackgroundArguments(f"setsid python3 server.py {process_marker} & wait", wait=0)
            )
            while not (port_match := re.match(r"\d+", output)):
                assert "still running" in output
                output = await tools.manage_background_command(BackgroundArguments(wait=0.1))
            request_command = (
                f"exec 3<>/dev/tcp/127.0.0.1/{port_match[0]}; printf 'GET /page HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"
            )
            assert "hello" in await tools.run_command(RunArguments(request_command))
            assert (
                await tools.manage_background_command(BackgroundArguments("echo oh; exit 3", "other", wait=60))
                == "oh\n[exit status 3]"
            )
            await tools.manage_background_command(
                BackgroundArguments(f"exec -a {process_marker}-2 sleep 600", "other", wait=0)
            )
            assert (
                await tools.manage_background_command(BackgroundArguments(name="other", stop=True)) == "[stopped]"
            )
            assert find_processes(process_marker)
            assert not find_processes(f"{process_marker}-2")
        assert not find_processes(process_marker)
