"""What two real movers make of a write that fails although both are alive."""

import os
import queue
import threading

import pytest
import torch

from harness.gpu.rig import hear, spawn
from harness.ops import kv_cache
from kvrelay.protocol.actions import Connect, Gone, Linked, Write, Written

OUTSIDE_THE_POOL = 2**30


def _side(name, pipe):
    os.environ |= {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "FATAL"}
    from kvrelay.transport.mover import Mover

    events, cache = queue.SimpleQueue(), kv_cache(torch.zeros(4, 1, 1, 2, 4, 4))
    mover = Mover(name, cache, events.put, sends=name == "prefill")
    threading.Thread(target=mover.run, daemon=True).start()
    pipe.send(mover.agent)
    while True:
        action, awaited = pipe.recv()
        if action:
            mover.do(action)
        while not isinstance(event := events.get(), awaited):
            pass
        pipe.send(event)


@pytest.mark.exhaustive
def test_decode_keeps_the_link_and_prefill_closes_it_without_proof_of_a_disconnect():
    def outcome(pipe, action, awaited):
        pipe.send((action, awaited))
        return hear(pipe)

    with spawn(_side, ("prefill",), ("decode",)) as (prefill, decode):
        agents = hear(prefill), hear(decode)
        decode.send((Connect("prefill", agents[0]), Linked))
        outcome(prefill, Connect("decode", agents[1]), Linked)
        hear(decode)

        assert not outcome(decode, Write("prefill", 1, 0, (0,), (OUTSIDE_THE_POOL,)), Written).ok
        assert outcome(decode, Write("prefill", 2, 0, (0,), (1,)), Written).ok
        assert not outcome(prefill, Write("decode", 3, 0, (0,), (OUTSIDE_THE_POOL,)), Written).ok
        assert outcome(prefill, None, Gone) == Gone("decode", disconnected=False)
