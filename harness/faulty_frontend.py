"""The command line, with a bug planted in the reading of answers that have `FAULTY_STOP`."""

import runpy
from typing import Any

from harness.abusers import FAULTY_STOP
from kvrelay.frontend.text import answer, stops


class PlantedError(Exception):
    pass


class _Faulty(stops.StopMatcher):
    def feed(self, new: str, *, last: bool) -> tuple[str, str | None]:
        raise PlantedError


def _matcher(texts: tuple[str, ...], **options: Any) -> stops.StopMatcher:
    return (_Faulty if FAULTY_STOP in texts else stops.StopMatcher)(texts, **options)


if __name__ == "__main__":
    vars(answer)["StopMatcher"] = _matcher
    runpy.run_module("kvrelay.cli", run_name="__main__")
