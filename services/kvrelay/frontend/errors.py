"""Errors as clients see them."""


class ApiError(Exception):
    """Becomes an HTTP status with a dialect's error body, or an error event in an open stream."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        retry_after_s: float = 1.0,
    ) -> None:
        """`param` is the path of the body's field that is at fault. A 429 has a wait."""
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code
        self.retry_after_s = retry_after_s


def invalid(param: str, problem: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{param}: {problem}", param=param, code=code)


def unsupported(param: str, hint: str = "") -> ApiError:
    return invalid(param, f"this server does not support it{hint}", "unsupported_parameter")
