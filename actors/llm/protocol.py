"""The interface between the turn loop and a model provider: requests, errors and the `Provider` protocol."""

from dataclasses import dataclass
from typing import Any, Protocol

from shipfold.actors.host_config import HostSettings
from shipfold.events.errors import HaltError, ShipfoldError, TransientError
from shipfold.events.journal import ModelReplied
from shipfold.events.value_objects import Spend

type Message = dict[str, Any]  # In OpenAI's chat format.
type ToolSchema = dict[str, Any]  # A function definition in OpenAI's chat format.


@dataclass(frozen=True)
class ModelRequest:
    """The input of one model call."""

    effort: str
    run_id: str
    task_id: str
    turn_number: int  # Starts at 1.
    messages: list[Message]
    tools: list[ToolSchema]
    input_tokens: int  # An overestimate.
    host_settings: HostSettings
    is_web_search: bool = False  # The provider answers with its own search tool instead of `tools`.


def sanitize_error_text(text: str) -> str:
    """Return `text` as one line without control characters, since server errors are printed to the terminal."""
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    return " ".join(printable_text.split())


class ContextOverflowError(ShipfoldError):
    """The conversation exceeds the model's context window."""


class RequestRejectedError(HaltError):
    """The provider rejected the request as invalid. The cause may be an earlier message in it."""


class TransientModelError(TransientError):
    """A model call returned no complete reply, and a retry may succeed."""

    def __init__(
        self, reason: str, *, is_billed: bool, retry_after_seconds: float | None = None, is_reachable: bool = True
    ) -> None:
        super().__init__(reason, retry_after_seconds)
        self.is_billed = is_billed
        self.is_reachable = is_reachable


class Provider(Protocol):
    """A client for one model at one endpoint."""

    model: str
    supports_web_search: bool

    async def get_context_window(self) -> int:
        """Return the size of the context window in tokens, including the reply."""

    async def estimate_max_cost(self, request: ModelRequest) -> Spend:
        """Return an upper bound on the cost of `request`."""

    async def generate_reply(self, request: ModelRequest) -> ModelReplied:
        """Send `request` and return the complete reply.

        Raises ContextOverflowError, TransientModelError, or HaltError if a retry cannot succeed.
        """
