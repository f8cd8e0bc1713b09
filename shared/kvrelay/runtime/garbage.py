"""Keeps the garbage collector out of start-up."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """For large imports, whose objects last as long as the process.

    The collector would go through them again and again as they grow.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        # Or else nanobind would list, at the exit, what frozen objects hold as leaks.
        atexit.register(gc.unfreeze)
