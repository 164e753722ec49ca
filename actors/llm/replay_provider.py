"""The provider of the model `recorded`, which replays replies from a TOML file by task id and turn number."""

import json
import tomllib
from pathlib import Path

import anyio

from shipfold.actors.llm.protocol import ModelRequest
from shipfold.actors.llm.provider_config import REPLAY_MODEL
from shipfold.events.errors import HaltError
from shipfold.events.journal import ModelReplied, ToolCall
from shipfold.events.limits import MAX_CONTEXT_TOKENS
from shipfold.events.value_objects import Spend


class ReplayProvider:
    """Implements `Provider` with the file in the host setting `recording`. Its calls cost nothing."""

    model = REPLAY_MODEL
    supports_web_search = False

    async def get_context_window(self) -> int:
        return MAX_CONTEXT_TOKENS

    async def estimate_max_cost(self, request: ModelRequest) -> Spend:
        return Spend(call_count=1)

    async def generate_reply(self, request: ModelRequest) -> ModelReplied:
        """Return the recorded reply to `request`. Raises HaltError if there is none."""
        recording_path = request.host_settings.recording
        if not recording_path:
            raise HaltError(f"the model `{REPLAY_MODEL}` has no recording on this host", "--model ID")
        recording = tomllib.loads(Path(recording_path).read_text(encoding="utf-8"))
        replies = [reply for reply in recording["reply"] if reply["task"] == request.task_id]
        if len(replies) < request.turn_number:
            last_message = request.messages[-1]["content"]
            raise HaltError(
                f"the recording has no reply {request.turn_number} for {request.task_id}. "
                f"Last message of the request:\n{last_message[-2000:]}"
            )
        reply = replies[request.turn_number - 1]
        calls = tuple(
            ToolCall(f"call_{request.turn_number}_{index}", call["name"], json.dumps(call["args"]))
            for index, call in enumerate(reply.get("call", ()))
        )
        await anyio.sleep(recording.get("seconds", 0))
        message = {"role": "assistant", "content": reply.get("text")}
        return ModelReplied(self.model, message, Spend(call_count=1), calls)
