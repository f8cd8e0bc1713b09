"""The search for the highest rate at which 90% of requests meet their targets.

Every trial sends the same pattern of arrivals, squeezed to its rate, with fresh tokens. So a trial
differs from the next by its rate and not by its luck, and a handful of them find the edge.
"""

import asyncio
import contextlib
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence

from kvrelay.bench.arrivals import open_loop
from kvrelay.bench.client import Client, Stream
from kvrelay.bench.prompts import Prompts, Request
from kvrelay.bench.results import Run, Trial
from kvrelay.bench.summary import Targets, latencies

_WATCH_S = 0.1
_SETTLE_S = 30
WIDEST_STEP = 2.0


def allowed_misses(requests: int) -> int:
    return requests // 10


def bracket(trials: Sequence[Trial]) -> tuple[Trial | None, Trial | None]:
    """The fastest trial that passed, and the slowest that failed."""
    ordered = sorted(trials, key=lambda trial: trial.rate_req_s)
    return (
        next((trial for trial in reversed(ordered) if trial.passed), None),
        next((trial for trial in ordered if not trial.passed), None),
    )


def next_rate(trials: Sequence[Trial], first_step: float, resolution: float) -> float | None:
    """Steps away from the first rate until the verdict changes, then bisects. None when done."""
    passed, failed = bracket(trials)
    if passed and failed:
        low, high = passed.rate_req_s, failed.rate_req_s
        return math.sqrt(low * high) if high / low > 1 + resolution + 1e-9 else None
    step = min(first_step ** min(len(trials), 100), WIDEST_STEP)
    last = trials[-1]
    if last.passed:
        return last.rate_req_s * step
    # Requests that missed with the server to themselves would miss at any lower rate.
    return last.rate_req_s / step if last.most_open > 1 else None


def conclude(run: Run, requests: int, resolution: float) -> None:
    """Fills in the run's figures from its trials, and says what they leave open."""
    passed, failed = bracket(run.trials)
    run.figures = {"goodput_req_s": round(passed.rate_req_s, 4) if passed else 0.0}
    run.summary = passed.latencies if passed else {}
    run.at_least = failed is None
    if passed and not failed:
        run.notes.append(
            f"the top was not found: every rate passed, up to {passed.rate_req_s:.3g}/s"
        )
    elif failed and not passed:
        alone = ", where each request ran alone" if failed.most_open == 1 else ""
        run.notes.append(f"no rate passed, down to {failed.rate_req_s:.3g}/s{alone}")
    elif passed and failed and next_rate(run.trials, WIDEST_STEP, resolution):
        run.notes.append(
            f"--max-trials ended the search; the top is below {failed.rate_req_s:.3g}/s"
        )
    if passed and passed.most_open > 0.75 * requests:
        run.notes.append(
            f"{passed.most_open} of {requests} requests were open at once, which is a burst and "
            "not a lasting rate: raise --requests"
        )


async def run_trial(
    client: Client, rate: float, arrivals: Sequence[tuple[float, Request]], targets: Targets
) -> Trial:
    """Cancels its requests as soon as too many have certainly missed."""
    first, start_s = len(client.streams), time.perf_counter()
    allowed = allowed_misses(len(arrivals))
    sending = asyncio.create_task(open_loop(client, arrivals, skip_idle=True))
    try:
        while True:
            await asyncio.wait([sending], timeout=_WATCH_S)
            streams, now_s = client.streams[first:], time.perf_counter()
            misses = Counter(kind for stream in streams if (kind := targets.miss(stream, now_s)))
            if sending.done() or misses.total() > allowed:
                break
    finally:
        sending.cancel()
        await asyncio.wait([sending])
    if not sending.cancelled():
        sending.result()
    return Trial(
        rate_req_s=rate,
        passed=misses.total() <= allowed,
        sent=len(streams),
        misses=dict(misses),
        most_open=_most_open(streams),
        duration_s=round(now_s - start_s, 3),
        latencies=latencies(streams),
    )


def _most_open(streams: Sequence[Stream]) -> int:
    changes = [(s.sent_s, 1) for s in streams] + [(s.ended_s or math.inf, -1) for s in streams]
    return max(itertools.accumulate(change for _, change in sorted(changes)))


class IdleProbe:
    """Tells that a server has dropped cancelled work: a tiny request is quick again."""

    def __init__(self, client: Client, prompts: Prompts, note: Callable[[str], None]) -> None:
        self._client, self._prompts, self._note = client, prompts, note
        self._quick_s = math.inf

    async def calibrate(self) -> None:
        """The server must be idle."""
        self._quick_s = 1.5 * max([await self._time_s(), await self._time_s()]) + 0.02

    async def wait(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SETTLE_S):
                while max([await self._time_s(), await self._time_s()]) > self._quick_s:
                    await asyncio.sleep(_WATCH_S)
                return
        self._note(f"the server was still slow {_SETTLE_S} s after a trial was cancelled")

    async def _time_s(self) -> float:
        stream = await self._client.aside().send(self._prompts.request(16, 4))
        return time.perf_counter() - stream.sent_s if stream.succeeded else math.inf
