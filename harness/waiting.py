"""Waiting on conditions. The limits are far above what is needed: they only end a hang."""

import time


def wait_until(condition, what, timeout_s=90):
    """Return the first true value of `condition()`."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"still waiting for {what} after {timeout_s} s")
        time.sleep(0.03)
    return value
