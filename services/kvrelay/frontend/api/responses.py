"""Bodies and headers that every route shares, errors among them."""

import secrets

import orjson
from starlette.responses import Response

from kvrelay.frontend.errors import ApiError

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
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


def new_id(prefix: str) -> str:
    """Unguessable, because whoever knows a request's id can abort it."""
    return f"{prefix}-{secrets.token_hex(16)}"


def invalid(param: str, problem: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{param}: {problem}", param=param, code=code)


def unsupported(param: str, hint: str = "") -> ApiError:
    return invalid(param, f"this server does not support it{hint}", "unsupported_parameter")


def error_body(error: ApiError) -> dict[str, object]:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def bytes_response(
    body: bytes, media_type: str, status: int = 200, request_id: str | None = None
) -> Response:
    return Response(body, status, {"x-request-id": request_id or new_id("req")}, media_type)


def json_response(content: object, status: int = 200, request_id: str | None = None) -> Response:
    return bytes_response(orjson.dumps(content), "application/json", status, request_id)


def error_response(error: ApiError, request_id: str | None = None) -> Response:
    response = json_response(error_body(error), error.status, request_id)
    if error.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    if error.status == 429:
        response.headers["retry-after"] = "1"
    if error.code in _FINAL_CODES:
        response.headers["x-should-retry"] = "false"
    return response
