"""What the client raises."""


class KvrelayError(Exception):
    """The base of every error below."""


class ConnectionFailed(KvrelayError):
    """No whole reply came. A piece was applied whole or not at all: `token_ids()` tells which."""


class ApiError(KvrelayError):
    """The server refused a call, or reported its failure."""

    def __init__(
        self,
        message: str,
        status: int | None = None,
        code: str | None = None,
        param: str | None = None,
        request_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        """None for an error in mid-stream."""
        self.code = code
        self.param = param
        self.request_id = request_id


class InvalidRequest(ApiError):
    """Bad input. `param` names the field."""


class Unauthorized(ApiError):
    """The key is missing or wrong."""


class NotFound(ApiError):
    """There is no such session, request or model. `code` says which."""


class Aborted(ApiError):
    """The request was aborted."""


class Overloaded(ApiError):
    """A queue is full. Nothing was applied, so the call can be repeated."""
