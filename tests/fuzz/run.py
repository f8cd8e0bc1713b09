"""A target gives a function that checks one case. A case is a function of its seed alone."""

import importlib
import random
import signal
import traceback

TARGETS = ("bodies", "formats", "messages", "checkpoints")
HANG_S = 5
"""Of CPU time, for one case."""


class Hang(BaseException):
    """Not an Exception, so that the code under test cannot take it for bad input."""


def _hang(*_):
    raise Hang


def findings(name, folder, seeds, *, quick=False):
    """Yield (seed, traceback) for each case that fails."""
    with importlib.import_module(f"tests.fuzz.{name}").target(folder, quick=quick) as check:
        before = signal.signal(signal.SIGVTALRM, _hang)
        try:
            for seed in seeds:
                signal.setitimer(signal.ITIMER_VIRTUAL, HANG_S)
                try:
                    check(random.Random(f"{name} {seed}"))
                except (Exception, Hang):
                    yield seed, traceback.format_exc(-3)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, before)
