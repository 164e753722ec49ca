"""Converts a transcript to the messages of a model request. The list is append-only, so that prompt caches hit."""

import base64
import json
from collections.abc import Sequence

from shipfold.actors.llm.protocol import Message, ToolSchema
from shipfold.actors.mcp_config import MCP_TOOL_PREFIX
from shipfold.actors.sandbox.command import truncate_middle
from shipfold.bus.blobs import BlobStore
from shipfold.events.journal import AgentMessageSent, ConversationOpened, ModelReplied, ToolResult
from shipfold.projections.state.transcript import Transcript

_BYTES_PER_TOKEN = 2.5  # Lower than typical, so that token counts are overestimated.
_TOOL_SCHEMA_TOKENS = 2500  # Of shipfold's own tools.
_TOOL_RESULTS_PER_WINDOW = 6  # One tool result may use at most 1/6 of the context window.
_PROMPT_MESSAGE_COUNT = 2  # The system prompt and the task prompt.
_EMPTY_CONTENT = "(empty)"  # Providers reject a message without content.


def estimate_input_tokens(transcript: Transcript, tools: Sequence[ToolSchema] = ()) -> int:
    """Return an overestimate of the input tokens of the next request, which offers `tools`."""
    if transcript.context_tokens:
        return transcript.context_tokens + int(transcript.unsent_bytes / _BYTES_PER_TOKEN)
    mcp_bytes = sum(
        len(json.dumps(tool)) for tool in tools if tool["function"]["name"].startswith(MCP_TOOL_PREFIX)
    )
    return _TOOL_SCHEMA_TOKENS + int((transcript.unsent_bytes + mcp_bytes) / _BYTES_PER_TOKEN)


class MessageBuilder:
    """Converts the entries of one task's transcript incrementally."""

    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs
        self._cache_key: tuple[ConversationOpened, str, int, int] | None = None
        self._messages: list[Message] = []
        self._provider_call_ids: dict[str, str] = {}  # By the call's id in the journal.
        self._turn_image_count = 0

    async def build_messages(self, transcript: Transcript, model: str, context_window: int) -> list[Message]:
        """Return `transcript` as messages for `model`, whose `context_window` limits each tool result."""
        initial_prompt = transcript.initial_prompt
        assert initial_prompt
        cache_key = (initial_prompt, model, context_window, transcript.stripped_entry_count)
        if cache_key != self._cache_key:
            self._cache_key = cache_key
            self._messages = [
                {"role": "system", "content": initial_prompt.system_prompt},
                {"role": "user", "content": f"{initial_prompt.prompt}\n\n{initial_prompt.notes}".strip()},
            ]
        for index in range(len(self._messages) - _PROMPT_MESSAGE_COUNT, len(transcript.entries)):
            entry = transcript.entries[index]
            is_stripped = index < transcript.stripped_entry_count
            if isinstance(entry, AgentMessageSent):
                message = {"role": "user", "content": entry.text}
            elif isinstance(entry, ModelReplied):
                message = self._convert_reply(entry, strip_metadata=is_stripped or entry.model != model)
            else:
                message = await self._convert_tool_result(entry, context_window, strip_images=is_stripped)
            self._messages.append(message)
        return list(self._messages)

    def _convert_reply(self, reply: ModelReplied, *, strip_metadata: bool) -> Message:
        """`strip_metadata` omits reasoning, signatures and ids, which only the model that created them accepts."""
        message = reply.message
        if strip_metadata or len(message.get("tool_calls", ())) != len(reply.tool_calls):
            message = _build_portable_message(reply)
        self._turn_image_count = 0
        call_pairs = zip(reply.tool_calls, message.get("tool_calls", ()), strict=True)
        self._provider_call_ids = {call.id: provider_call["id"] for call, provider_call in call_pairs}
        if str(message.get("content") or "").strip():
            return message
        return message | {"content": None if reply.tool_calls else _EMPTY_CONTENT}

    async def _convert_tool_result(
        self, result: ToolResult, context_window: int, *, strip_images: bool
    ) -> Message:
        text = _EMPTY_CONTENT
        if result.text.strip():
            max_characters = int(context_window / _TOOL_RESULTS_PER_WINDOW * _BYTES_PER_TOKEN)
            text = truncate_middle(result.text, max_characters)
        message: Message = {
            "role": "tool",
            "tool_call_id": self._provider_call_ids[result.call_id],
            "content": text,
        }
        if result.images and strip_images:
            message["content"] = f"{text}\n[The images of this result could not be sent to you.]"
        elif result.images:
            image_blocks = [await self._load_image_block(blob_name) for blob_name in result.images]
            # OpenAI's chat format moves a turn's images into one sequence, so the text refers to them by number.
            first_number = self._turn_image_count + 1
            self._turn_image_count += len(image_blocks)
            numbers = ", ".join(map(str, range(first_number, self._turn_image_count + 1)))
            text_block = {"type": "text", "text": f"{text}\n[Image {numbers} of this turn.]"}
            message["content"] = [text_block, *image_blocks]
        return message

    async def _load_image_block(self, blob_name: str) -> dict[str, object]:
        encoded_image = base64.b64encode(await self._blobs.read_blob(blob_name)).decode()
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded_image}"}}


def _build_portable_message(reply: ModelReplied) -> Message:
    """Return the text and tool calls of `reply`, without any provider-specific field."""
    message: Message = {"role": "assistant", "content": reply.message.get("content")}
    if reply.tool_calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in reply.tool_calls
        ]
    return message
