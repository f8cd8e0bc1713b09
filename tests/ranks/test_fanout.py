"""The core hears of a write or a peer only what is true of every pair of ranks."""

from collections import Counter

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.models.table import Shard
from kvrelay.protocol.actions import Connect, ExpectWrite, Gone, Landed, Linked, Write, Written
from kvrelay.worker.ranks.fanout import Fanout, rank_name, routes


@st.composite
def layouts(draw):
    """KV heads, and the sizes of a prefill and of a decode worker."""
    heads = draw(st.sampled_from([1, 2, 3, 4, 6, 8, 12]))
    sizes = st.sampled_from([n for n in range(1, 17) if heads % n == 0 or n % heads == 0])
    return heads, draw(sizes), draw(sizes)


def connect(heads, senders, receivers):
    """Both ends, and the pairs that each has opened: (own rank, the other's name)."""
    prefill = Fanout([b"p%d" % rank for rank in range(senders)], heads, sends=True)
    decode = Fanout([b"d%d" % rank for rank in range(receivers)], heads, sends=False)
    sending = [(rank, part.peer_id) for rank, part in prefill.split(Connect("d", decode.agent))]
    receiving = [(rank, part.peer_id) for rank, part in decode.split(Connect("p", prefill.agent))]
    return prefill, decode, sending, receiving


@given(layouts())
def test_each_receiver_gets_each_of_its_heads_exactly_once(layout):
    heads, senders, receivers = layout
    arrived = Counter()
    for sender, receiver in routes(*layout):
        held, wanted = Shard(sender, senders).part(heads), Shard(receiver, receivers).part(heads)
        assert set(held) & set(wanted)
        arrived.update((receiver, head) for head in set(held) & set(wanted))

    needed = [(r, head) for r in range(receivers) for head in Shard(r, receivers).part(heads)]
    assert arrived == Counter(needed)
    assert {head for _, head in needed} == set(range(heads))


def test_ranks_that_hold_the_same_head_share_the_sending():
    assert routes(2, 4, 4) == {(0, 0), (1, 1), (2, 2), (3, 3)}


@given(layouts())
def test_both_ends_open_the_same_pairs(layout):
    _, _, sending, receiving = connect(*layout)
    assert sorted((rank_name("p", rank), name) for rank, name in sending) == sorted(
        (name, rank_name("d", rank)) for rank, name in receiving
    )


@given(layouts(), st.data())
def test_a_write_ends_with_its_last_part_and_is_ok_only_if_all_are(layout, data):
    prefill, _, sending, _ = connect(*layout)
    reports = []
    for room, index in ((1, 0), (1, 1), (2, 0)):
        parts = prefill.split(Write("d", room, index, (5,), (9,)))
        assert sorted((rank, part.peer_id) for rank, part in parts) == sorted(sending)
        reports += [(rank, Written(room, index, data.draw(st.booleans()))) for rank, _ in parts]
    reports = data.draw(st.permutations(reports))

    for at, (rank, report) in enumerate(reports):
        key = (report.room, report.index)
        same = {i: r.ok for i, (_, r) in enumerate(reports) if (r.room, r.index) == key}
        expected = Written(*key, all(same.values())) if at == max(same) else None
        assert prefill.join(rank, report) == expected


@given(layouts(), st.data())
def test_landed_needs_every_part_and_gone_needs_every_pair(layout, data):
    _, decode, _, pairs = connect(*layout)
    # Each pair lands the writes in any order, and may lose the last of them before it goes.
    scripts = {}
    for rank, name in pairs:
        order = data.draw(st.permutations(range(3)))[: data.draw(st.sampled_from([3, 3, 3, 1]))]
        scripts[rank, name] = [*(Landed(name, 7, index) for index in order), Gone(name)]
    turns = data.draw(st.permutations([pair for pair in pairs for _ in scripts[pair]]))

    landed = Counter()
    for pair in turns:
        event = scripts[pair].pop(0)
        heard = decode.join(pair[0], event)
        ended = [not script for script in scripts.values()]
        if isinstance(event, Landed):
            landed[event.index] += 1
            whole = landed[event.index] == len(pairs)
            assert heard == (Landed("p", 7, event.index) if whole else None)
        else:
            assert heard == (Gone("p") if all(ended) else None)
        assert decode.is_broken("p") == (any(ended) and not all(ended))


@given(layouts(), st.data())
def test_a_peer_stays_linked_only_while_every_pair_answers(layout, data):
    _, decode, _, pairs = connect(*layout)
    *others, last = data.draw(st.permutations(pairs))
    for transport, expected in (("cma", "cma"), ("unknown", "unknown"), ("tcp", "tcp")):
        for rank, name in others * 2:
            assert decode.join(rank, Linked(name, "cma", 2.0)) is None
        linked = decode.join(last[0], Linked(last[1], transport, 2.0))
        assert linked == Linked("p", expected, 2.0 * len(pairs))


def test_connecting_again_forgets_nothing():
    prefill, decode, _, (first, second) = connect(2, 2, 1)
    decode.join(first[0], Gone(first[1]))
    decode.split(Connect("p", prefill.agent))
    assert decode.join(second[0], Gone(second[1])) == Gone("p")


def test_strangers_and_impossible_peers_reach_no_rank():
    _, decode, _, _ = connect(4, 2, 2)
    assert decode.join(0, Landed("q", 1, 0)) is None
    assert decode.join(0, Landed("p/1", 1, 0)) is None  # They share no head.
    for agent in (b"", b"\xc1", msgspec.msgpack.encode([]), msgspec.msgpack.encode([b""] * 3)):
        assert decode.split(Connect("q", agent)) == []
    assert [rank for rank, _ in decode.split(ExpectWrite())] == [0, 1]


def test_a_write_to_a_peer_that_is_gone_still_ends():
    prefill, _, sending, _ = connect(2, 2, 2)
    for rank, name in sending:
        prefill.join(rank, Gone(name))
    ((rank, _),) = prefill.split(Write("d", 1, 0, (5,), (9,)))
    assert prefill.join(rank, Written(1, 0, ok=False)) == Written(1, 0, ok=False)
