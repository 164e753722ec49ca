"""A mock model server on the loopback interface, in OpenAI's chat format. A script computes each reply."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class MockRequest:
    """A model request, as passed to a script."""

    body: dict

    @property
    def prompt(self):
        return self.body["messages"][1]["content"]

    @property
    def task_id(self):
        return re.search(r"^# Your task: (\S+)", self.prompt, re.MULTILINE)[1]

    @property
    def stage(self):
        return re.split("[/#]", self.task_id)[0]

    @property
    def turn(self):
        """The turn number within the conversation, starting at 1."""
        return 1 + sum(message["role"] == "assistant" for message in self.body["messages"])

    @property
    def last_message(self):
        return self.body["messages"][-1]["content"]

    @property
    def finish_fields(self):
        """The schemas of the arguments of the `finish` tool, by name."""
        tools = {tool["function"]["name"]: tool["function"] for tool in self.body["tools"]}
        return tools["finish"]["parameters"]["properties"]


def call_tool(name, /, **arguments):
    """Return a script's reply that calls the tool `name` with `arguments`."""
    return {"name": name, "arguments": json.dumps(arguments)}


def _build_chunks(request, reply):
    """Yield the content, finish and usage chunks for `reply`, which is text, a tool call or a list of calls."""
    delta = {"role": "assistant", "content": None}
    if isinstance(reply, str):
        delta["content"] = reply
    elif reply:
        calls = reply if isinstance(reply, list) else [reply]
        delta["tool_calls"] = [
            {"index": index, "id": f"call_t{request.turn}_{index}", "type": "function", "function": call}
            for index, call in enumerate(calls)
        ]
    finish_reason = "tool_calls" if "tool_calls" in delta else "stop"
    input_tokens = len(json.dumps(request.body)) // 4
    output_tokens = len(json.dumps(delta)) // 4
    usage = {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
    }
    yield {"choices": [{"index": 0, "delta": delta}]}
    yield {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]}
    yield {"choices": [], "usage": usage}


class MockLlmServer(ThreadingHTTPServer):
    """Records each request and calls `script(request)`, which may block, for a reply or an HTTP error status."""

    request_queue_size = 256

    def __init__(self, script, host="127.0.0.1"):
        super().__init__((host, 0), _ChatRequestHandler)
        self.script = script
        self.requests = []
        self.url = f"http://{host}:{self.server_port}/v1"

    def list_task_ids(self):
        return list(dict.fromkeys(request.task_id for request in self.requests))

    def get_task_requests(self, task_id):
        return [request for request in self.requests if request.task_id == task_id]


class QuietRequestHandler(BaseHTTPRequestHandler):
    """A request handler that does not log, and ignores a client that has disconnected."""

    disable_nagle_algorithm = True

    def read_json_body(self):
        return json.loads(self.rfile.read(int(self.headers["Content-Length"])))

    def send_text(self, status, content_type, text, headers):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | {"Content-Type": content_type}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class _ChatRequestHandler(QuietRequestHandler):
    def do_POST(self):
        request = MockRequest(self.read_json_body())
        self.server.requests.append(request)
        reply = self.server.script(request)
        headers = {"Retry-After": "0"}
        if isinstance(reply, int):
            self.send_text(
                reply, "application/json", json.dumps({"error": {"message": f"status {reply}"}}), headers
            )
            return
        envelope = {"id": "reply", "object": "chat.completion.chunk", "created": 1, "model": request.body["model"]}
        events = [*(json.dumps(envelope | chunk) for chunk in _build_chunks(request, reply)), "[DONE]"]
        self.send_text(200, "text/event-stream", "".join(f"data: {event}\n\n" for event in events), headers)


@contextmanager
def serve_in_thread(server):
    """Run `server` in a background thread, and close it on exit."""
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
