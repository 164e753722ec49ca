"""A minimal external agent built on the ACP SDK. Usage: `mock_acp_agent.py URL [--no-load-session]`.

Its model is the MockLlmServer at URL, so a script controls it. Besides `write`, `run` and the MCP server's tools,
the script can call `report_cost`, `raise_error` (a protocol error), `crash` and `hang`.
"""

import asyncio
import json
import os
import sys
import urllib.request
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

import acp
from acp import schema

HISTORY_PATH = Path.home() / "conversation.json"
SESSION_ID = "session-1"


def request_completion(body):
    """Send `body` to the mock model and return its message."""
    request = urllib.request.Request(f"{sys.argv[1]}/chat/completions", json.dumps(body).encode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.loads(response.readline().removeprefix(b"data: "))["choices"][0]["delta"]


def build_text_block(text):
    return schema.TextContentBlock(type="text", text=text)


def build_message_chunk(text):
    return schema.AgentMessageChunk(session_update="agent_message_chunk", content=build_text_block(text))


class MockAgent:
    """Implements the SDK's `Agent` protocol for a single session."""

    def on_connect(self, client):
        self.client = client
        self.prompt_task = None
        self.total_usd = 0

    async def initialize(self, protocol_version, **_):
        capabilities = schema.AgentCapabilities(load_session="--no-load-session" not in sys.argv)
        return acp.InitializeResponse(protocol_version=protocol_version, agent_capabilities=capabilities)

    async def new_session(self, mcp_servers, **_):
        self.messages = [{"role": "system", "content": ""}]
        self.total_usd = 0
        await self.connect_mcp_server(mcp_servers[0])
        return acp.NewSessionResponse(session_id=SESSION_ID)

    async def load_session(self, mcp_servers, **_):
        self.messages = json.loads(HISTORY_PATH.read_text())
        self.total_usd = 0
        await self.connect_mcp_server(mcp_servers[0])
        await self.send_update(build_message_chunk("A replay of an earlier message."))

    async def cancel(self, **_):
        self.prompt_task.cancel()

    async def prompt(self, prompt, **_):
        self.messages.append({"role": "user", "content": prompt[0].text})
        self.prompt_task = asyncio.create_task(self.run_turns())
        await asyncio.wait([self.prompt_task])
        stop_reason = "cancelled" if self.prompt_task.cancelled() else self.prompt_task.result()
        return acp.PromptResponse(stop_reason=stop_reason)

    async def connect_mcp_server(self, config):
        env = os.environ | {variable.name: variable.value for variable in config.env}
        self.mcp_process = await asyncio.create_subprocess_exec(
            config.command, *config.args, env=env, stdin=PIPE, stdout=PIPE, limit=2**24
        )
        await self.send_mcp_request("initialize", protocolVersion="2025-06-18")
        tools = (await self.send_mcp_request("tools/list"))["tools"]
        self.tools = [{"function": {"name": tool["name"], "parameters": tool["inputSchema"]}} for tool in tools]

    async def send_mcp_request(self, method, **params):
        """Return the result of `method`, skipping the responses to requests that were cancelled."""
        request = {"jsonrpc": "2.0", "id": os.urandom(4).hex(), "method": method, "params": params}
        self.mcp_process.stdin.write(json.dumps(request).encode() + b"\n")
        while True:
            response = json.loads(await self.mcp_process.stdout.readline())
            if response["id"] == request["id"]:
                return response["result"]

    async def send_update(self, update):
        await self.client.session_update(session_id=SESSION_ID, update=update)

    async def run_turns(self):
        """Call the model and its tools until it replies with text or its result is accepted."""
        while "The task is over" not in self.messages[-1]["content"]:
            body = {"model": "mock-agent", "messages": self.messages, "tools": self.tools}
            reply = await asyncio.to_thread(request_completion, body)
            self.messages.append(reply)
            HISTORY_PATH.write_text(json.dumps(self.messages))
            if not reply.get("tool_calls"):
                await self.send_update(build_message_chunk(reply["content"]))
                break
            for call in reply["tool_calls"]:
                function = call["function"]
                output = await self.execute_call(call["id"], function["name"], json.loads(function["arguments"]))
                self.messages.append({"role": "tool", "content": output})
        return "end_turn"

    async def execute_call(self, call_id, name, arguments):
        """Return the output of the tool `name`."""
        match name:
            case "crash":
                os._exit(1)
            case "hang":
                await asyncio.Event().wait()
            case "raise_error":
                raise acp.RequestError(arguments["code"], "Injected error", arguments.get("data"))
            case "report_cost":
                self.total_usd += arguments["usd"]
                cost = schema.Cost(amount=self.total_usd, currency="USD")
                await self.send_update(
                    schema.UsageUpdate(session_update="usage_update", used=1, size=2, cost=cost)
                )
                return "Reported."
            case "write" | "run":
                return await self.execute_builtin_call(call_id, name, arguments)
        result = await self.send_mcp_request("tools/call", name=name, arguments=arguments)
        return result["content"][0]["text"]

    async def execute_builtin_call(self, call_id, name, arguments):
        """Execute `write` or `run` after requesting permission, and report its start and end to the client."""
        kind = "edit" if name == "write" else "execute"
        await self.send_update(
            schema.ToolCallStart(
                session_update="tool_call", tool_call_id=call_id, title=name, kind=kind, raw_input=arguments
            )
        )
        options = [
            schema.PermissionOption(option_id=option_kind, name=option_kind, kind=option_kind)
            for option_kind in ("reject_once", "allow_always", "allow_once")
        ]
        permission = await self.client.request_permission(
            session_id=SESSION_ID, tool_call=schema.ToolCallUpdate(tool_call_id=call_id), options=options
        )
        assert permission.outcome.option_id == "allow_once"
        if name == "write":
            Path(arguments["path"]).write_text(arguments["content"])
            output = "Written."
        else:
            process = await asyncio.create_subprocess_shell(
                arguments["command"], stdin=DEVNULL, stdout=PIPE, stderr=STDOUT
            )
            output = (await process.communicate())[0].decode()
        content = [schema.ContentToolCallContent(type="content", content=build_text_block(output))]
        await self.send_update(
            schema.ToolCallProgress(
                session_update="tool_call_update", tool_call_id=call_id, status="completed", content=content
            )
        )
        return output


if __name__ == "__main__":
    print("A banner line, which is not JSON.", flush=True)
    asyncio.run(acp.run_agent(MockAgent()))
