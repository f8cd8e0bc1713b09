"""Turns workers' heartbeats into one pool's load and speed over time. Pure."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.protocol.messages import Status, takes_work

_LIGHT_ROWS = 4
"""A step with at most this many rows costs hardly more than an empty one."""


class Usage(NamedTuple):
    """Sums over a pool and over a stretch of time. Counts that come and go are integrated."""

    span_s: float = 0.0
    worker_s: float = 0.0
    busy_s: float = 0.0
    steps: float = 0.0
    rooms: float = 0.0
    computed_tokens: float = 0.0
    prompt_tokens: float = 0.0
    cached_tokens: float = 0.0
    queue_growth_tokens: float = 0.0
    sequence_growth: float = 0.0
    running_s: float = 0.0
    waiting_s: float = 0.0
    kv_token_s: float = 0.0

    def minus(self, other: "Usage") -> "Usage":
        return Usage(*(mine - theirs for mine, theirs in zip(self, other, strict=True)))


@dataclass(frozen=True, slots=True)
class Reading:
    recent: Usage
    earlier: Usage
    """What came before `recent`. Its span is 0 at first."""
    workers: int
    """Those that take work."""
    queued_tokens: int
    kv_tokens: int
    """What the smallest worker's pool holds."""
    max_running: int
    empty_step_s: float
    """The part of a step's time that does not depend on the load. 0 until a step has run."""


class Meter:
    def __init__(self, memory_s: float) -> None:
        self._memory_s = memory_s
        self._totals = [Usage()]
        """Cumulative, oldest first."""
        self._latest: dict[str, Status] = {}
        self._fastest: dict[str, tuple[float, float]] = {}
        """For each fingerprint, the shortest step seen and its rows."""

    def add(self, statuses: Sequence[Status], span_s: float) -> None:
        """Take in the pool's heartbeats, `span_s` after the last ones."""
        parts = [self._totals[-1], Usage(span_s)]
        for status in statuses:
            if before := self._latest.get(status.info.peer.id):
                parts.append(usage := _between(before, status, span_s))
                if usage.steps:
                    step = usage.busy_s / usage.steps, usage.computed_tokens / usage.steps
                    fingerprint = status.info.fingerprint
                    self._fastest[fingerprint] = min(step, self._fastest.get(fingerprint, step))
        self._latest = {status.info.peer.id: status for status in statuses}
        self._totals.append(Usage._make(map(sum, zip(*parts, strict=True))))
        del self._totals[: self._index(self._memory_s)]

    def read(self, window_s: float) -> Reading:
        """The last heartbeats must have included a worker that takes work."""
        first, start, end = self._totals[0], self._totals[self._index(window_s)], self._totals[-1]
        serving = [status for status in self._latest.values() if takes_work(status.state)]
        steps = [self._fastest.get(status.info.fingerprint, (0.0, 0.0)) for status in serving]
        return Reading(
            recent=end.minus(start),
            earlier=start.minus(first),
            workers=len(serving),
            queued_tokens=sum(status.load.queued_tokens for status in self._latest.values()),
            kv_tokens=min(status.info.num_blocks * status.info.block_size for status in serving),
            max_running=min(status.load.max_running for status in serving),
            # With no light step seen, a low guess errs towards keeping workers.
            empty_step_s=max(
                time_s if rows <= _LIGHT_ROWS else time_s / 2 for time_s, rows in steps
            ),
        )

    def _index(self, age_s: float) -> int:
        """Of the latest total that is at least this old, or else of the oldest."""
        then_s = self._totals[-1].span_s - age_s
        return max(0, bisect.bisect_right(self._totals, then_s, key=lambda each: each.span_s) - 1)


def _between(before: Status, after: Status, span_s: float) -> Usage:
    load, new, old = after.load, after.load.work, before.load.work
    # Drafts fill only the room that the load leaves, so they are no part of the demand.
    drafts = new.accepted_drafts + new.rejected_drafts - old.accepted_drafts - old.rejected_drafts
    return Usage(
        worker_s=span_s,
        busy_s=max(0.0, new.busy_s - old.busy_s - (new.drafting_s - old.drafting_s)),
        steps=new.steps - old.steps,
        rooms=new.rooms - old.rooms,
        computed_tokens=new.computed_tokens - old.computed_tokens - drafts,
        prompt_tokens=new.prompt_tokens - old.prompt_tokens,
        cached_tokens=new.cached_tokens - old.cached_tokens,
        queue_growth_tokens=load.queued_tokens - before.load.queued_tokens,
        sequence_growth=load.running + load.waiting - before.load.running - before.load.waiting,
        running_s=load.running * span_s,
        waiting_s=load.waiting * span_s,
        kv_token_s=load.blocks.held * after.info.block_size * span_s,
    )
