"""Maps a provider's errors to shipfold's, which select a retry, a compaction or a halt."""

import email.utils
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx
import openai
from litellm import exceptions

from shipfold.actors.host_config import EndpointSettings
from shipfold.actors.llm.protocol import (
    ContextOverflowError,
    RequestRejectedError,
    TransientModelError,
    sanitize_error_text,
)
from shipfold.events.errors import HaltError, ShipfoldError

# Anthropic reports exhausted credit with the status and type of any invalid request; only the message differs.
_NO_CREDIT_MESSAGES = ("credit balance is too low", "reached your specified api usage limits")
_MAX_MESSAGE_CHARACTERS = 400
_MAX_CAUSE_DEPTH = 12  # litellm's exception chains can be circular.


def map_provider_error(
    model: str, endpoint: EndpointSettings, error: BaseException, *, has_partial_reply: bool
) -> ShipfoldError:
    """Return the shipfold error for litellm's `error`. With `has_partial_reply`, the call may have been billed."""
    error = getattr(error, "original_exception", None) or error
    body = _parse_error_body(error)
    status = getattr(error, "status_code", None)
    codes = _list_error_codes(body)
    message = sanitize_error_text(str(body.get("message") or error))[:_MAX_MESSAGE_CHARACTERS]
    key_variable = endpoint.key or f"{model.partition('/')[0].upper()}_API_KEY"
    label = f"{model} at {_strip_credentials(endpoint.api_base)}" if endpoint.api_base else model
    detail = f"Provider message: {message}"

    if (
        isinstance(error, exceptions.ContextWindowExceededError)
        or status == 413
        or "context_length_exceeded" in codes
    ):
        return ContextOverflowError(f"{label}: {message}")
    if isinstance(error, openai.AuthenticationError):
        return HaltError(f"{label} rejected the API key in {key_variable}; set a valid key. {detail}")
    has_no_credit_message = any(text in message.lower() for text in _NO_CREDIT_MESSAGES)
    if status == 402 or "insufficient_quota" in codes or has_no_credit_message:
        return HaltError(f"{label} has no credit left for the API key in {key_variable}; add credit. {detail}")
    if any("PerDay" in code for code in codes):
        return HaltError(f"{label} has exhausted the daily quota of the API key in {key_variable}. {detail}")
    if status in (403, 404):
        reason = f"{label} does not exist, or the API key in {key_variable} has no access to it. {detail}"
        return HaltError(reason, "--model ID")
    if status in (400, 422):
        return RequestRejectedError(f"{label} rejected the request. {detail}", "--model ID")

    causes = list(_walk_causes(error))
    is_connect_error = any(isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout) for cause in causes)
    if isinstance(error, openai.APITimeoutError) and not is_connect_error:
        return TransientModelError(f"{label} sent no data within silence_seconds", is_billed=True)
    is_disconnected = any(isinstance(cause, openai.APIConnectionError) for cause in causes)
    if is_connect_error or (is_disconnected and not has_partial_reply):
        return TransientModelError(f"{label} cannot be reached: {message}", is_billed=False, is_reachable=False)
    return TransientModelError(
        f"{label}: {message}", is_billed=has_partial_reply, retry_after_seconds=_parse_retry_delay(error, body)
    )


def _strip_credentials(url: str) -> str:
    """Return `url` without its user information and query, either of which may contain a key."""
    with suppress(httpx.InvalidURL):
        return str(httpx.URL(url).copy_with(userinfo=b"", query=None))
    return "an invalid URL"


def _walk_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and the exceptions in its chain, outermost first."""
    for _ in range(_MAX_CAUSE_DEPTH):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _parse_error_body(error: BaseException) -> dict[str, Any]:
    """Return the provider's error object. For a streamed Gemini call, litellm keeps it only in the message."""
    response = getattr(error, "response", None)
    for text in (getattr(response, "text", ""), str(error)):
        with suppress(ValueError):
            document, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
            return document["error"] if isinstance(document.get("error"), dict) else dict(document)
    body = getattr(error, "body", None)
    return body if isinstance(body, dict) else {}


def _list_error_details(body: dict[str, Any]) -> list[dict[str, Any]]:
    details = body.get("details")
    if not isinstance(details, list):
        return []
    return [detail for detail in details if isinstance(detail, dict)]


def _list_error_codes(body: dict[str, Any]) -> list[str]:
    """Return the code and type of the error in `body`, and the ids of the quotas that it reports as exceeded."""
    codes = [body.get("code"), body.get("type")]
    for detail in _list_error_details(body):
        codes += [violation.get("quotaId") for violation in detail.get("violations", ())]
    return [str(code) for code in codes]


def _parse_retry_delay(error: BaseException, body: dict[str, Any]) -> float | None:
    """Return the delay in seconds from the Retry-After header or Gemini's `retryDelay`, or None."""
    headers = getattr(error, "litellm_response_headers", None) or {}
    delays = [headers.get("retry-after"), *(detail.get("retryDelay") for detail in _list_error_details(body))]
    for delay in filter(None, delays):
        with suppress(ValueError):
            return max(0.0, float(str(delay).removesuffix("s")))
        with suppress(ValueError):
            return max(0.0, email.utils.parsedate_to_datetime(str(delay)).timestamp() - time.time())
    return None
