"""A peer's GPU memory is mapped while the peer lives. NIXL is real, and CUDA's driver is not."""

import ctypes
import os
import queue
import threading
from collections import Counter

import msgspec
import pytest
import torch

from harness.gpu.rig import hear, spawn
from harness.ops import kv_cache
from kvrelay.protocol.actions import Connect, Gone, Linked, Write, Written
from kvrelay.transport import cuda_ipc
from kvrelay.transport.agent import Agent
from kvrelay.transport.ucx import UcxLog
from tests.support.tiers import exhaustive

ALLOCATION_BYTES, ALREADY_MAPPED, INVALID = 1 << 20, 208, 1


class Driver:
    """What CUDA documents. A handle is an address, with zeros in it as real ones have."""

    def __init__(self, counts=True):
        self.opens, self._counts = Counter(), counts

    def cuMemGetAddressRange_v2(self, base, size, address):
        base[0], size[0] = address.value // ALLOCATION_BYTES * ALLOCATION_BYTES, ALLOCATION_BYTES
        return 0

    def cuIpcGetMemHandle(self, handle, base):
        ctypes.memmove(handle, base.value.to_bytes(64, "big"), 64)
        return INVALID if base.value % ALLOCATION_BYTES else 0

    def cuIpcOpenMemHandle_v2(self, address, handle, flags):
        if not (base := int.from_bytes(bytes(handle), "big")):
            return INVALID
        if self.opens[base] and not self._counts:
            return ALREADY_MAPPED
        self.opens[base] += 1
        address[0] = base
        return 0

    def cuIpcCloseMemHandle(self, address):
        self.opens[address.value] -= 1
        return 0


def use(monkeypatch, driver):
    monkeypatch.setattr(cuda_ipc, "_driver", lambda: driver)
    return driver


def test_each_allocation_is_held_once_and_let_go_once(monkeypatch):
    driver, bases = use(monkeypatch, Driver()), (1 << 40, 1 << 41)
    handles = cuda_ipc.export(base + 512 for base in bases)
    mappings = cuda_ipc.Mappings((*handles, bytes(64), b"short"))
    assert driver.opens == Counter(bases)
    mappings.close()
    mappings.close()
    assert driver.opens == Counter()


def test_a_driver_that_does_not_count_is_left_to_ucx(monkeypatch, caplog):
    driver = use(monkeypatch, Driver(counts=False))
    cuda_ipc.Mappings(cuda_ipc.export([1 << 40]))
    assert driver.opens == Counter()
    assert "each write maps anew" in caplog.text


def test_with_ucxs_cache_on_nothing_else_is_mapped(monkeypatch):
    driver = use(monkeypatch, Driver())
    monkeypatch.setenv("UCX_CUDA_IPC_CACHE", "y")
    cuda_ipc.Mappings(cuda_ipc.export([1 << 40]))
    assert driver.opens == Counter()


@pytest.mark.parametrize(("given", "seen"), [({}, "n"), ({"UCX_CUDA_IPC_CACHE": "y"}, "y")])
def test_ucx_caches_no_mapping_unless_the_user_asks(monkeypatch, given, seen):
    monkeypatch.setattr(os, "environ", dict(given))
    with UcxLog().configured(cuda_ipc.UCX_VARIABLES):
        assert os.environ["UCX_CUDA_IPC_CACHE"] == seen
    assert os.environ == given


def _side(name, writer, pipe):
    os.environ |= {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "FATAL"}
    from kvrelay.transport.mover import Mover

    driver, events = Driver(), queue.SimpleQueue()
    cuda_ipc._driver = lambda: driver
    mover = Mover(
        name, kv_cache(torch.zeros(4, 1, 1, 2, 4, 4)), events.put, sends=name == "prefill"
    )
    mover._own = msgspec.structs.replace(mover._own, ipc_handles=cuda_ipc.export([1 << 40]))
    threading.Thread(target=mover.run, daemon=True).start()

    def report_after(kind):
        while not isinstance(events.get(), kind):
            pass
        pipe.send(driver.opens.total())

    pipe.send(msgspec.msgpack.encode(mover._own))
    peer = "decode" if name == "prefill" else "prefill"
    mover.do(Connect(peer, pipe.recv()))
    report_after(Linked)
    if name != writer:
        pipe.recv()
        os._exit(0)
    mover.do(Write(peer, 1, 0, (0,), (1,)))
    report_after(Written)
    report_after(Gone)


@pytest.mark.parametrize("writer", ["decode", exhaustive("prefill")])
def test_a_writer_of_either_role_lets_go_of_a_dead_peers_memory(writer):
    with spawn(_side, ("prefill", writer), ("decode", writer)) as pipes:
        agents = [hear(pipe) for pipe in pipes]
        assert all(msgspec.msgpack.decode(agent, type=Agent).ipc_handles for agent in agents)
        for pipe, agent in zip(pipes, reversed(agents), strict=True):
            pipe.send(agent)
        assert [hear(pipe) for pipe in pipes] == [1, 0], "only prefill makes trial writes"
        survivor, victim = pipes if writer == "prefill" else reversed(pipes)
        assert hear(survivor) == 1
        victim.send("die")
        assert hear(survivor) == 0
