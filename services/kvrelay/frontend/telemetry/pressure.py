"""Which part of the cluster holds requests up, judged from the last seconds of heartbeats. Pure.

Neither a queue nor a busy worker shows it alone. A full decode pool backs prefill's queue up too,
since prefill keeps each prompt's blocks until decode takes them. And decode is in a step all the
time as soon as one stream runs. So a pool is the bottleneck when rooms wait for it while it is
busy, and decode must also be short of seats or blocks. When rooms wait and neither pool is the
cause, the blocks are held up between the two.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from kvrelay.frontend.dispatch.roster import Worker
from kvrelay.protocol.messages import ROLES, Load, RoleName

WINDOW_S = 10.0
BUSY_SHARE = 0.8
LONG_WAIT_S = 0.1
LONG_QUEUE = 0.5
"""A queue counts if its mean length is at least this, and the mean wait at least `LONG_WAIT_S`."""
BRIEF_QUEUE = 0.05
"""With that wait, a mean length of this is enough to say which pool a burst waited for."""
_SILENT_SAMPLES = 3

Bottleneck = Literal["prefill", "decode", "transfer"]


@dataclass(frozen=True, slots=True)
class Pace:
    """How fast one worker has been going, over the window."""

    busy: float = 0.0
    """The share of the time that it spent in steps."""
    tokens_per_s: float = 0.0
    rooms_per_s: float = 0.0
    waiting: float = 0.0
    crowded: bool = False
    """Over half of its batch or of its blocks is taken, and mostly by sequences that run."""


@dataclass(frozen=True, slots=True)
class PoolLoad:
    busy: float
    tokens_per_s: float
    queue: float
    """The mean number of rooms that waited for this pool, and for nothing else."""
    backlogged: bool
    saturated: bool
    """Backlogged, and the workers at which rooms wait can do no more."""


@dataclass(frozen=True, slots=True)
class _Sample:
    at_s: float
    queues: dict[RoleName, int]
    loads: dict[str, tuple[RoleName, Load]]


class Pressure:
    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque()

    def sample(self, workers: Iterable[Worker], now_s: float) -> None:
        queues, loads = dict.fromkeys(ROLES, 0), {}
        for worker in workers:
            queues[worker.info.role] += worker.status.load.waiting
            loads[worker.id] = worker.info.role, worker.status.load
        # Decode also counts the rooms that are still in prefill's queue.
        queues["decode"] = max(0, queues["decode"] - queues["prefill"])
        self._samples.append(_Sample(now_s, queues, loads))
        while now_s - self._samples[0].at_s > WINDOW_S:
            self._samples.popleft()

    def pace(self, worker_id: str) -> Pace:
        seen = [(s.at_s, s.loads[worker_id][1]) for s in self._samples if worker_id in s.loads]
        if not seen or seen[0][0] == seen[-1][0]:
            return Pace()
        first, last, span_s = seen[0][1].work, seen[-1][1].work, seen[-1][0] - seen[0][0]
        loads = [load for _, load in seen]
        rows_per_step = (last.computed_tokens - first.computed_tokens) / max(
            1, last.steps - first.steps
        )
        # A room whose blocks are on their way counts as running, but adds no row to a step.
        generating = rows_per_step >= fmean(load.running for load in loads) / 2
        return Pace(
            # A step counts when it ends, so a long one can begin before the window.
            min(1.0, (last.busy_s - first.busy_s) / span_s),
            (last.computed_tokens - first.computed_tokens) / span_s,
            (last.rooms - first.rooms) / span_s,
            fmean(load.waiting for load in loads),
            crowded=generating and fmean(map(_taken, loads)) > 0.5,
        )

    def pool(self, role: RoleName) -> PoolLoad:
        if not (paces := self._paces(role)):
            return PoolLoad(0.0, 0.0, 0.0, backlogged=False, saturated=False)
        backlogged = self._has_queue(role, LONG_QUEUE)
        waiting = sum(pace.waiting for pace in paces)
        # With no prefill pool, prompts queue for decode's steps as they would for prefill's.
        computes_prompts = role == "prefill" or len(paces) == len(self._samples[-1].loads)
        full = [pace for pace in paces if computes_prompts or pace.crowded]
        waiting_on_steps = sum(pace.waiting * pace.busy for pace in full)
        return PoolLoad(
            busy=fmean(pace.busy for pace in paces),
            tokens_per_s=sum(pace.tokens_per_s for pace in paces),
            queue=self._mean_queue(role),
            backlogged=backlogged,
            saturated=backlogged and waiting_on_steps > BUSY_SHARE * waiting,
        )

    def bottlenecks(self) -> list[Bottleneck]:
        backlogged = {role: load for role in ROLES if (load := self.pool(role)).backlogged}
        full: list[Bottleneck] = [role for role, load in backlogged.items() if load.saturated]
        # A burst that fills part of the window leaves a long mean queue and a low mean of `busy`.
        # Only a queue that was there throughout shows that workers had room for work which
        # they could not start.
        span_s = self._samples[-1].at_s - self._samples[0].at_s if self._samples else 0.0
        lasting = span_s >= WINDOW_S / 2 and all(any(s.queues.values()) for s in self._samples)
        return full or (["transfer"] if backlogged and lasting and self._is_steady() else [])

    def waited_for(self) -> list[RoleName]:
        """The pools that kept rooms waiting in the window, if only for a burst."""
        loads = [load for sample in self._samples for load in sample.loads.values()]
        alone = all(role == "decode" for role, _ in loads)
        # Rooms queue at both pools when decode is full, and at decode during any handoff.
        crowded = any(role == "decode" and _taken(load) > 0.5 for role, load in loads)
        if (alone or crowded) and self._has_queue("decode", BRIEF_QUEUE):
            return ["decode"]
        return ["prefill"] if self._has_queue("prefill", BRIEF_QUEUE) else []

    def _has_queue(self, role: RoleName, least: float) -> bool:
        if not (paces := self._paces(role)):
            return False
        # By Little's law the mean wait is the mean queue over the rate of arrivals.
        arrivals_per_s = sum(pace.rooms_per_s for pace in paces)
        return self._mean_queue(role) >= max(least, LONG_WAIT_S * arrivals_per_s)

    def _mean_queue(self, role: RoleName) -> float:
        return fmean(sample.queues[role] for sample in self._samples)

    def _paces(self, role: RoleName) -> list[Pace]:
        present = self._samples[-1].loads if self._samples else {}
        return [self.pace(worker_id) for worker_id, (its, _) in present.items() if its == role]

    def _is_steady(self) -> bool:
        """Whether the same workers answered throughout. Rooms also wait for one that is lost."""
        latest, earlier = (
            self._samples[-1],
            self._samples[-min(len(self._samples), _SILENT_SAMPLES + 1)],
        )
        if any(sample.loads.keys() != latest.loads.keys() for sample in self._samples):
            return False
        # Each heartbeat brings a new Load.
        return not any(load is earlier.loads[key][1] for key, (_, load) in latest.loads.items())


def _taken(load: Load) -> float:
    """The share of its blocks or of its seats that is in use, whichever is larger."""
    blocks = (load.blocks.held + load.blocks.quarantined) / max(1, load.blocks.total)
    return max(blocks, load.running / max(1, load.max_running))
