"""Writes on a slow link."""

import pytest

from kvrelay.decode.role import DecodeRole
from kvrelay.protocol.actions import Landed, Linked, Write
from kvrelay.protocol.messages import Failure, Greeting, Offer
from kvrelay.worker.pacing import FLIGHT_S, LEAST_BYTES, Pacer
from tests.core.parts import DECODE, FRONTEND, PREFILL, handoff_submit, reports, worker_core

SHARE = 1000


def start(pacer, blocks, now_s):
    write = Write("peer", 1, 0, (0,) * blocks, (0,) * blocks)
    pacer.on_start(write, now_s)
    return write


def test_the_blocks_in_flight_follow_the_links_rate_down_and_up():
    pacer, now_s, sizes = Pacer(LEAST_BYTES, SHARE), 0.0, []
    for blocks_per_s in [21] * 3 + [1e6] * 8:
        sizes.append(pacer.allowance("peer", 200 * LEAST_BYTES, now_s))
        write = start(pacer, sizes[-1], now_s)
        assert pacer.allowance("peer", None, now_s) == 0
        now_s += sizes[-1] / blocks_per_s
        pacer.on_end(write, now_s)
    assert sizes == [100, 10, 10, 10, 20, 40, 80, 160, 320, 640, SHARE]


def test_nothing_joins_a_write_that_is_overdue_and_a_block_can_always_follow_it():
    pacer = Pacer(LEAST_BYTES, SHARE)
    assert pacer.allowance("peer", None, 0.0) == SHARE
    write = start(pacer, 1, 0.0)
    assert [pacer.allowance("peer", None, t * FLIGHT_S) for t in (1, 2)] == [SHARE - 1, 0]
    assert pacer.allowance("other", None, 60.0) == SHARE
    pacer.on_end(write, 60.0)
    assert pacer.allowance("peer", None, 60.0) == 1


@pytest.mark.parametrize("landing", [True, False])
def test_a_link_without_probes_lives_for_as_long_as_writes_land(landing):
    core = worker_core(DECODE, DecodeRole)
    core.on_message(FRONTEND, handoff_submit(1), 0.0)
    core.on_message(PREFILL, Offer(1), 0.0)
    core.on_mover(Linked(PREFILL.id), 0.0)
    core.next_step(0.0)
    for second in range(30):
        core.on_message(FRONTEND, handoff_submit(1), second)
        core.on_message(PREFILL, Greeting("weights", b""), second)
        if landing:
            core.on_mover(Landed(PREFILL.id, 1, second), second)
        core.tick(second)
    lost = Failure(1, "lost", f"NIXL cannot reach worker {PREFILL.id}")
    assert reports(core) == ([] if landing else [lost])
