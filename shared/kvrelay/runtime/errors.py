"""The error that ends a command with one line and no traceback."""


class StartupError(Exception):
    """A service cannot start. The message names the cause and, where there is one, the fix."""


def unsupported(what: str, hint: str = "") -> StartupError:
    """Refuse a model for something in its files."""
    return StartupError(f"the model's {what} is not supported{hint}")


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
