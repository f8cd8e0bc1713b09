"""Two pools of simulated workers, which report to the real planner as real ones do.

Requests are routed as the frontend routes them, and a worker that is taken away drains as a real
one does. Only the time that steps take is made up: see `Costs`.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from kvrelay.frontend.dispatch.retries import DRAIN_GRACE_S
from kvrelay.operator.planner import Planner
from kvrelay.operator.policy import ScalingPolicy, Sizes
from kvrelay.protocol.messages import Blocks, Load, Peer, RoleName, Status, Work, WorkerInfo

TICK_S = 1.0
_CHARGE = attrgetter("charge")


@dataclass(frozen=True)
class Costs:
    """Llama 3 70B in 16 bits on four H100s, worked out from data sheets and never measured.

    Arithmetic runs at 60% of 989 TFLOP/s a GPU, and memory at 80% of 3.35 TB/s.
    """

    token_s: float = 59e-6
    """140 GFLOP for each token, in a prompt or in a decode step."""
    pair_s: float = 1.1e-9
    """Prefill's attention: 2.6 MFLOP for each token and each token before it."""
    step_s: float = 13e-3
    """A decode step reads 140 GB of weights."""
    context_s: float = 31e-9
    """It also reads 328 kB of KV for each token of context."""
    kv_tokens: int = 450_000
    max_running: int = 512


class Request(NamedTuple):
    arrival_s: float
    prompt: int
    answer: int


@dataclass(slots=True, eq=False)
class Run:
    """A request on its way."""

    request: Request
    generated: int = 0
    first_s: float = math.inf
    last_s: float = math.inf
    decode: "_Decode | None" = None

    @property
    def known(self) -> int:
        return self.request.prompt + self.generated

    @property
    def ttft_s(self) -> float:
        return self.first_s - self.request.arrival_s

    @property
    def gap_s(self) -> float:
        """The mean, with any wait for KV blocks and any pause for a move to another worker."""
        return (self.last_s - self.first_s) / max(1, self.request.answer - 1)


@dataclass
class Outcome:
    runs: list[Run]
    worker_s: float = 0.0
    """With the time that workers spend starting and draining."""
    sizes: list[tuple[float, int, int]] = field(default_factory=list)
    """At the start and after each change: the time, prefill's size and decode's."""


class _Worker:
    role: RoleName

    def __init__(self, name: str, costs: Costs, ready_s: float) -> None:
        self.costs = costs
        self.ready_s = ready_s
        self.leaves_s = math.inf
        self.charge = 0
        """As the frontend counts it: prompt tokens on prefill, sequences on decode."""
        self.work = Work()
        self.info = WorkerInfo(Peer(name), self.role, 0, "", "", 1, 1, 1, 0, costs.kv_tokens)

    def status(self, now_s: float, running: int, waiting: int, held: int, queued: int) -> Status:
        blocks = Blocks(self.costs.kv_tokens, held, 0, 0)
        work, most = replace(self.work), self.costs.max_running
        load = Load(running, waiting, 0, 0, blocks, queued, work, max_running=most)
        state = "ready" if self.leaves_s == math.inf else "draining"
        return Status(now_s, self.info, state, load, ())


class _Prefill(_Worker):
    """Computes prompts one after another."""

    role = "prefill"

    def __init__(self, name: str, costs: Costs, ready_s: float) -> None:
        super().__init__(name, costs, ready_s)
        self.queue: deque[Run] = deque()
        self._now_s = ready_s
        self._done = 0.0
        """The share of the first prompt that has been computed."""

    def add(self, run: Run) -> None:
        self.queue.append(run)
        self.charge += run.known
        self.work.rooms += 1
        self.work.prompt_tokens += run.known

    def advance(self, until_s: float, finished: list[tuple[float, Run]]) -> None:
        while self.queue and self._now_s < until_s:
            tokens = self.queue[0].known
            whole_s = tokens * (self.costs.token_s + self.costs.pair_s * tokens / 2)
            done = min(1.0, self._done + (until_s - self._now_s) / whole_s)
            self.work.busy_s += (done - self._done) * whole_s
            self.work.computed_tokens += int(done * tokens) - int(self._done * tokens)
            self._now_s += (done - self._done) * whole_s
            self._done = done % 1
            if done < 1:
                break
            self.charge -= tokens
            finished.append((self._now_s, self.queue.popleft()))
        self._now_s = until_s

    def report(self, now_s: float) -> Status:
        first = self.queue[0].known if self.queue else 0
        waiting = max(0, len(self.queue) - 1)
        return self.status(
            now_s, bool(first), waiting, first, self.charge - int(self._done * first)
        )

    def evict(self) -> list[Run]:
        for run in self.queue:
            if run.decode:
                run.decode.charge -= 1
        return list(self.queue)


class _Decode(_Worker):
    """Steps all its sequences at once. One waits until there is KV for the whole of its answer."""

    role = "decode"

    def __init__(self, name: str, costs: Costs, ready_s: float) -> None:
        super().__init__(name, costs, ready_s)
        self._waiting: deque[Run] = deque()
        self._running: list[tuple[float, int, Run]] = []
        """A heap, by the step at which each ends."""
        self._order = itertools.count()
        self._now_s = ready_s
        self._steps = self._rows = self._context = 0.0
        self._reserved = 0

    def add(self, run: Run, now_s: float) -> None:
        self.advance(now_s)
        self._waiting.append(run)
        self._admit()

    def advance(self, until_s: float) -> None:
        costs = self.costs
        while self._running:
            rows = len(self._running)
            step_s = costs.step_s + rows * costs.token_s + self._context * costs.context_s
            to_end, possible = self._running[0][0] - self._steps, (until_s - self._now_s) / step_s
            steps = min(to_end, possible)
            self._now_s += steps * step_s
            self.work.busy_s += steps * step_s
            self._steps += steps
            self._rows += steps * rows
            self._context += steps * rows
            if possible < to_end:
                break
            run = heapq.heappop(self._running)[2]
            run.last_s = self._now_s
            self._context -= run.request.prompt + run.request.answer
            self._reserved -= run.request.prompt + run.request.answer
            self.charge -= 1
            self._admit()
        self._now_s = until_s

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self.costs.max_running:
            run = self._waiting[0]
            whole = run.request.prompt + run.request.answer
            if self._reserved + whole > self.costs.kv_tokens:
                return
            self._reserved += whole
            self._context += run.known
            end = self._steps + run.request.answer - run.generated
            heapq.heappush(self._running, (end, next(self._order), self._waiting.popleft()))

    def report(self, now_s: float, computing: int) -> Status:
        """A real worker has granted blocks to the prompts being computed, and counts them."""
        self.work.steps, self.work.computed_tokens = int(self._steps), int(self._rows)
        running = len(self._running) + computing
        return self.status(now_s, running, self.charge - running, round(self._context), 0)

    def evict(self) -> list[Run]:
        for end, _, run in self._running:
            run.generated = run.request.answer - max(1, math.ceil(end - self._steps))
        return [*(run for _, _, run in self._running), *self._waiting]


def simulate(
    requests: Sequence[Request], costs: Costs, sizes: Sizes, policy: ScalingPolicy | None = None
) -> Outcome:
    """Serve requests, given in order of arrival. Without a policy the sizes are fixed."""
    return _Cluster(costs, sizes, policy).serve(requests)


class _Cluster:
    def __init__(self, costs: Costs, sizes: Sizes, policy: ScalingPolicy | None) -> None:
        self._costs = costs
        self._policy = policy
        self._sizes = dict(sizes)
        self._names = map(str, itertools.count())
        self._workers: dict[RoleName, list] = {"prefill": [], "decode": []}
        self._resize(sizes, 0.0, startup_s=0.0)
        self._computed: list[tuple[float, Run]] = []

    def serve(self, requests: Sequence[Request]) -> Outcome:
        outcome = Outcome([Run(request) for request in requests])
        outcome.sizes.append((0.0, self._sizes["prefill"], self._sizes["decode"]))
        planner = Planner(self._policy) if self._policy else None
        coming, now_s, planned_s = deque(outcome.runs), 0.0, 0.0
        while coming or any(w.charge for pool in self._workers.values() for w in pool):
            if coming:
                outcome.worker_s += TICK_S * sum(map(len, self._workers.values()))
            self._refresh(now_s)
            now_s += TICK_S
            while coming and coming[0].request.arrival_s < now_s:
                arrival_s = coming[0].request.arrival_s
                self._advance_prefill(arrival_s)
                while coming and coming[0].request.arrival_s == arrival_s:
                    self._submit(coming.popleft())
            self._advance_prefill(now_s)
            self._hand_off(now_s)
            if planner and self._policy and coming:
                planner.observe(now_s, self._heartbeats(now_s))
                if now_s - planned_s >= self._policy.interval_s:
                    planned_s = now_s
                    sizes = {role: d.size for role, d in planner.plan(now_s, self._sizes).items()}
                    if sizes != self._sizes:
                        self._resize(sizes, now_s, self._policy.startup_s)
                        outcome.sizes.append((now_s, sizes["prefill"], sizes["decode"]))
        return outcome

    def _resize(self, sizes: Sizes, now_s: float, startup_s: float) -> None:
        for role, kind in (("prefill", _Prefill), ("decode", _Decode)):
            pool = [worker for worker in self._workers[role] if worker.leaves_s == math.inf]
            for worker in pool[sizes[role] :]:
                worker.leaves_s = now_s + DRAIN_GRACE_S
            for _ in range(len(pool), sizes[role]):
                self._workers[role].append(kind(next(self._names), self._costs, now_s + startup_s))
        self._sizes = dict(sizes)

    def _refresh(self, now_s: float) -> None:
        """Bring in the workers that have started, and move the work of those that have drained."""
        evicted = []
        for role, pool in self._workers.items():
            evicted += [run for w in pool if w.leaves_s <= now_s for run in w.evict()]
            self._workers[role] = [worker for worker in pool if worker.leaves_s > now_s]
        self._prefills, self._decodes = (
            [worker for worker in pool if worker.ready_s <= now_s]
            for pool in self._workers.values()
        )
        self._open = [
            [worker for worker in pool if worker.leaves_s == math.inf]
            for pool in (self._prefills, self._decodes)
        ]
        self._advance_prefill(now_s)
        for run in evicted:
            self._submit(run)

    def _submit(self, run: Run) -> None:
        min(self._open[0], key=_CHARGE).add(run)
        self._choose_decode(run)

    def _choose_decode(self, run: Run) -> None:
        run.decode = decode = min(self._open[1], key=_CHARGE)
        decode.charge += 1
        decode.work.rooms += 1

    def _advance_prefill(self, until_s: float) -> None:
        for worker in self._prefills:
            worker.advance(until_s, self._computed)

    def _hand_off(self, now_s: float) -> None:
        for done_s, run in sorted(self._computed, key=lambda each: each[0]):
            run.first_s = min(run.first_s, done_s)
            run.generated += 1
            if run.decode not in self._decodes:
                self._choose_decode(run)
            run.decode.add(run, done_s)
        self._computed.clear()
        for worker in self._decodes:
            worker.advance(now_s)

    def _heartbeats(self, now_s: float) -> list[Status]:
        targets = [worker.queue[0].decode for worker in self._prefills if worker.queue]
        return [
            *(worker.report(now_s) for worker in self._prefills),
            *(worker.report(now_s, targets.count(worker)) for worker in self._decodes),
        ]
