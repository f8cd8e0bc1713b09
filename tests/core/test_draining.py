"""Rooms that reach a worker after it has begun to drain."""

import asyncio
from types import SimpleNamespace

from kvrelay.decode.role import DecodeRole
from kvrelay.prefill.role import PrefillRole
from kvrelay.protocol.messages import Abort
from kvrelay.worker.service import _drain
from tests.core.parts import (
    DECODE,
    FRONTEND,
    PREFILL,
    handoff_submit,
    local_submit,
    reports,
    worker_core,
)


def declined(core, *submits):
    for submit in submits:
        core.on_message(FRONTEND, submit, 0.0)
    return [report.room for report in reports(core) if report.kind == "declined"]


def test_only_a_room_whose_first_token_may_be_out_already_is_taken():
    prefill, decode = worker_core(PREFILL, PrefillRole), worker_core(DECODE, DecodeRole)
    prefill.drain()
    decode.drain()

    assert declined(prefill, handoff_submit(1)) == [1]
    assert declined(decode, handoff_submit(1), local_submit(2, [5], max_tokens=2)) == [2]
    decode.hand_back()
    assert declined(decode, handoff_submit(3)) == [1, 3]


def test_an_idle_worker_stays_for_rooms_that_are_on_their_way():
    core = worker_core(DECODE, DecodeRole)

    async def drain():
        draining = asyncio.create_task(_drain(SimpleNamespace(core=core, flush=lambda: None), 60))
        await asyncio.sleep(0)
        assert core.state == "draining" and not declined(core, handoff_submit(1))
        core.on_message(FRONTEND, Abort(1), 0.0)
        await draining

    asyncio.run(drain())
    assert declined(core, handoff_submit(2)) == [2]
