"""The headers that every reply has, and the reply to an error."""

import math

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvrelay.frontend.dialects import dialect_of, openai
from kvrelay.frontend.dialects.base import new_id
from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.http.claims import claim_of
from kvrelay.frontend.http.request_ids import RefusalLog, caller_id

# OpenAI's SDKs retry a 409 or a 5xx unless told not to. That would undo an abort, or hand a
# request that has killed its workers to the ones that are left, or misplace a session's piece.
_FINAL_CODES = frozenset(
    {
        "aborted",
        "attempts_exhausted",
        "generation_failed",
        "piece_superseded",
        "piece_unconfirmed",
        "session_incompatible",
    }
)
_REFUSALS = RefusalLog()
_UNCLAIMED_BYTES = 2**16
"""A reply this short goes straight into the socket's buffer."""


class _LongResponse(Response):
    """Counts towards the memory budget until its client has read it."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        claim_of(scope).hold("answer", len(self.body))
        await send_response(self, send)


async def send_response(response: Response, send: Send) -> None:
    status, headers = response.status_code, response.raw_headers
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    # A send waits until earlier ones have drained, so the request is released only after that.
    await send({"type": "http.response.body", "body": b""})


def bytes_response(
    body: bytes,
    media_type: str,
    status: int = 200,
    request_id: str | None = None,
    *,
    claimed: bool = True,
) -> Response:
    """Without `claimed`, a full memory budget cannot refuse it."""
    kind = _LongResponse if claimed and len(body) > _UNCLAIMED_BYTES else Response
    return kind(body, status, {"x-request-id": request_id or new_id("req")}, media_type)


def json_response(content: object, status: int = 200, request_id: str | None = None) -> Response:
    return bytes_response(orjson.dumps(content), "application/json", status, request_id)


def error_response(error: ApiError, scope: Scope, request_id: str | None = None) -> Response:
    """In the envelope of the dialect that owns the path, or else in OpenAI's. It is logged."""
    dialect = dialect_of(scope["path"])
    request_id = request_id or caller_id(scope) or new_id("req")
    _REFUSALS.note(error, scope, request_id)
    error.__traceback__ = error.__context__ = None  # Their frames may hold a body, in a cycle.
    error_body = dialect.error_body if dialect else openai.error_body
    response = json_response(error_body(error), error.status, request_id)
    if error.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    if error.code == "slow_body":
        response.headers["connection"] = "close"
    if error.status == 429:
        response.headers["retry-after"] = str(math.ceil(error.retry_after_s))
    if error.code in _FINAL_CODES:
        response.headers["x-should-retry"] = "false"
    return response
