"""Which workers a room is given."""

import itertools
import random

import pytest
from msgspec.structs import replace

from harness.simulated_routing import Replay, Request, Setup
from kvrelay.frontend.dispatch.cache_map import COMMON_FACTOR
from kvrelay.frontend.dispatch.prompt import Home
from kvrelay.frontend.dispatch.roster import Roster
from kvrelay.frontend.dispatch.routing import (
    DECODE_SLACK,
    MISS_WEIGHT,
    NEARBY_TOKENS,
    SHORT_PIECE_TOKENS,
    Requirements,
    assign,
    choose,
)
from kvrelay.kv.prefix import MAX_PREFIX_HASHES, Prefix
from kvrelay.prefill.role import PrefillRole
from kvrelay.protocol.actions import Send
from kvrelay.protocol.messages import OtherFrontends, Peer, Ping, Submit
from kvrelay.protocol.sampling import Sampling
from kvrelay.worker.prefix_feed import PrefixFeed
from tests.core.parts import BLOCK_SIZE, FRONTEND, PREFILL, info, status, worker_core

STEM = tuple(range(40))


def roster_of(disaggregate="auto", **workers):
    roster = Roster("words", 1.5, disaggregate)
    for name, details in workers.items():
        roster.update(status(Peer(name, f"tcp://{name}"), **details), 0.0)
    return roster


def chosen(roster, known_tokens=10, max_new_tokens=10, choices=1, **needs):
    route = choose(roster, Requirements(known_tokens, max_new_tokens, choices, **needs))
    return route and tuple(worker and worker.id for worker in (route.prefill, route.decode))


def chosen_for(roster, tokens, salt="", **needs):
    return chosen(roster, len(tokens), prefix=Prefix(tokens, salt), **needs)


def two_of_each(**details):
    """The second of each pool has the stem."""
    roster = roster_of(prefill1={}, prefill2={}, decode1=details, decode2=details)
    for name in ("prefill2", "decode2"):
        roster.workers[name].cache.add(Prefix(STEM, ""))
    return roster


def test_the_least_loaded_of_each_pool_is_chosen():
    roster = roster_of(prefill1={}, prefill2={}, decode1={}, decode2={})
    roster.workers["prefill1"].prompt_tokens.charge(1, 100)
    roster.workers["decode2"].choices.charge(1, 1)
    assert chosen(roster) == ("prefill2", "decode1")
    assert chosen(roster, max_new_tokens=1) == ("prefill2", None)


def test_other_frontends_load_counts_too():
    roster = roster_of(prefill1={}, prefill2={}, decode1={}, decode2={})
    for name in ("prefill1", "decode1"):
        roster.update(
            replace(roster.workers[name].status, other_frontends=OtherFrontends(1, 1)), 0.0
        )
    assert chosen(roster) == ("prefill2", "decode2")


def test_only_equal_fingerprints_are_paired():
    new = {"fingerprint": "new", "budget": 100}
    assert chosen(roster_of(prefill1={}, decode1=new)) is None
    assert chosen(roster_of(prefill1={}, prefill2=new, decode1=new), 200) == ("prefill2", "decode1")


def test_a_pair_on_one_node_is_preferred_until_its_queue_is_long():
    roster = roster_of(prefill1={"node": "a"}, prefill2={"node": "b"}, decode1={"node": "b"})
    roster.workers["prefill2"].prompt_tokens.charge(1, NEARBY_TOKENS)
    assert chosen(roster) == ("prefill2", "decode1")
    assert chosen(roster, avoid=frozenset({"prefill2"})) == ("prefill1", "decode1")
    roster.workers["prefill2"].prompt_tokens.charge(2, 1)
    assert chosen(roster) == ("prefill1", "decode1")


@pytest.mark.parametrize(
    ("known_tokens", "state", "expected"),
    [
        (100 + SHORT_PIECE_TOKENS, "ready", (None, "decode2")),
        (101 + SHORT_PIECE_TOKENS, "ready", ("prefill2", "decode2")),
        (110, "draining", ("prefill2", "decode1")),
    ],
)
def test_a_short_piece_goes_straight_to_the_worker_with_its_context(known_tokens, state, expected):
    roster = roster_of(prefill1={}, prefill2={}, decode1={}, decode2={"state": state})
    roster.workers["decode2"].choices.charge(1, 5)
    assert chosen(roster, known_tokens, home=Home("prefill2", "decode2", 100)) == expected


def test_a_cached_prefix_draws_a_prompt_until_the_load_outweighs_it():
    roster, tokens = two_of_each(), STEM + (1,) * 20
    prefill, decode = roster.workers["prefill2"], roster.workers["decode2"]
    prefill.prompt_tokens.charge(1, MISS_WEIGHT * len(STEM) - 1)
    decode.choices.charge(1, DECODE_SLACK)
    assert chosen_for(roster, tokens) == ("prefill2", "decode2")
    prefill.prompt_tokens.charge(2, 2)
    decode.choices.charge(2, 1)
    assert chosen_for(roster, tokens) == ("prefill1", "decode1")


@pytest.mark.parametrize(
    "case",
    [
        {"tokens": STEM + (1,) * 20, "salt": "another"},
        {"tokens": STEM + (1,) * 20, "scoring": True},
        {"tokens": (1, *STEM[1:])},
    ],
    ids=["another salt", "scored", "another start"],
)
def test_a_prefix_that_is_of_no_use_draws_nothing(case):
    assert chosen_for(two_of_each(), **case) == ("prefill1", "decode1")


def test_a_prefix_that_has_drawn_much_work_is_left_to_spread():
    roster = two_of_each()
    for number in range(1, COMMON_FACTOR + 1):
        tokens = STEM + (number,) * len(STEM)
        assert chosen_for(roster, tokens, max_new_tokens=1) == ("prefill2", None)
        roster.workers["prefill2"].cache.add(Prefix(tokens, ""))
    assert chosen_for(roster, STEM + (0,) * 10, max_new_tokens=1) == ("prefill1", None)
    assert chosen_for(roster, tokens + (0,) * 10, max_new_tokens=1) == ("prefill2", None)


def test_a_restarted_worker_has_nothing_cached():
    roster = two_of_each()
    roster.expire(10.0)
    for name in ("prefill1", "prefill2"):
        roster.update(status(Peer(name), ping_s=10.0), 10.0)
    assert chosen_for(roster, STEM, max_new_tokens=1) == ("prefill1", None)


def test_the_map_of_a_cache_forgets_the_ends_of_the_oldest_prompts():
    cache = roster_of(prefill={"num_blocks": 12}).workers["prefill"].cache
    old, new = Prefix(STEM, ""), Prefix(STEM[::-1][:20], "")
    cache.add(old)
    cache.add(new)
    assert (cache.cached_tokens(old), cache.cached_tokens(new)) == (28, 20)


def test_the_map_of_a_huge_cache_is_coarser_and_no_larger():
    blocks = 4 * MAX_PREFIX_HASHES
    cache = roster_of(prefill={"num_blocks": blocks}).workers["prefill"].cache
    for first in range(3):
        latest = Prefix((first,) * (blocks * BLOCK_SIZE // 2 + 7), "")
        cache.add(latest)
    assert (len(cache), cache.cached_tokens(latest)) == (
        MAX_PREFIX_HASHES,
        blocks * BLOCK_SIZE // 2,
    )


def test_a_worker_tells_each_frontend_of_the_others_prompts_once():
    core, other = worker_core(PREFILL, PrefillRole), Peer("other")

    def heard_by(frontend):
        core.on_message(frontend, Ping(0.0, routes=True), 0.0)
        (send,) = (action for action in core.take_actions() if isinstance(action, Send))
        return send.message

    assert heard_by(other).other_frontends == heard_by(FRONTEND).other_frontends == OtherFrontends()
    core.on_message(FRONTEND, Submit(1, STEM, (), (0,), Sampling(1), PREFILL, None, "salt"), 0.0)
    worker = Roster("words", 1.5).update(heard_by(other), 0.0)
    assert worker.cache.cached_tokens(Prefix(STEM, "salt")) == worker.queued_tokens == len(STEM)
    assert heard_by(other).other_frontends.prefixes == ()
    assert heard_by(FRONTEND).other_frontends == OtherFrontends()


def test_a_heartbeat_carries_only_the_latest_prompts_that_a_map_could_hold():
    feed, other = PrefixFeed(info(PREFILL)), Peer("other")
    feed.take(other)
    prompts = [(first,) * (MAX_PREFIX_HASHES // 2 * BLOCK_SIZE) for first in range(3)]
    for prompt in prompts:
        feed.add(FRONTEND, Submit(1, prompt, (), (0,), Sampling(1), PREFILL, None))
    assert [*map(list, feed.take(other))] == [Prefix(p, "").hashes(BLOCK_SIZE) for p in prompts[1:]]


@pytest.mark.parametrize(
    ("added", "needs", "expected"),
    [
        (8, {}, (None, "decode2")),
        (8, {"choices": 2}, (None, "decode2")),
        (9, {}, ("prefill2", "decode2")),
        (8, {"choices": 65}, ("prefill2", "decode2")),
        (8, {"may_shortcut": False}, ("prefill2", "decode2")),
        (8, {"max_new_tokens": 1}, ("prefill2", None)),
    ],
)
def test_a_remainder_that_fits_a_step_is_computed_on_decode(added, needs, expected):
    assert chosen_for(two_of_each(budget=8), STEM + (1,) * added, **needs) == expected


@pytest.mark.parametrize("max_new_tokens", [0, 1, 10])
@pytest.mark.parametrize(
    ("disaggregate", "prefill", "alone"),
    [
        ("auto", None, True),
        ("auto", "draining", True),
        ("auto", "stuck", True),
        ("auto", "full", False),
        ("always", None, False),
        ("never", "ready", True),
    ],
)
def test_decode_carries_on_alone_only_with_no_prefill_pool(
    disaggregate, prefill, alone, max_new_tokens
):
    pool = {"prefill": {"state": prefill}} if prefill else {}
    roster = roster_of(disaggregate, decode={}, **pool)
    assert chosen(roster, 1000, max_new_tokens, 3) == ((None, "decode") if alone else None)


def test_a_worker_of_the_last_release_is_given_no_prompt():
    assert chosen(roster_of(decode={"budget": 0})) is None
    assert chosen(roster_of(prefill={}, decode={"budget": 0}), 1) == ("prefill", "decode")


def test_a_frontend_is_ready_when_each_pool_that_was_asked_for_has_a_worker():
    roster = roster_of(decode={})
    assert "no prefill worker" in roster.shortage()
    roster.prefill_is_off = True
    assert roster.shortage() is None
    assert roster_of("never", decode={}).shortage() is None
    assert "no decode worker" in roster_of("never", prefill={}).shortage()


@pytest.mark.parametrize("frontends", [1, 3])
def test_conversations_find_nearly_as_much_cached_as_in_one_shared_cache(frontends):
    rng, ids, requests = random.Random(0), itertools.count(1), []
    chats = [(0,)] * 30
    for number in range(200):
        index = rng.randrange(len(chats))
        chats[index] = (*(chats[index] if len(chats[index]) < 8 else (0,)), next(ids), next(ids))
        requests.append(Request(number / 4, 512 * len(chats[index]), chats[index]))

    shared = Replay(Setup(1, 120_000, 16_000)).run(requests)
    aware, blind = (
        Replay(Setup(4, 30_000, 4_000, frontends, aware)).run(requests) for aware in (True, False)
    )

    assert aware.cached_tokens > 0.9 * shared.cached_tokens > 1.3 * blind.cached_tokens
    assert aware.skew < 1.25


@pytest.mark.parametrize(
    ("first_turn", "added", "streams", "path"),
    [
        (8, 100, 0, "shortcut"),
        (8, SHORT_PIECE_TOKENS + 1, 0, "prefill"),
        (8, 100, 1, "prefill"),
        (16, 12, 1, "shortcut"),
        (20, 100, 0, "prefill"),
    ],
)
def test_a_short_turn_follows_one_that_prefill_never_saw(first_turn, added, streams, path):
    """A first turn of up to 16 tokens fits one step. A second does not: that budget has shrunk."""
    roster = roster_of(prefill={}, decode={"budget": 16})

    def turn(length):
        needs = Requirements(length, 10, 1, prefix=Prefix(tuple(range(length)), ""))
        return choose(roster, needs), needs

    assign(roster, *turn(first_turn), room=1, now_s=0.0)
    for worker in roster.workers.values():
        worker.prompt_tokens.charge(1, 0)
    roster.workers["decode"].choices.charge(1, streams)
    roster.update(status(Peer("decode", "tcp://decode"), budget=2), 0.0)
    assert turn(first_turn + added)[0].path == path
