"""Scattered blocks move through NIXL from one process's pool to another's."""

import importlib.util
import os
import queue
import threading
import time
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from harness.gpu.rig import TIMEOUT_S, Checks, Rig, Skipped, hear, spawn
from harness.ops import kv_cache
from kvrelay.protocol.actions import Connect, Landed, Linked, Write, Written

_ROUNDS = 3


def checks(rig: Rig) -> Checks:
    yield "blocks arrive intact, and touch no others", partial(check_handoff, rig)


def check_handoff(rig: Rig) -> str:
    if not importlib.util.find_spec("nixl"):
        raise Skipped("NIXL is not installed")
    devices = rig.pick(("cuda:0", f"cuda:{min(1, torch.cuda.device_count() - 1)}"), ("cpu", "cpu"))
    shape = rig.pick((256, 8, 32, 2, 16, 128), (8, 2, 2, 2, 16, 16))
    sides = ("sender", devices[0], shape), ("receiver", devices[1], shape)
    with spawn(_side, *sides) as pipes:
        for pipe, agent in zip(pipes, [hear(pipe) for pipe in reversed(pipes)], strict=True):
            pipe.send(agent)
        (transport, bytes_per_s), (intact, limit) = map(hear, pipes)
    assert intact, "the receiver's pool does not hold what was sent"
    return (
        f"{devices[0]} to {devices[1]} over {transport}: {bytes_per_s / 1e9:.1f} GB/s; "
        f"a copy within one device makes {limit / 1e9:.1f} GB/s"
    )


def _side(name: str, device: str, shape: tuple[int, ...], pipe: Connection) -> None:
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    os.environ.setdefault("NIXL_LOG_LEVEL", "FATAL")
    from kvrelay.transport.mover import Mover

    def settle() -> None:
        if device != "cpu":
            torch.cuda.synchronize(device)

    if device != "cpu":
        torch.cuda.set_device(device)
    # Both sides make the sender's pool. No two of its blocks are alike.
    pattern = torch.arange(np.prod(shape), dtype=torch.int32, device=device) % 30011
    pattern = pattern.to(torch.int16).view(shape)
    cache = pattern if name == "sender" else torch.zeros_like(pattern)
    random, count = np.random.default_rng(0), shape[0] // 2
    sources, targets = (random.permutation(shape[0])[:count].tolist() for _ in range(2))
    settle()

    events: queue.SimpleQueue[object] = queue.SimpleQueue()

    def next_event(kind: type) -> Any:
        while not isinstance(event := events.get(timeout=TIMEOUT_S), kind):
            pass
        return event

    mover = Mover(name, kv_cache(cache), events.put, sends=name == "sender")
    threading.Thread(target=mover.run, daemon=True).start()
    pipe.send(mover.agent)
    mover.do(Connect("receiver" if name == "sender" else "sender", pipe.recv()))
    times_s = []
    if name == "sender":
        transport = next_event(Linked).transport
        for index in range(_ROUNDS):
            started_s = time.perf_counter()
            mover.do(Write("receiver", 1, index, tuple(sources), tuple(targets)))
            assert next_event(Written).ok, "a write failed"
            times_s.append(time.perf_counter() - started_s)
        pipe.send((transport, count * cache[0].nbytes / min(times_s)))
    else:
        for _ in range(_ROUNDS):
            next_event(Landed)
        expected = torch.zeros_like(pattern)
        expected[targets] = pattern[sources]
        intact = torch.equal(cache, expected)
        for _ in range(_ROUNDS):
            started_s = time.perf_counter()
            expected.copy_(pattern)
            settle()
            times_s.append(time.perf_counter() - started_s)
        pipe.send((intact, pattern.nbytes / min(times_s)))
    pipe.recv()  # The other side may still need this one, so it stays until it is killed.
