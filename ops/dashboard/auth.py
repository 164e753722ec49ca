"""Restricts the dashboard to same-origin requests that have a loopback Host header and the access token.

The token is the first segment of every path. A cookie would also be sent to every other port on localhost,
including those of the applications that agents build.
"""

import os
import re
import secrets
from pathlib import Path

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Any port is allowed, because an ssh tunnel may use a different one.
_LOOPBACK_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; style-src-attr 'unsafe-inline'; "
        "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def load_or_create_token(token_path: Path) -> str:
    """Return the token in `token_path`, generating it if necessary. Open pages reconnect with it."""
    with open(token_path, "a+", opener=lambda path, flags: os.open(path, flags, 0o600)) as token_file:
        if not token_file.tell():
            token_file.write(secrets.token_hex(16))
        token_file.seek(0)
        return token_file.read().strip()


def require_authentication(app: ASGIApp, token: str) -> ASGIApp:
    """Wrap `app` so that unauthorized requests get status 403, and every response has security headers."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _SECURITY_HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        error_message = _find_authentication_error(scope, token)
        handler = PlainTextResponse(error_message, 403) if error_message else app
        await handler(scope, receive, send_with_headers)

    return handle_request


def _find_authentication_error(scope: Scope, token: str) -> str | None:
    """Return the reason to reject the request in `scope`, or None if it is authorized."""
    headers = Headers(scope=scope)
    host = headers.get("host", "")
    origin = headers.get("origin")
    if not _LOOPBACK_HOST_PATTERN.fullmatch(host):
        return "The Host header must be a loopback address."
    may_omit_origin = scope["method"] in ("GET", "HEAD")
    if origin != f"http://{host}" and (origin or not may_omit_origin):
        return "The Origin header must match the origin of the dashboard."
    request_token = scope["path"][1:].partition("/")[0]
    if not secrets.compare_digest(request_token.encode(), token.encode()):
        return "The access token is missing or invalid. Open the URL that `shipfold ui` printed."
    return None
