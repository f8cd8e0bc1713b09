"""Blocks move through NIXL between two processes' pools, in each way that could free a dead one's.

Each way is timed for a short and a long prompt, on an idle GPU and beside a step's worth of work.
Then the receiver is killed, and its memory is watched. See transport/cuda_ipc.py.

UCX tests a GPU by mapping one allocation of the first peer that it meets there, and keeps that
while it knows the peer. If it were the pool, no way would pay for a mapping, as a later peer does.
So the sender first meets a process that takes no other part.
"""

import importlib.util
import math
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import msgspec
import numpy as np
import psutil
import torch

from harness.gpu.rig import TIMEOUT_S, Checks, Rig, Skipped, hear, spawn
from harness.ops import kv_cache
from harness.waiting import wait_until
from kvrelay.protocol.actions import Connect, Gone, Landed, Linked, Write, Written
from kvrelay.transport.agent import Agent

_ROUNDS = 3
_WATCH_S = 3


@dataclass(frozen=True)
class Way:
    cached: bool = True
    """Whether UCX keeps its mapping."""
    held: bool = False
    """Whether the mover keeps one."""
    replaced: bool = False
    """Whether the writer is a process apart from the steps, which ends when its peer does."""
    staged: bool = False
    """Whether the receiver exports only a small buffer, and copies from there into its pool."""


WAYS = {
    "the workers' way, a mapping held while the peer lives": Way(cached=False, held=True),
    "UCX's cache": Way(),
    "a mapping for each write": Way(cached=False),
    "a writer that is replaced": Way(replaced=True),
    "a staging buffer": Way(staged=True),
}


def checks(rig: Rig) -> Checks:
    if not importlib.util.find_spec("nixl"):
        raise Skipped("NIXL is not installed")
    for label, way in WAYS.items():
        yield label, partial(check_way, rig, way)


def check_way(rig: Rig, way: Way) -> str:
    devices = rig.pick(("cuda:0", f"cuda:{min(1, torch.cuda.device_count() - 1)}"), ("cpu", "cpu"))
    sides = {"sender": devices[0], "receiver": devices[1], "first": devices[1]}
    with spawn(_serve, *((rig, way, *side) for side in sides.items())) as pipes:
        sender, receiver, first = (partial(_ask, pipe) for pipe in pipes)
        sender("connect", "first", first("agent"))
        receiver("connect", "sender", sender("agent"))
        sender("connect", "receiver", receiver("agent"))
        transport, times = sender("linked"), []
        for count in rig.pick((15, 500), (1, 3)):
            move = partial(_move_s, rig, way, sender, receiver, count)
            idle_s = min(move() for _ in range(_ROUNDS))
            with _busy(rig, devices[0]) if way.replaced else _busy_there(sender):
                busy_s = np.median([move() for _ in range(_ROUNDS)])
            times.append(f"{count} blocks in {1e3 * idle_s:.2f} ms, {1e3 * busy_s:.2f} when busy")
        assert receiver("intact"), "the receiver's pool does not hold what was sent, and only that"
        rate = count * _block_bytes(rig) / idle_s
        freed_s = _kill_and_watch(rig, way, devices[1], sender, receiver)
    freed = f"in {freed_s:.2f} s" if freed_s < math.inf else f"not in {_WATCH_S} s"
    found = (
        f"{devices[0]} to {devices[1]} over {transport}, {rate / 1e9:.1f} GB/s: "
        f"{'; '.join(times)}; a killed receiver's pool is free {freed}"
    )
    assert freed_s < math.inf or not way.held, found
    return found


def _shape(rig: Rig) -> tuple[int, ...]:
    """4 GiB of Llama-3-8B's blocks."""
    return rig.pick((2048, 8, 32, 2, 16, 128), (8, 2, 2, 2, 16, 16))


def _block_bytes(rig: Rig) -> int:
    return 2 * math.prod(_shape(rig)[1:])


def _staging_blocks(rig: Rig) -> int:
    return rig.pick(128, 2)


def _move_s(rig: Rig, way: Way, sender: Callable, receiver: Callable, count: int) -> float:
    """What the two sides themselves take, without the time to ask them."""
    random, took_s = np.random.default_rng(0), 0.0
    sources, targets = (random.permutation(_shape(rig)[0])[:count].tolist() for _ in range(2))
    size = _staging_blocks(rig) if way.staged else count
    for at in range(0, count, size):
        part = sources[at : at + size], targets[at : at + size]
        took_s += sender("write", part[0], range(len(part[0])) if way.staged else part[1])
        took_s += receiver("receive", *part)
    return took_s


def _kill_and_watch(rig: Rig, way: Way, device: str, sender: Callable, receiver: Callable) -> float:
    """A rehearsal takes the memory for free once the process has ended."""
    victim, writer = psutil.Process(receiver("pid")), sender("pid")
    # The receiver's CUDA context goes in any case, but is far smaller than this.
    pool_bytes = _shape(rig)[0] * _block_bytes(rig)
    goal_bytes = 0 if rig.rehearsal else _free_bytes(device) + pool_bytes * 3 // 4

    def is_free() -> bool:
        return not victim.is_running() if rig.rehearsal else _free_bytes(device) >= goal_bytes

    victim.kill()
    killed_s = time.perf_counter()
    if way.replaced:
        sender("gone")
        goal_bytes += pool_bytes * (device == str(rig.device))  # The writer's own goes too.
        os.kill(writer, signal.SIGKILL)
    with suppress(TimeoutError):
        wait_until(is_free, "memory", rig.pick(_WATCH_S, TIMEOUT_S))
        return time.perf_counter() - killed_s
    return math.inf


def _free_bytes(device: str) -> int:
    return torch.cuda.mem_get_info(device)[0]


@contextmanager
def _busy(rig: Rig, device: str) -> Iterator[None]:
    """Keeps tens of milliseconds of products queued on a stream of their own, as steps do."""
    side, stop = rig.pick(8192, 8), threading.Event()
    a, b, c = torch.ones(3, side, side, dtype=torch.bfloat16, device=device)
    rig.synchronize()
    stream, started = None if rig.rehearsal else torch.cuda.Stream(device), threading.Event()

    def work() -> None:
        while not stop.wait(rig.pick(0, 0.01)) or not started.is_set():
            with torch.cuda.stream(stream):
                for _ in range(20):
                    torch.mm(a, b, out=c)
            started.set()
            if stream:
                stream.synchronize()

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    assert started.wait(TIMEOUT_S)
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextmanager
def _busy_there(side: Callable) -> Iterator[None]:
    side("begin_work")
    yield
    side("end_work")


def _ask(pipe: Connection, method: str, *arguments: Any) -> Any:
    pipe.send((method, arguments))
    return hear(pipe)


def _serve(rig: Rig, way: Way, name: str, device: str, pipe: Connection) -> None:
    side = _Side(rig, way, name, device)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(side, method)(*arguments))


class _Side:
    """One process's pool and mover. No two blocks of the sender's are alike."""

    def __init__(self, rig: Rig, way: Way, name: str, device: str) -> None:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
        os.environ.setdefault("NIXL_LOG_LEVEL", "FATAL")
        os.environ.pop("UCX_CUDA_IPC_CACHE", None)
        if not (way.held or rig.rehearsal):
            os.environ["UCX_CUDA_IPC_CACHE"] = "y" if way.cached else "n"
        from kvrelay.transport.mover import Mover

        self._rig, self._way, self._device = rig, way, device
        if not rig.rehearsal:
            torch.cuda.set_device(device)
        shape = (1, *_shape(rig)[1:]) if name == "first" else _shape(rig)
        self._pool = self._exported = torch.zeros(shape, dtype=torch.int16, device=device)
        self._sources = np.full(len(self._pool), -1)
        """For each block, the sender's that it should hold."""
        if name == "sender":
            for index, block in enumerate(self._pool):
                block.copy_(self._pattern(index))
        elif way.staged:
            self._exported = torch.zeros_like(self._pool[: _staging_blocks(rig)])
        self._settle()
        self._events: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._mover = Mover(
            name, kv_cache(self._exported), self._events.put, sends=name == "sender"
        )
        threading.Thread(target=self._mover.run, daemon=True).start()

    def pid(self) -> int:
        return os.getpid()

    def agent(self) -> bytes:
        agent = msgspec.msgpack.decode(self._mover.agent, type=Agent)
        handles = agent.ipc_handles if self._way.held else ()
        return msgspec.msgpack.encode(msgspec.structs.replace(agent, ipc_handles=handles))

    def connect(self, peer: str, agent: bytes) -> None:
        self._mover.do(Connect(peer, agent))

    def linked(self) -> str:
        return self._next(Linked).transport

    def gone(self) -> None:
        self._next(Gone)

    def begin_work(self) -> None:
        self._work = _busy(self._rig, self._device)
        self._work.__enter__()

    def end_work(self) -> None:
        self._work.__exit__(None, None, None)

    def write(self, sources: list[int], targets: list[int]) -> float:
        started_s = time.perf_counter()
        self._mover.do(Write("receiver", 1, 0, tuple(sources), tuple(targets)))
        assert self._next(Written).ok, "a write failed"
        return time.perf_counter() - started_s

    def receive(self, sources: list[int], targets: list[int]) -> float:
        self._next(Landed)
        self._sources[targets], started_s = sources, time.perf_counter()
        if self._way.staged:
            self._pool[targets] = self._exported[: len(targets)]
            self._settle()
        return time.perf_counter() - started_s

    def intact(self) -> bool:
        return all(
            torch.equal(block, self._pattern(source)) if source >= 0 else not block.any()
            for block, source in zip(self._pool, self._sources.tolist(), strict=True)
        )

    def _pattern(self, block: int) -> torch.Tensor:
        shape = self._pool.shape[1:]
        numbers = torch.arange(shape.numel(), dtype=torch.int32, device=self._device) + 1 + block
        return (numbers % 30011).to(torch.int16).view(shape)

    def _settle(self) -> None:
        if not self._rig.rehearsal:
            torch.cuda.synchronize(self._device)

    def _next(self, kind: type) -> Any:
        while not isinstance(event := self._events.get(timeout=TIMEOUT_S), kind):
            pass
        return event
