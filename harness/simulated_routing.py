"""Replays prompts on simulated prefill workers, and counts the tokens that their caches save.

The routing, the frontends' maps of the caches, and the workers' schedulers, pools and heartbeats
are the real ones. Only a step's time is made up: it is in proportion to its tokens. There is no
randomness and no clock, so every run gives the same figures.
"""

import heapq
import itertools
import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvrelay.frontend.dispatch.roster import Roster, Worker
from kvrelay.frontend.dispatch.routing import Requirements, assign, choose
from kvrelay.kv.prefix import Prefix
from kvrelay.prefill.role import PrefillRole
from kvrelay.protocol.actions import Send
from kvrelay.protocol.messages import Output, Peer, Ping, PromptResult, Status, Submit, WorkerInfo
from kvrelay.protocol.sampling import Sampling
from kvrelay.runtime.clock import HEARTBEAT_S
from kvrelay.scheduling.scheduler import Limits
from kvrelay.scheduling.step import ChunkResult, Step
from kvrelay.worker.core import WorkerConfig, WorkerCore

TRACE_BLOCK = 512
"""The trace has one id for this many tokens and shows no finer sharing, so it is our block too."""
SCALE = 16
"""One simulated token stands for this many, which makes a run that much quicker."""
BLOCK_SIZE = TRACE_BLOCK // SCALE
STEP_TOKENS = 8192 // SCALE
_NEVER = 10**9


@dataclass(frozen=True)
class Request:
    at_s: float
    length: int
    ids: tuple[int, ...]

    def tokens(self) -> tuple[int, ...]:
        whole = itertools.chain.from_iterable((each,) * BLOCK_SIZE for each in self.ids)
        return tuple(whole)[: -(-self.length // SCALE)]


@dataclass(frozen=True)
class Setup:
    workers: int
    kv_tokens: int
    """Of each worker."""
    tokens_per_s: float
    frontends: int = 1
    cache_aware: bool = True


@dataclass(frozen=True)
class Result:
    cached_tokens: int
    skew: float
    """The busiest worker's computed tokens over the mean."""
    waits_s: list[float]
    """From each request's arrival to the end of its prompt."""


class Replay:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        config = WorkerConfig(Limits(512, STEP_TOKENS, STEP_TOKENS), _NEVER, _NEVER, _NEVER)
        self._cores: dict[str, WorkerCore] = {}
        for number in range(setup.workers):
            peer, blocks = Peer(f"prefill-{number}"), setup.kv_tokens // TRACE_BLOCK
            info = WorkerInfo(peer, "prefill", 0, "", "", _NEVER, _NEVER, BLOCK_SIZE, 1, blocks)
            self._cores[peer.id] = WorkerCore(info, b"", config, PrefillRole)
        self._steps: dict[str, deque[Step]] = {name: deque() for name in self._cores}
        self._rosters = {Peer(str(k)): Roster("", _NEVER) for k in range(setup.frontends)}
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._now_s = 0.0
        self._open: dict[int, tuple[Worker, float]] = {}
        self._waits_s: list[float] = []

    def run(self, requests: list[Request]) -> Result:
        self._now_s = requests[0].at_s
        self._heartbeat()
        frontends = itertools.cycle(self._rosters)
        for room, request in enumerate(requests):
            self._at(request.at_s, self._arrive, next(frontends), room, request)
        while len(self._waits_s) < len(requests):
            self._now_s, _, call, arguments = heapq.heappop(self._events)
            call(*arguments)
        work = [core.scheduler.work for core in self._cores.values()]
        computed = [each.computed_tokens for each in work]
        skew = max(computed) / statistics.fmean(computed)
        return Result(SCALE * sum(each.cached_tokens for each in work), skew, self._waits_s)

    def _at(self, at_s: float, call: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (at_s, next(self._order), call, arguments))

    def _heartbeat(self) -> None:
        for frontend, core in itertools.product(self._rosters, self._cores.values()):
            core.on_message(frontend, Ping(self._now_s, routes=True), self._now_s)
            self._deliver(core)
        # A lone frontend learns nothing from later ones.
        if len(self._rosters) > 1:
            self._at(self._now_s + HEARTBEAT_S, self._heartbeat)

    def _arrive(self, frontend: Peer, room: int, request: Request) -> None:
        roster, tokens = self._rosters[frontend], request.tokens()
        needs = Requirements(
            len(tokens), 0, 1, prefix=Prefix(tokens, "") if self._setup.cache_aware else None
        )
        route = choose(roster, needs)
        if route is None or route.prefill is None:
            raise SystemExit(f"a prompt of {request.length:,} tokens does not fit a worker's cache")
        assign(roster, route, needs, room, self._now_s)
        self._open[room] = route.prefill, self._now_s
        core = self._cores[route.prefill.id]
        submit = Submit(room, tokens, (), (0,), Sampling(0), core.info.peer, None)
        core.on_message(frontend, submit, self._now_s)
        self._flush(core)

    def _flush(self, core: WorkerCore) -> None:
        steps = self._steps[core.info.peer.id]
        while step := core.next_step(self._now_s):
            steps.append(step)
            if len(steps) == 1:
                self._start(core, step)
        self._deliver(core)

    def _start(self, core: WorkerCore, step: Step) -> None:
        tokens = SCALE * sum(len(chunk.tokens) for chunk in step.chunks)
        self._at(self._now_s + tokens / self._setup.tokens_per_s, self._finish, core)

    def _finish(self, core: WorkerCore) -> None:
        steps = self._steps[core.info.peer.id]
        core.finish_step([ChunkResult()] * len(steps.popleft().chunks), self._now_s)
        if steps:
            self._start(core, steps[0])
        self._flush(core)

    def _deliver(self, core: WorkerCore) -> None:
        for action in core.take_actions():
            match action:
                case Send(to, Status() as status):
                    self._rosters[to].update(status, self._now_s)
                case Send(_, Output(reports)):
                    for room in (each.room for each in reports if isinstance(each, PromptResult)):
                        worker, since_s = self._open.pop(room)
                        worker.prompt_tokens.charge(room, 0)
                        self._waits_s.append(self._now_s - since_s)
