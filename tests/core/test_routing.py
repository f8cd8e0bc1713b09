"""Which workers a room is given."""

import pytest

from kvrelay.frontend.order import Home
from kvrelay.frontend.roster import NEARBY_TOKENS, SHORT_PIECE_TOKENS, Need, Roster
from kvrelay.protocol.messages import Peer
from tests.core.parts import status


def roster_of(**workers):
    roster = Roster("words", 1.5)
    for name, details in workers.items():
        roster.update(status(Peer(name, f"tcp://{name}"), **details), 0.0)
    return roster


def chosen(roster, known=10, to_come=10, choices=1, **need):
    pair = roster.choose(Need(known, to_come, choices, **need))
    return pair and tuple(worker and worker.id for worker in pair)


def test_the_least_loaded_of_each_pool_is_chosen():
    roster = roster_of(prefill1={}, prefill2={}, decode1={}, decode2={})
    roster.workers["prefill1"].charge(1, 100)
    roster.workers["decode2"].charge(1, 1)
    assert chosen(roster) == ("prefill2", "decode1")
    assert chosen(roster, to_come=1) == ("prefill2", None)


def test_only_equal_fingerprints_are_paired():
    new = {"fingerprint": "new"}
    assert chosen(roster_of(prefill1={}, decode1=new)) is None
    assert chosen(roster_of(prefill1={}, prefill2=new, decode1=new)) == ("prefill2", "decode1")


def test_a_pair_on_one_node_is_preferred_until_its_queue_is_long():
    roster = roster_of(prefill1={"node": "a"}, prefill2={"node": "b"}, decode1={"node": "b"})
    roster.workers["prefill2"].charge(1, NEARBY_TOKENS)
    assert chosen(roster) == ("prefill2", "decode1")
    assert chosen(roster, avoid=frozenset({"prefill2"})) == ("prefill1", "decode1")
    roster.workers["prefill2"].charge(2, 1)
    assert chosen(roster) == ("prefill1", "decode1")


@pytest.mark.parametrize(
    ("known", "state", "expected"),
    [
        (100 + SHORT_PIECE_TOKENS, "ready", (None, "decode2")),
        (101 + SHORT_PIECE_TOKENS, "ready", ("prefill2", "decode2")),
        (110, "draining", ("prefill2", "decode1")),
    ],
)
def test_a_short_piece_goes_straight_to_the_worker_with_its_context(known, state, expected):
    roster = roster_of(prefill1={}, prefill2={}, decode1={}, decode2={"state": state})
    roster.workers["decode2"].charge(1, 5)
    assert chosen(roster, known, home=Home("prefill2", "decode2", 100)) == expected
