"""The error that ends a command with one line and no traceback."""


class StartupError(Exception):
    """A service cannot start. The message names the cause and, where there is one, the fix."""
