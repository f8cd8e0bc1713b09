"""Which of several ways to do one job takes it: the fastest of those that give the right result.

This is pure. Candidates bring their own results and times, and the caller brings the deadline.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Result = TypeVar("Result")
Agree = Callable[[Result, Result], bool]

MARGIN = 0.03
"""The share of the incumbent's time that a challenger must save, so that noise unseats nothing."""
ROUNDS = 3


@dataclass(frozen=True, slots=True)
class Candidate(Generic[Result]):
    name: str
    result: Callable[[], Result]
    """Builds it, and runs it on a probe that is the same for every candidate."""
    seconds: Callable[[], float]


@dataclass(slots=True)
class Verdict:
    winner: str
    seconds: dict[str, float] = field(default_factory=dict)
    """The best time of each candidate that competed."""
    dropped: dict[str, str] = field(default_factory=dict)
    """Why each of the others did not."""
    complete: bool = True
    """False if the time ran out before every challenger was tried."""


def search(
    incumbent: Candidate[Result],
    challengers: Sequence[Candidate[Result]],
    agree: Agree[Result],
    out_of_time: Callable[[], bool] = lambda: False,
) -> Verdict:
    """What a challenger raises drops it. What the incumbent raises is the caller's to handle.

    The incumbent runs again after the challengers, so one that has broken the device is found out.
    """
    verdict, admitted = Verdict(incumbent.name), []
    expected = incumbent.result()
    for challenger in challengers:
        if out_of_time():
            verdict.complete = False
            break
        if reason := objection(challenger, expected, agree):
            verdict.dropped[challenger.name] = reason
        else:
            admitted.append(challenger)

    # They take turns and keep their best times, so that a disturbance favours none of them.
    times: dict[str, list[float]] = {each.name: [] for each in (incumbent, *admitted)}
    for _ in range(ROUNDS):
        for challenger in admitted:
            if challenger.name in times:
                try:
                    times[challenger.name].append(challenger.seconds())
                except Exception as error:
                    verdict.dropped[challenger.name] = _describe(error)
                    del times[challenger.name]
        times[incumbent.name].append(incumbent.seconds())

    verdict.seconds = best = {name: min(own) for name, own in times.items()}
    fastest = min(best, key=best.__getitem__)
    if best[fastest] < (1 - MARGIN) * best[incumbent.name]:
        verdict.winner = fastest
    return verdict


def objection(challenger: Candidate[Result], expected: Result, agree: Agree[Result]) -> str | None:
    """Why a challenger may not compete, if it may not."""
    try:
        return None if agree(expected, challenger.result()) else "its result differs"
    except Exception as error:
        return _describe(error)


def _describe(error: Exception) -> str:
    """A compiler's message quotes the source first, and ends with the cause."""
    return f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2][:200]}"
