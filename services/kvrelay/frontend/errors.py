"""Errors as clients see them."""


class ApiError(Exception):
    """Becomes an HTTP status with a dialect's error body, or an error event in an open stream."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        """`param` is the path of the body's field that is at fault."""
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code


def invalid(param: str, problem: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{param}: {problem}", param=param, code=code)


def unsupported(param: str, hint: str = "") -> ApiError:
    return invalid(param, f"this server does not support it{hint}", "unsupported_parameter")
