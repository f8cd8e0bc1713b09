"""A mover on fake_cuda.c's GPU. It answers each line of JSON, a method's name and arguments."""

import ctypes
import json
import logging
import queue
import sys
import threading
from types import SimpleNamespace

import msgspec
import torch

from harness.ops import kv_cache
from kvrelay.protocol import actions
from kvrelay.transport import mover

driver = ctypes.CDLL("libcuda.so.1")
GPU = torch.device("cuda", 0)


def allocate(size, **_):
    address = ctypes.c_void_p()
    assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)) == 0
    return SimpleNamespace(device=GPU, is_cuda=True, nbytes=size, data_ptr=lambda: address.value)


class Side:
    def __init__(self, name):
        layout = kv_cache(torch.empty(1, 2, 8, 2, 16, 128, dtype=torch.int16)).layout
        self._pool, self._block_bytes = allocate(4 * layout.block_bytes), layout.block_bytes
        cuda = SimpleNamespace(set_device=id, synchronize=lambda _: driver.cuCtxPushCurrent_v2())
        mover.torch = SimpleNamespace(zeros=allocate, uint8=None, cuda=cuda)
        cache, self._events = SimpleNamespace(layout=layout, tensor=self._pool), queue.SimpleQueue()
        self._mover = mover.Mover(name, cache, self._events.put, sends=name == "prefill")
        threading.Thread(target=self._mover.run, daemon=True).start()

    def agent(self):
        return self._mover.agent.hex()

    def forget_handles(self):
        own = msgspec.structs.replace(self._mover._own, ipc_handles=())
        self._mover.agent = msgspec.msgpack.encode(own)

    def connect(self, peer, agent):
        self._mover.do(actions.Connect(peer, bytes.fromhex(agent)))

    def write(self, peer, byte):
        """From block 0, which is filled with this, to block 1."""
        ctypes.memset(self._pool.data_ptr(), byte, self._block_bytes)
        self._mover.do(actions.Write(peer, 1, 0, (0,), (1,)))
        return self._next("Written").ok

    def received(self):
        self._next("Landed")
        size = self._block_bytes
        return list(set(ctypes.string_at(self._pool.data_ptr() + size, size)))

    def linked(self, peer):
        while (event := self._next("Linked")).peer_id != peer:
            pass
        return event.transport

    def gone(self):
        self._next("Gone")

    def count(self, name):
        return ctypes.c_size_t.in_dll(driver, name).value

    def _next(self, kind):
        while type(event := self._events.get(timeout=60)).__name__ != kind:
            pass
        return event


if __name__ == "__main__":
    logging.basicConfig()
    side = Side(sys.argv[1])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(side, method)(*arguments)), flush=True)
