"""Lets one rank give up an attempt at start-up without leaving the others waiting for it.

Ranks vote between the parts of an attempt. One that fails first takes part in the sums that the
others have begun. Then it votes against, which they meet wherever they vote next.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from kvrelay.loading.loader import LoadedModel
from kvrelay.runtime.errors import StartupError, first_line


class AnotherRankLeft(Exception):
    pass


class Lockstep:
    def __init__(self, model: LoadedModel) -> None:
        self._model, self._decoder = model, model.decoder
        self._rows, self._sums_due = 0, 0
        self._outvoted = False

    def vote(self) -> None:
        """Wait for the others, and raise if one has left."""
        if not all(self._model.gather(1)):
            self._outvoted = True
            raise AnotherRankLeft("another rank gave them up")

    @contextmanager
    def capturing(self, rows: int) -> Iterator[None]:
        """A capture first runs one forward pass. The sums that it then records wait for nobody."""
        self.vote()
        self._rows = rows
        self._sums_due = self._decoder.sums_launched + self._decoder.sums_per_pass
        yield
        self._sums_due = 0

    def leave(self) -> None:
        if self._outvoted:
            return
        for _ in range(self._sums_due - self._decoder.sums_launched):
            self._decoder.sum_across_ranks(self._decoder.states(self._rows))
        # This raises if the device is broken, and then the others would never reach their vote.
        self._model.backend.download(self._decoder.states(1))
        self._model.gather(0)


@contextmanager
def no_leaving() -> Iterator[None]:
    """For work whose sums cannot be made up, such as a replay's. The others would wait for ever."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(
            f"a rank failed within a step that the others have begun ({first_line(error)}): "
            "--kernel-tuning off skips these steps"
        ) from error
