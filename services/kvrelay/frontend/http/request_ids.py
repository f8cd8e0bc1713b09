"""Ties a caller's own id of a request to the reply, and logs the requests that are refused.

The caller's id never replaces a generation's own, which lets its holder abort it.
"""

import logging
import string
import time
from collections.abc import Awaitable
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrelay.frontend.dialects import dialect_of
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.fields import Json
from kvrelay.frontend.limits import MAX_CALLER_ID_CHARS, MAX_REFUSAL_LINES_PER_S
from kvrelay.runtime.logs import fields

log = logging.getLogger(__name__)

_ID_IN_BODY = "kvrelay.id_in_body"


def note_body(scope: Scope, body: Json) -> None:
    """vLLM's clients may give their id as `request_id`. It is escaped to fit in a header."""
    if isinstance(given := body.get("request_id"), str):
        scope[_ID_IN_BODY] = quote(given[:MAX_CALLER_ID_CHARS], safe=string.punctuation)


def caller_id(scope: Scope) -> str | None:
    header = Headers(scope=scope).get("x-request-id", "")[:MAX_CALLER_ID_CHARS].strip()
    return header or scope.get(_ID_IN_BODY) or None


def _route(scope: Scope) -> str:
    """Its pattern, if one matched: a path may hold a session's id."""
    return f"{scope['method']} {getattr(scope.get('route'), 'path', scope['path']):.200}"


class RefusalLog:
    """A line for each error, up to a rate: an overloaded frontend refuses thousands a second."""

    def __init__(self) -> None:
        self._second = self._lines = self._skipped = 0

    def note(self, error: ApiError, scope: Scope, request_id: str) -> None:
        if error.code == "not_ready":  # A probe's answer.
            return
        if (second := int(time.monotonic())) != self._second:
            self._second, self._lines = second, 0
        if self._lines >= MAX_REFUSAL_LINES_PER_S:
            self._skipped += 1
            return
        extra = fields(
            route=_route(scope),
            status=error.status,
            code=error.code,
            request=request_id,
            caller_request=caller_id(scope),
            skipped_lines=self._skipped or None,
        )
        self._lines, self._skipped = self._lines + 1, 0
        # After "field: problem" comes a library's report, which may quote the prompt.
        log.info("refused: %.300s", ": ".join(error.message.split(": ")[:2]), extra=extra)


class RequestIds:
    """ASGI middleware. It also repeats a reply's id in the header that its dialect reads."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        dialect = dialect_of(scope["path"])
        id_header = dialect.id_header if dialect else ""

        def tag_and_send(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                own = headers.get("x-request-id", "")
                if id_header:
                    headers[id_header] = own
                if callers := caller_id(scope):
                    headers["x-client-request-id"] = callers
                    if message["status"] < 400 and scope["method"] == "POST":
                        extra = fields(route=_route(scope), request=own, caller_request=callers)
                        log.info("accepted", extra=extra)
            return send(message)

        await self._app(scope, receive, tag_and_send)
