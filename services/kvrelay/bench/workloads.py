"""The workloads whose prompts are random token ids, and the choice among all workloads."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path

from kvrelay.bench import goodput
from kvrelay.bench.arrivals import closed_loop, open_loop, poisson_pattern
from kvrelay.bench.client import Client
from kvrelay.bench.prompts import Prompts, Request
from kvrelay.bench.settings import WORKLOAD_NAMES, MeasureSettings
from kvrelay.bench.summary import (
    cached_share,
    gaps_ms,
    median,
    output_tok_s,
    pause_ms,
    percentile,
    stream_tok_s,
    ttfts_ms,
)
from kvrelay.bench.text_workloads import Agent, Code, Edit, Prose
from kvrelay.bench.trace import read_trace, replay
from kvrelay.bench.workload import Context, Measured, Workload
from kvrelay.runtime.errors import StartupError

_DEFAULT_NAMES = WORKLOAD_NAMES[:4]
_CHAT_LENGTHS = (226, 204)
"""The mean prompt and answer of the chat benchmark that LMDeploy published."""


class IdWorkload(Workload):
    @abstractmethod
    async def send_ids(self, client: Client, prompts: Prompts) -> Measured: ...

    async def send(self, context: Context) -> Measured:
        return await self.send_ids(context.client, context.prompts)

    def _ordinary(self, prompts: Prompts, count: int) -> list[Request]:
        return [prompts.request(*self.lengths) for _ in range(count)]

    @property
    def _in_out(self) -> str:
        return f"{self.lengths[0]:,} in, {self.lengths[1]:,} out"


class Single(IdWorkload):
    lengths = (64, 128)

    def plan(self) -> None:
        self.requests = self.settings.requests or 3
        self.shape = f"{self.requests} requests in turn, {self._in_out}"

    async def send_ids(self, client: Client, prompts: Prompts) -> Measured:
        streams = await closed_loop(client, [self._ordinary(prompts, self.requests)])
        return {"single_tok_s": stream_tok_s(streams)}


class Long(Single):
    def plan(self) -> None:
        self.lengths = (self.settings.long_tokens, 1)
        super().plan()

    async def send_ids(self, client: Client, prompts: Prompts) -> Measured:
        streams = await closed_loop(client, [self._ordinary(prompts, self.requests)])
        return {"long_ttft_ms": median(ttfts_ms(streams))}


class Chat(IdWorkload):
    lengths = _CHAT_LENGTHS

    def plan(self) -> None:
        self._clients, self._each = self.settings.clients or 16, self.settings.requests_per_client
        self.requests = self._clients * self._each
        self.shape = f"{self._clients} clients, {self.requests} requests, {self._in_out}"

    async def send_ids(self, client: Client, prompts: Prompts) -> Measured:
        queues = [self._ordinary(prompts, self._each) for _ in range(self._clients)]
        streams = await closed_loop(client, queues)
        return {"chat_tok_s": output_tok_s(streams), "chat_pause_ms": pause_ms(streams)}


class Mixed(IdWorkload):
    lengths = (32, 384)
    first_visit_s, between_visits_s = 2.0, 4.0

    def plan(self) -> None:
        self._clients, self._visits = self.settings.clients or 8, self.settings.requests or 3
        self.requests = self._clients + self._visits
        self.shape = (
            f"{self._clients} streams, {self._in_out}; "
            f"{self._visits} prompts of {self.settings.long_tokens:,}"
        )

    async def send_ids(self, client: Client, prompts: Prompts) -> Measured:
        queues = [self._ordinary(prompts, 1) for _ in range(self._clients)]
        times_s = [self.first_visit_s + self.between_visits_s * k for k in range(self._visits)]
        arrivals = [(at_s, prompts.request(self.settings.long_tokens, 1)) for at_s in times_s]
        streams, visits = await asyncio.gather(
            closed_loop(client, queues), open_loop(client, arrivals)
        )
        return {
            "mixed_p50_gap_ms": median(gaps_ms(streams)),
            "mixed_pause_ms": pause_ms(streams),
            "mixed_ttft_ms": median(ttfts_ms(visits)),
        }


class Prefix(IdWorkload):
    lengths = (64, 32)

    def plan(self) -> None:
        given = self.settings
        self._clients, self.requests = given.clients or 4, given.requests or 32
        self.shape = (
            f"{self._clients} clients, {self.requests} requests, "
            f"{given.prefix_groups} prefixes of {given.prefix_tokens:,} + {self._in_out}"
        )

    async def send_ids(self, client: Client, prompts: Prompts) -> Measured:
        groups, length = self.settings.prefix_groups, self.settings.prefix_tokens
        requests = [
            Request(prompts.block(index % groups, length) + own.prompt, own.output_tokens)
            for index, own in enumerate(self._ordinary(prompts, self.requests))
        ]
        # Each prefix is sent once before any request that could reuse it.
        cold = await closed_loop(client, [iter(requests[:groups])] * self._clients)
        warm = await closed_loop(client, [iter(requests[groups:])] * self._clients)
        return {
            "prefix_cold_ttft_ms": median(ttfts_ms(cold)),
            "prefix_ttft_ms": median(ttfts_ms(warm)),
            "prefix_cached_share": cached_share(cold + warm),
        }


class Trace(IdWorkload):
    lengths = (0, 0)

    def plan(self) -> None:
        given = self.settings
        if not given.trace:
            raise StartupError("the trace workload needs --trace FILE")
        self._entries = read_trace(given.trace, given.trace_block_tokens, given.requests)
        self.requests = len(self._entries)
        self.shape = (
            f"{self.requests:,} requests of {Path(given.trace).name}, speed x{given.speedup:g}, "
            f"lengths x{given.length_scale:g}; {self.targets}"
        )

    async def send_ids(self, client: Client, prompts: Prompts) -> Measured:
        streams = await open_loop(client, replay(self._entries, self.settings, prompts))
        return {
            "trace_met_share": self.targets.met_share(streams),
            "trace_p90_ttft_ms": percentile(ttfts_ms(streams), 90),
            "trace_cached_share": cached_share(streams),
        }


class Poisson(IdWorkload):
    lengths = _CHAT_LENGTHS

    def plan(self) -> None:
        self.requests = self.settings.requests or 40
        self.shape = f"{self.settings.rate:g}/s, {self._mix}"

    async def send_ids(self, client: Client, prompts: Prompts) -> Measured:
        streams = await open_loop(client, self._arrivals(prompts, self.settings.rate))
        return {
            "poisson_met_share": self.targets.met_share(streams),
            "poisson_p90_ttft_ms": percentile(ttfts_ms(streams), 90),
            "poisson_pause_ms": pause_ms(streams),
        }

    def _arrivals(self, prompts: Prompts, rate: float) -> list[tuple[float, Request]]:
        given, (ordinary, output) = self.settings, self.lengths
        return [
            (at_s / rate, prompts.request(given.long_tokens if is_long else ordinary, output))
            for at_s, is_long in poisson_pattern(self.requests, given.long_share, given.pattern)
        ]

    @property
    def _mix(self) -> str:
        given = self.settings
        longs = round(self.requests * given.long_share)
        return (
            f"{self.requests} requests, {self._in_out}, {longs} with {given.long_tokens:,} in; "
            f"{self.targets}" + (f"; pattern {given.pattern}" if given.pattern else "")
        )


class Goodput(Poisson):
    def plan(self) -> None:
        super().plan()
        self.shape = f"trials of {self._mix}"
        self._start = self.settings.rate, goodput.WIDEST_STEP

    async def measure(self, context: Context) -> None:
        given, client, run = self.settings, context.client, context.run
        idle = goodput.IdleProbe(client, Prompts(given.vocab_size), run.notes.append)
        await idle.calibrate()
        rate: float | None
        rate, first_step = self._start
        while rate and len(run.trials) < given.max_trials:
            context.announce(f"trial {len(run.trials) + 1} at {rate:.3g}/s")
            arrivals = self._arrivals(context.prompts, rate)
            run.trials.append(await goodput.run_trial(client, rate, arrivals, self.targets))
            if not run.trials[-1].passed:
                await idle.wait()
            rate = goodput.next_rate(run.trials, first_step, given.resolution)
        goodput.conclude(run, self.requests, given.resolution)
        passed, failed = goodput.bracket(run.trials)
        if passed and failed:  # The next repeat need only look nearby.
            self._start = passed.rate_req_s, 1 + given.resolution


_ON_IDS = Single, Long, Chat, Mixed, Poisson, Prefix, Trace, Goodput
_KINDS: dict[str, Callable[[MeasureSettings], Workload]] = dict(
    zip(WORKLOAD_NAMES, (*_ON_IDS, Prose, Code, Edit, Agent), strict=True)
)


def chosen_workloads(settings: MeasureSettings) -> dict[str, Workload]:
    names = [name.lower() for name in settings.workload]
    if unknown := [name for name in names if name not in _KINDS]:
        raise StartupError(f"no workload is named {unknown[0]!r}; choose from {', '.join(_KINDS)}")
    if settings.trace:
        names.append("trace")
    return {name: _KINDS[name](settings) for name in dict.fromkeys(names or _DEFAULT_NAMES)}
