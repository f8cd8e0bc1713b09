"""When blocks that hang on a vanished worker are worth a restart."""

import pytest

from kvrelay.decode.role import DecodeRole
from kvrelay.protocol.actions import Linked
from kvrelay.protocol.messages import Greeting, Offer, Peer, Ping, Submit
from kvrelay.protocol.sampling import Sampling
from kvrelay.worker.core import QUARANTINE_PATIENCE_S
from tests.core.parts import BLOCK_SIZE, DECODE, FRONTEND, PREFILL, worker_core

HEALTHY = Peer("prefill-2", "tcp://healthy")


def submit(core, room, prefill, blocks, *, offered):
    prompt = (room,) * (blocks * BLOCK_SIZE - 1)
    message = Submit(room, prompt, (), (0,), Sampling(max_tokens=2), prefill, DECODE)
    core.on_message(FRONTEND, message, 0.0)
    core.on_mover(Linked(prefill.id), 0.0)
    if offered:
        core.on_message(prefill, Offer(room), 0.0)
    core.next_step(0.0)


@pytest.mark.parametrize(
    ("lost_blocks", "offered", "restarts"), [(2, False, False), (2, True, True), (6, False, True)]
)
def test_only_a_large_or_blocking_quarantine_restarts_a_worker(lost_blocks, offered, restarts):
    core = worker_core(DECODE, DecodeRole, num_blocks=10)
    submit(core, 1, PREFILL, lost_blocks, offered=True)
    submit(core, 2, HEALTHY, 9, offered=offered)
    for now_s in range(int(QUARANTINE_PATIENCE_S) + 5):
        core.on_message(FRONTEND, Ping(now_s), now_s)
        core.on_message(HEALTHY, Greeting("weights", b""), now_s)
        core.on_mover(Linked(HEALTHY.id), now_s)
        core.tick(now_s)
        core.next_step(now_s)
    assert core.load().blocks.quarantined == lost_blocks
    assert (core.restart_reason(now_s) is not None) == restarts
