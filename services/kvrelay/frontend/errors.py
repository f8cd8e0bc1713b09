"""Errors as clients see them."""


class ApiError(Exception):
    """Becomes an HTTP status with OpenAI's error body, or an error event in an open stream."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code
