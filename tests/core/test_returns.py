"""When an answer's blocks go back to prefill, and when computing them is the better choice."""

from collections import deque

import pytest
from msgspec.structs import replace

from kvrelay.decode.role import DecodeRole
from kvrelay.frontend.dispatch.routing import Requirements, choose
from kvrelay.kv.prefix import Prefix
from kvrelay.prefill.returns import PATIENCE_S
from kvrelay.prefill.role import PrefillRole
from kvrelay.protocol.actions import Copied, Copy, Landed, Linked, Send, Write, Written
from kvrelay.protocol.capabilities import RETURNS
from kvrelay.protocol.messages import Output, PromptResult, ReturnGrant, Submit
from kvrelay.protocol.sampling import Sampling
from kvrelay.worker.pacing import LEAST_BYTES
from tests.core.parts import DECODE, DRAWN, FRONTEND, PREFILL, finish, local_submit, worker_core
from tests.core.test_routing import roster_of

CAPABLE = {"capabilities": frozenset({RETURNS})}
FIRST = tuple(range(10, 18))
HISTORY = FIRST + (DRAWN,) * 17
"""Decode computes all but the last of these: six blocks."""
NEXT = HISTORY + (1,) * 9


class Pair:
    """Two linked workers, of which decode has answered `FIRST`."""

    def __init__(self, *, prefill_blocks=100, decode_blocks=100, blocks_per_s=1000.0, **decode):
        both = CAPABLE | {"block_bytes": LEAST_BYTES}
        self.prefill = worker_core(PREFILL, PrefillRole, num_blocks=prefill_blocks, **both)
        self.decode = worker_core(DECODE, DecodeRole, num_blocks=decode_blocks, **both, **decode)
        self.cached, self.blocks_written = {}, 0
        self.late_writes = []
        self._bytes_per_s = blocks_per_s * LEAST_BYTES
        self.decode.on_message(FRONTEND, local_submit(0, FIRST, max_tokens=17), 0.0)
        self.run()

    def ask(self, room, prompt, salt=""):
        submit = Submit(room, prompt, (), (0,), Sampling(1), PREFILL, None, salt)
        self.prefill.on_message(FRONTEND, replace(submit, return_from=DECODE), 0.0)

    def run(self, lost=()):
        """Until nothing is left to do. Messages of the `lost` kinds never arrive.

        With `Write` among those, writes wait in `late_writes`.
        """
        turns, idle = deque([self.prefill, self.decode]), 0
        while idle < 2:
            turns.rotate()
            idle = 0 if self._take_turn(*turns, lost) else idle + 1

    def _take_turn(self, core, other, lost):
        if step := core.next_step(0.0):
            finish(core, step)
        actions = core.take_actions()
        for action in actions:
            match action:
                case Send(message=Output(reports)):
                    results = (each for each in reports if isinstance(each, PromptResult))
                    self.cached |= {each.room: each.cached_tokens for each in results}
                case Send(message=message) if not isinstance(message, lost):
                    assert other.on_message(core.info.peer, message, 0.0)
                    other.on_mover(Linked(core.info.peer.id, "", self._bytes_per_s), 0.0)
                case Write() if isinstance(action, lost):
                    self.late_writes.append(action)
                case Write():
                    self.land(action)
                case Copy(index=index):
                    core.on_copied(Copied(index), 0.0)
        return step or actions

    def land(self, write, now_s=0.0):
        self.blocks_written += len(write.sources)
        self.prefill.on_mover(Landed(DECODE.id, write.room, write.index), now_s)
        self.decode.on_mover(Written(write.room, write.index, ok=True), now_s)

    def set_prefill_speed(self, tokens_per_s):
        work = self.prefill.scheduler.work
        work.computed_tokens, work.busy_s = tokens_per_s, 1.0


def test_only_the_blocks_that_prefill_lacks_are_returned():
    pair = Pair()
    pair.prefill.on_message(FRONTEND, Submit(1, FIRST, (), (0,), Sampling(1), PREFILL, None), 0.0)
    pair.run()
    pair.ask(2, NEXT)
    pair.run()
    assert (pair.cached[2], pair.blocks_written) == (24, 4)


def test_prompts_with_one_history_share_a_return():
    pair = Pair()
    for room in 1, 2, 3:
        pair.ask(room, HISTORY + (room,) * 9)
    pair.run()
    assert (pair.cached, pair.blocks_written) == ({0: 0, 1: 24, 2: 24, 3: 24}, 6)


def test_nothing_is_returned_under_another_salt():
    pair = Pair()
    pair.ask(1, NEXT, salt="another")
    pair.run()
    assert (pair.cached[1], pair.prefill.traffic.returns) == (0, {"declined": 1})


@pytest.mark.parametrize(("tokens_per_s", "outcome"), [(3900, "returned"), (4100, "slower")])
def test_a_return_must_be_quicker_than_computing(tokens_per_s, outcome):
    pair = Pair(blocks_per_s=1000.0)
    pair.set_prefill_speed(tokens_per_s)
    pair.ask(1, NEXT)
    pair.run()
    assert pair.prefill.traffic.returns == {outcome: 1}
    assert pair.cached[1] == (24 if outcome == "returned" else 0)


def slow_return(blocks_per_s=4.0, **options):
    """Its first write is on its way, over a link that is slow but quicker than computing."""
    pair = Pair(blocks_per_s=blocks_per_s, **options)
    pair.set_prefill_speed(1)
    pair.ask(1, NEXT)
    pair.run(lost=Write)
    return pair


def test_a_long_return_comes_whole_at_the_links_pace():
    pair = slow_return()
    assert [len(write.sources) for write in pair.late_writes] == [2]
    pair.prefill.tick(PATIENCE_S + 0.1)
    pair.land(*pair.late_writes)
    pair.run()
    assert (pair.cached[1], pair.prefill.traffic.returns) == (24, {"returned": 1})


def test_no_other_prompt_waits_for_a_long_return():
    pair = slow_return()
    pair.decode.on_message(FRONTEND, local_submit(5, (5,) * 8, max_tokens=2), 0.0)
    pair.run(lost=Write)
    pair.ask(2, (5,) * 12)
    pair.run(lost=Write)
    assert (pair.cached[2], pair.prefill.traffic.returns) == (0, {"slower": 1})


def test_a_prompt_that_shares_only_the_start_of_a_long_return_does_not_await_its_end():
    pair = slow_return()
    pair.ask(2, FIRST + (5,) * 20)
    pair.prefill.tick(PATIENCE_S + 0.1)
    pair.run(lost=Write)
    assert (pair.cached[2], pair.prefill.load().waiting) == (0, 1)


def test_a_worker_that_has_never_computed_does_not_wait_for_a_slow_link():
    pair = Pair(blocks_per_s=4.0)
    pair.ask(1, NEXT)
    pair.run()
    assert (pair.cached[1], pair.prefill.traffic.returns) == (0, {"slower": 1})


def test_a_long_return_ends_before_a_stream_would_be_preempted_for_it():
    pair = slow_return(decode_blocks=24)
    pair.decode.on_message(FRONTEND, local_submit(5, (5,) * 60, max_tokens=24), 0.0)
    pair.run(lost=Write)
    assert (pair.decode.open_rooms, pair.decode.scheduler.preemptions) == (0, 0)
    assert (pair.cached[1], pair.prefill.traffic.returns) == (0, {"declined": 1})


def test_an_answer_is_returned_from_decodes_host_tier():
    pair = Pair(decode_blocks=24, host_blocks=100)
    pair.decode.on_message(FRONTEND, local_submit(5, (5,) * 90, max_tokens=2), 0.0)
    pair.run()
    pair.ask(1, NEXT)
    pair.run()
    assert (pair.cached[1], pair.decode.load().host_cache.loaded) == (24, 6)


@pytest.mark.parametrize("pool", ["prefill_blocks", "decode_blocks"])
def test_a_return_ties_up_at_most_a_quarter_of_either_pool(pool):
    pair = Pair(**{pool: 16})
    pair.ask(1, NEXT)
    pair.run()
    assert (pair.cached[1], pair.blocks_written) == (16, 4)


def test_a_return_takes_no_blocks_that_queued_prompts_need():
    pair = Pair(prefill_blocks=100)
    for room in range(10, 20):
        queued = Submit(room, (room,) * 200, (), (0,), Sampling(1), PREFILL, None)
        pair.prefill.on_message(FRONTEND, queued, 0.0)
    pair.ask(1, NEXT)
    pair.run()
    assert (pair.prefill.traffic.returns, pair.blocks_written) == ({"no_room": 1}, 0)


def test_decode_lends_no_blocks_that_its_streams_are_about_to_need():
    pair = Pair(decode_blocks=24)
    pair.decode.on_message(FRONTEND, local_submit(5, (5,) * 70, max_tokens=20), 0.0)
    pair.decode.next_step(0.0)  # It is never finished, so six cached blocks are all that is free.
    pair.ask(1, NEXT)
    pair.run()
    assert (pair.prefill.traffic.returns, pair.blocks_written) == ({"declined": 1}, 0)


def test_a_prompt_is_computed_if_its_return_is_late_and_the_targets_stay_in_quarantine():
    pair = Pair()
    pair.ask(1, NEXT)
    pair.run(lost=ReturnGrant)
    assert 1 not in pair.cached

    pair.prefill.tick(PATIENCE_S + 0.1)
    pair.run(lost=object)
    assert (pair.cached[1], pair.prefill.load().blocks.quarantined) == (0, 6)


def source_for(roster, tokens, salt="", **needs):
    route = choose(roster, Requirements(len(tokens), 9, 1, prefix=Prefix(tokens, salt), **needs))
    return route.return_from and route.return_from.id


def after_first_turn(*, prefill=CAPABLE, decode=CAPABLE, known=HISTORY[:-1]):
    roster = roster_of(prefill=prefill, decode1=CAPABLE, decode2=decode)
    roster.workers["prefill"].cache.add(Prefix(FIRST, ""))
    roster.workers["decode2"].cache.add(Prefix(known, ""))
    return roster


def test_the_worker_with_the_answer_is_asked_even_if_another_will_generate():
    roster = after_first_turn()
    roster.workers["decode2"].choices.charge(1, 50)
    route = choose(roster, Requirements(len(NEXT), 9, 1, prefix=Prefix(NEXT, "")))
    assert (route.decode.id, route.return_from.id) == ("decode1", "decode2")


def test_a_frontend_that_knows_only_the_last_prompt_asks_for_its_answer():
    assert source_for(after_first_turn(known=FIRST), NEXT) == "decode2"


@pytest.mark.parametrize(
    ("roster", "case"),
    [
        ({}, {"tokens": FIRST[:4] + (1,) * 30}),
        ({}, {"tokens": NEXT, "salt": "another"}),
        ({}, {"tokens": NEXT, "scoring": True}),
        ({}, {"tokens": NEXT, "avoid": frozenset({"decode2"})}),
        ({"prefill": {}}, {"tokens": NEXT}),
        ({"decode": {}}, {"tokens": NEXT}),
    ],
    ids=["a shared start", "salt", "scored", "lost there", "released prefill", "released decode"],
)
def test_other_prompts_wait_for_no_return(roster, case):
    assert source_for(after_first_turn(**roster), **case) is None
