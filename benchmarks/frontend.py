"""How many tokens one frontend process streams, and the CPU time that each one costs it.

python -m benchmarks.frontend [--streams 100 300 1000] [--routes chat messages] [--json FILE]

The frontend is the real one, with its defaults and a real Redis, alone on one core. On the other
cores, synthetic workers send it one delta per stream per step, and a raw client reads the streams
and checks each one's text. A frontend that falls behind puts several tokens in one write, which is
cheaper. So "flat out" sends a stream's next token only when the client has the one before, and
every row shows its tokens per write. The last two rows are the load that a model on a CPU gives.

With --plain-asgi, each flat-out case also runs without the fast path of runtime/http.py. That shows
what subclassing uvicorn's protocol gains.
"""

import argparse
import asyncio
import contextlib
import ctypes
import dataclasses
import gc
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import httpx
import orjson
import uvloop
from tokenizers import Tokenizer

from benchmarks.frontend_routes import ROUTES
from harness.redis_server import LocalRedis
from kvrelay.loading.checkpoint import locate, tokenizer_digest
from kvrelay.protocol.messages import (
    ROLES,
    Abort,
    Blocks,
    Delta,
    Load,
    Message,
    Output,
    Peer,
    Ping,
    PromptResult,
    RoleName,
    Status,
    Submit,
    WorkerInfo,
)
from kvrelay.protocol.sampling import Token
from kvrelay.runtime.http import free_port
from kvrelay.runtime.settings import DEFAULT_MODEL
from kvrelay.state.store import LEASE_S, Store
from kvrelay.transport.channel import Channel

PACED_TOKENS_PER_S = 30_000


@dataclass(frozen=True)
class Case:
    route: str
    streams: int
    steps: int
    steps_per_s: float | None
    """None is flat out."""
    plain_asgi: bool = False
    """Ask in HTTP/1.0, to which the frontend sends every token through ASGI's `send`."""

    @property
    def max_tokens(self) -> int:
        """The first and the last are not timed: they carry the costs of a request."""
        return self.steps + 2


class Script:
    """What every stream says: words, from a place in the vocabulary that its seed gives."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        texts = self._tokenizer.decode_batch([[i] for i in range(self._tokenizer.get_vocab_size())])
        self._words = [Token(i) for i, text in enumerate(texts) if text.strip().isalpha()]

    def token(self, seed: int, position: int) -> Token:
        return self._words[(seed * 7919 + position * 104729) % len(self._words)]

    def text(self, seed: int, length: int) -> str:
        return self._tokenizer.decode([self.token(seed, position).id for position in range(length)])


class SyntheticWorker:
    def __init__(self, role: RoleName, tokenizer: str, script: Script) -> None:
        self._script = script
        self.channel = Channel(f"synthetic-{role}", None, self._on_message)
        self.channel.listen("127.0.0.1", 0, "127.0.0.1")
        self._info = WorkerInfo(
            self.channel.peer, role, os.getpid(), "synthetic", tokenizer, 2**20, 2**20, 16, 1, 2**24
        )
        self._frontend = Peer("")
        self.orders: dict[int, Submit] = {}
        """The rooms that it decodes."""

    def step(self, orders: list[Submit], position: int) -> None:
        deltas = tuple([self._delta(order, position) for order in orders])
        self.channel.send(self._frontend, Output(deltas))

    def _delta(self, order: Submit, position: int) -> Delta:
        finish = "length" if position + 1 == order.sampling.max_tokens else None
        token = self._script.token(order.sampling.seed, position)
        return Delta(order.room, 0, position, token, finish)

    def _on_message(self, sender: Peer, message: Message) -> bool:
        self._frontend = sender
        if isinstance(message, Ping):
            load = Load(len(self.orders), 0, 0, 0, Blocks(self._info.num_blocks, 0, 0, 0))
            status = Status(message.sent_s, self._info, "ready", load, tuple(self.orders))
            self.channel.send(sender, status)
        elif isinstance(message, Submit):
            if message.decode == self.channel.peer:
                self.orders[message.room] = message
            result = PromptResult(message.room, 0, (), (self._delta(message, 0),))
            self.channel.send(sender, Output((result,)))
        elif isinstance(message, Abort):
            self.orders.pop(message.room, None)
        return True


class Progress:
    """How many events some streams have had, together."""

    def __init__(self) -> None:
        self.events = 0
        self._goal = 0
        self._reached = asyncio.Event()

    def add(self, events: int) -> None:
        self.events += events
        if self.events >= self._goal:
            self._reached.set()

    async def reach(self, events: int) -> None:
        self._goal = events
        while self.events < events:
            self._reached.clear()
            await self._reached.wait()


class Stream(asyncio.Protocol):
    """While the clock runs it only keeps and counts. `check` reads what it kept."""

    def __init__(self, case: Case, seed: int, progress: Progress) -> None:
        self._case, self._seed, self._progress = case, seed, progress
        self._route = ROUTES[case.route]
        self._received = bytearray()
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, uvloop.loop.TCPTransport)
        route = self._route
        rest = {"stream": True, "seed": self._seed, route.length_field: self._case.max_tokens}
        body = orjson.dumps(route.fields | rest)
        head = f"POST {route.path} HTTP/{'1.0' if self._case.plain_asgi else '1.1'}\r\n"
        head += f"host: x\r\nconnection: close\r\ncontent-length: {len(body)}"
        transport.write(f"{head}\r\n\r\n".encode() + body)

    def data_received(self, data: bytes) -> None:
        mark = self._route.mark
        unseen = max(0, len(self._received) - len(mark) + 1)  # A read may end inside a mark.
        self._received += data
        self._progress.add(self._received.count(mark, unseen))

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def check(self, script: Script) -> int:
        """Return the number of writes, which are HTTP chunks, that held the timed tokens."""
        chunks = self._received.partition(b"\r\n\r\n")[2].split(b"\r\n")[1::2]
        events = [
            (write, self._route.text_of(orjson.loads(event.partition(b"data: ")[2])))
            for write, chunk in enumerate(chunks)
            for event in chunk.split(b"\n\n")
            if self._route.mark in event and not event.endswith(b"[DONE]")
        ][-self._case.max_tokens :]
        text = "".join(text for _, text in events)
        if text != script.text(self._seed, self._case.max_tokens):
            raise SystemExit(f"stream {self._seed} is wrong, and ends {self._received[-300:]!r}")
        return len({write for write, _ in events[1:-1]})


@dataclass
class Rig:
    port: int
    cpu_clock: int
    """The frontend's, over all of its threads."""
    decode: SyntheticWorker
    script: Script

    async def measure(self, case: Case) -> dict[str, float]:
        # Flat out, two halves take turns, so that the frontend never waits for the client.
        groups = [Progress() for _ in range(1 if case.steps_per_s else min(2, case.streams))]
        streams = [Stream(case, seed, groups[seed % len(groups)]) for seed in range(case.streams)]
        first_cpu_s = self.cpu_s()
        for stream in streams:
            loop = asyncio.get_running_loop()
            await loop.create_connection(lambda stream=stream: stream, "127.0.0.1", self.port)
        opening_events = case.streams * ROUTES[case.route].opening_marks
        while len(self.decode.orders) < case.streams or (
            sum(group.events for group in groups) < opening_events
        ):
            await asyncio.sleep(0.01)
        orders = sorted(self.decode.orders.values(), key=lambda order: order.sampling.seed)

        started_s, started_cpu_s = time.monotonic(), self.cpu_s()
        await asyncio.gather(
            *(self._feed(case, orders[i :: len(groups)], each) for i, each in enumerate(groups))
        )
        elapsed_s, cpu_s = time.monotonic() - started_s, self.cpu_s() - started_cpu_s

        self.decode.step(orders, case.max_tokens - 1)
        self.decode.orders.clear()
        for stream in streams:
            await stream.closed.wait()
        request_cpu_s = (self.cpu_s() - first_cpu_s - cpu_s) / case.streams
        tokens, writes = case.streams * case.steps, 0
        for stream in streams:
            writes += stream.check(self.script)
            await asyncio.sleep(0)  # The workers must go on answering heartbeats.
        return {
            "tokens_per_s": tokens / elapsed_s,
            "cpu_us_per_token": 1e6 * cpu_s / tokens,
            "tokens_per_write": tokens / writes,
            "cpu_us_per_request": 1e6 * request_cpu_s,
        }

    def cpu_s(self) -> float:
        return time.clock_gettime(self.cpu_clock)

    async def _feed(self, case: Case, orders: list[Submit], progress: Progress) -> None:
        started_s, before = time.monotonic(), progress.events
        for position in range(1, case.steps + 1):
            if case.steps_per_s:
                await asyncio.sleep(started_s + position / case.steps_per_s - time.monotonic())
            self.decode.step(orders, position)
            if not case.steps_per_s or position == case.steps:
                await progress.reach(before + position * len(orders))


@contextlib.asynccontextmanager
async def start(model: str, redis_url: str) -> AsyncIterator[Rig]:
    folder, port = locate(model, None, weights=False), free_port()
    *own_cores, frontend_core = sorted(os.sched_getaffinity(0))
    command = [sys.executable, "-m", "kvrelay.cli", "frontend", "--model", model]
    command += ["--port", str(port), "--redis-url", redis_url]
    os.sched_setaffinity(0, [frontend_core])
    with _running(command) as frontend:
        os.sched_setaffinity(0, own_cores or [frontend_core])
        script, store = Script(folder), await Store.connect(redis_url)
        prefill, decode = (SyntheticWorker(r, tokenizer_digest(folder), script) for r in ROLES)
        cpu_clock = ctypes.c_int()
        ctypes.CDLL(None).clock_getcpuclockid(frontend.pid, ctypes.byref(cpu_clock))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(_serve(worker, store)) for worker in (prefill, decode)]
            await _wait_until_ready(port, frontend)
            yield Rig(port, cpu_clock.value, decode, script)
            for task in tasks:
                task.cancel()
        await store.close()


@contextlib.contextmanager
def _running(command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    """Its log, a line for each request, is shown only after a failure."""
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            yield process
        except Exception:
            log.seek(0)
            print(log.read()[-2000:].decode(errors="replace"), file=sys.stderr)
            raise
        finally:
            process.kill()


async def _serve(worker: SyntheticWorker, store: Store) -> None:
    async with asyncio.TaskGroup() as group:
        group.create_task(worker.channel.run())
        while True:
            await store.renew_worker(worker.channel.peer.id, worker.channel.peer.address)
            await asyncio.sleep(LEASE_S / 3)


async def _wait_until_ready(port: int, frontend: subprocess.Popen[bytes]) -> None:
    async with httpx.AsyncClient(trust_env=False) as client:
        while frontend.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if (await client.get(f"http://127.0.0.1:{port}/ready")).is_success:
                    return
            await asyncio.sleep(0.2)
    raise RuntimeError("the frontend has exited")


def cases(
    routes: list[str], stream_counts: list[int], tokens: int, plain_asgi: bool
) -> Iterator[Case]:
    for route in routes:
        for paced in (False, True):
            for streams in stream_counts:
                pace = PACED_TOKENS_PER_S / streams if paced else None
                yield (case := Case(route, streams, max(1, tokens // streams), pace))
                if plain_asgi and not paced:
                    yield dataclasses.replace(case, plain_asgi=True)
    yield Case(routes[0], 1, 280, 70)
    yield Case(routes[0], 16, 100, 25)


async def run(options: argparse.Namespace, redis_url: str) -> None:
    rows = []
    async with start(options.model, redis_url) as rig:
        for route in options.routes:
            await rig.measure(Case(route, 16, 100, None))  # A warm-up.
        print("route        streams  steps/s  tokens/s  CPU us/token  tokens/write  CPU us/request")
        chosen = list(cases(options.routes, options.streams, options.tokens, options.plain_asgi))
        runs: dict[Case, list[dict[str, float]]] = {case: [] for case in chosen}
        # A machine's speed drifts, so the cases take turns.
        for case in chosen * options.repeats:
            async with asyncio.timeout(60 + case.streams * case.steps / 1000):
                runs[case].append(await rig.measure(case))
            if len(runs[case]) < options.repeats:
                continue
            figures = {name: median(each[name] for each in runs[case]) for name in runs[case][0]}
            rows.append(dataclasses.asdict(case) | figures | {"runs": runs[case]})
            pace = f"{case.steps_per_s:.0f}" if case.steps_per_s else "flat out"
            line = "{:<12}{:>8}{:>9}{:>10,.0f}{:>14.1f}{:>14.2f}{:>16,.0f}"
            route = f"{case.route:.6} ASGI" if case.plain_asgi else case.route
            print(line.format(route, case.streams, pace, *figures.values()), flush=True)
        idle_s, started_cpu_s = 3, rig.cpu_s()
        await asyncio.sleep(idle_s)
        idle_share = (rig.cpu_s() - started_cpu_s) / idle_s
        print(f"idle: {idle_share:.2%} of a core")
    if options.json:
        options.json.write_bytes(orjson.dumps({"cases": rows, "idle_core_share": idle_share}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--streams", type=int, nargs="*", default=[100, 300, 1000])
    parser.add_argument("--routes", choices=ROUTES, nargs="+", default=list(ROUTES))
    parser.add_argument("--tokens", type=int, default=75_000, help="timed in each case")
    parser.add_argument("--repeats", type=int, default=1, help="report the median of this many")
    parser.add_argument("--plain-asgi", action="store_true", help="also run without the fast path")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    gc.set_threshold(50_000)
    with LocalRedis() as redis:
        uvloop.run(run(options, redis.url))


if __name__ == "__main__":
    main()
