"""Runs the searches of a worker's start, within a budget, and remembers their winners on disk.

The folder only ever saves time. A remembered winner is compared with the incumbent again, and a
folder that cannot be read or written means a search at every start.
"""

import fcntl
import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Protocol

from kvrelay.kernels.search import Agree, Candidate, Result, Verdict, objection, search

log = logging.getLogger(__name__)

BUDGET_S = 60.0
"""For all of a start's searches and its waits for other workers. Then no new build begins."""
_POLL_S = 0.1


class Tuner(Protocol):
    def choose(
        self,
        subject: str,
        incumbent: Candidate[Result],
        challengers: Sequence[Candidate[Result]],
        agree: Agree[Result],
        *,
        required: bool = False,
    ) -> str:
        """The winner's name. `subject` names the job, with every size that bears on the choice.

        `required` is for a caller that cannot go on with the incumbent: the budget does not cut its
        search short, and the incumbent's win is not remembered.
        """


@dataclass(frozen=True, slots=True)
class Untuned:
    """Runs no candidate. It keeps every incumbent, or else takes every first challenger."""

    keeps_incumbents: bool = True

    def choose(
        self,
        subject: str,
        incumbent: Candidate[Result],
        challengers: Sequence[Candidate[Result]],
        agree: Agree[Result],
        *,
        required: bool = False,
    ) -> str:
        return incumbent.name if self.keeps_incumbents or not challengers else challengers[0].name


class CachingTuner:
    def __init__(
        self,
        folder: Path,
        platform: str,
        budget_s: float = BUDGET_S,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`platform` names the card, and the version of all that makes its kernels."""
        self._folder = folder
        self._platform = platform
        self._left_s = budget_s
        self._clock = clock
        self._warned = False

    def choose(
        self,
        subject: str,
        incumbent: Candidate[Result],
        challengers: Sequence[Candidate[Result]],
        agree: Agree[Result],
        *,
        required: bool = False,
    ) -> str:
        if not challengers:
            return incumbent.name
        key = [self._platform, subject, incumbent.name, *(each.name for each in challengers)]
        path = self._folder / f"{_digest(key)}.json"

        def recall() -> str | None:
            name = _read_winner(path)
            if name == incumbent.name and not required:
                return name
            winner = next((each for each in challengers if each.name == name), None)
            return name if winner and not objection(winner, incumbent.result(), agree) else None

        if not (name := recall()):
            with self._turn() as out_of_time:
                # The worker whose turn it was may have made this very search.
                if not (name := recall()):
                    if out_of_time() and not required:
                        log.info("Tuning %s: no time is left, so %s", subject, incumbent.name)
                        return incumbent.name
                    stop = (lambda: False) if required else out_of_time
                    verdict = search(incumbent, challengers, agree, stop)
                    log.info("Tuning %s: %s", subject, _summarize(verdict))
                    if verdict.complete and not (required and verdict.winner == incumbent.name):
                        self._write(path, {"key": key, "winner": verdict.winner})
                    return verdict.winner
        log.info("Tuning %s: %s, as found before", subject, name)
        return name

    @contextmanager
    def _turn(self) -> Iterator[Callable[[], bool]]:
        """Workers that share the folder take turns, since they may share the card that they time.

        The lock ends with its process, and the wait for it with the budget.
        """
        deadline_s = self._clock() + self._left_s

        def out_of_time() -> bool:
            return self._clock() >= deadline_s

        with ExitStack() as stack:
            with suppress(OSError):  # `_write` reports a folder that is of no use.
                self._folder.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((self._folder / "lock").open("a"))
                while not _try_lock(lock.fileno()) and not out_of_time():
                    time.sleep(_POLL_S)
            try:
                yield out_of_time
            finally:
                self._left_s = deadline_s - self._clock()

    def _write(self, path: Path, record: object) -> None:
        """A reader sees the whole file or none of it."""
        try:
            with NamedTemporaryFile("w", dir=self._folder, delete=False) as file:
                json.dump(record, file)
            os.chmod(file.name, 0o644)
            os.replace(file.name, path)
        except OSError as error:
            if not self._warned:
                log.warning("kernels will be tuned again at the next start (%s)", error)
            self._warned = True


def _digest(key: list[str]) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


def _read_winner(path: Path) -> str | None:
    try:
        return str(json.loads(path.read_bytes())["winner"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _summarize(verdict: Verdict) -> str:
    notes = [f"{name}: {1e6 * seconds:,.0f} us" for name, seconds in verdict.seconds.items()]
    notes += [f"{name}: dropped, {reason}" for name, reason in verdict.dropped.items()]
    notes += ["no time for the rest"] * (not verdict.complete)
    return f"{verdict.winner} ({'; '.join(notes)})"
