"""Admission, placement and retries each keep their contract, with no dispatcher."""

import itertools

import pytest

from kvrelay.frontend.dispatch.admission import Admission
from kvrelay.frontend.dispatch.placement import Placement
from kvrelay.frontend.dispatch.prompt import Prompt
from kvrelay.frontend.dispatch.request import Request
from kvrelay.frontend.dispatch.retries import Retries, Retry
from kvrelay.frontend.dispatch.roster import Roster
from kvrelay.frontend.errors import ApiError
from kvrelay.protocol.messages import Delta, PromptResult
from kvrelay.protocol.sampling import Sampling, Token
from tests.core.parts import DECODE, PREFILL, Recorder, status

ATTEMPTS = 3
mint_room = itertools.count(1).__next__


def roster_of(*peers, **details):
    roster = Roster("words", 1.5)
    for peer in peers:
        roster.update(status(peer, **details), 0.0)
    return roster


def request_of(n=1, max_tokens=10):
    return Request.new("r", [Prompt((1, 2, 3), Sampling(max_tokens), n)], Recorder(), 60.0)


def new_room(n=1):
    return request_of(n).subrequests[0].first_room(mint_room(), 0.0)


def refusal(admission, request):
    before = admission.pending, admission.unread
    with pytest.raises(ApiError) as raised:
        admission.admit(request)
    assert (admission.pending, admission.unread) == before
    return raised.value.status, raised.value.code


def test_an_idle_frontend_admits_any_size_and_the_next_request_gets_in_when_that_ends():
    admission, large = Admission(roster_of(), max_pending=4), request_of(n=9)
    admission.admit(large)
    assert refusal(admission, request_of()) == (429, "overloaded")
    admission.on_end(large)
    admission.admit(request_of())
    assert (admission.pending, admission.unread) == (1, 9)
    admission.on_release(large)
    assert admission.unread == 0


@pytest.mark.parametrize(
    ("details", "expected"),
    [
        ({"num_blocks": 2}, (400, "context_length_exceeded")),
        ({"state": "full"}, (429, "overloaded")),
    ],
)
def test_admission_refuses_what_a_pool_cannot_take(details, expected):
    assert refusal(Admission(roster_of(PREFILL, DECODE, **details), 4), request_of()) == expected


def test_placement_charges_each_worker_only_while_its_part_of_a_room_lasts():
    roster, room = roster_of(PREFILL, DECODE), new_room(n=2)
    placement, (prefill, decode) = Placement(roster, 10), roster.workers.values()
    placement.add(room)
    assert placement.place(room, 0.0)
    assert (prefill.queued_tokens, decode.streams) == (3, 2)
    room.reach("decoding")
    placement.on_stage(room)
    assert (prefill.queued_tokens, decode.streams, placement.rooms_on(prefill)) == (0, 2, [])
    assert placement.remove(room) == [decode]
    assert (decode.streams, placement.placed, room.request.rooms) == (0, {}, {})


def test_a_room_that_no_worker_can_take_waits_until_it_is_overdue():
    placement, room = Placement(roster_of(), 10), new_room()
    placement.add(room)
    assert not placement.place(room, 0.0)
    assert list(placement.overdue(10.0)) == []
    assert [(late, error.code) for late, error in placement.overdue(10.1)] == [(room, "no_workers")]
    assert placement.remove(room) == []


def retried(retries, room, *causes):
    for cause in causes:
        retry = Retry(room, cause, "why")
        assert retries.exhausted(retry) is None
        (room,) = retries.replacements(retry, 0.0)
    return room


def test_only_losses_use_up_attempts():
    retries = Retries(roster_of(), ATTEMPTS, 1.5, mint_room)
    room = retried(retries, new_room(), "lost", "moved", "rerouted", "lost", "moved")
    assert room.attempt == ATTEMPTS
    assert retries.exhausted(Retry(room, "lost", "why")).code == "attempts_exhausted"


def test_choices_share_a_replacement_until_they_have_tokens_of_their_own():
    retries = Retries(roster_of(), ATTEMPTS, 1.5, mint_room)
    room = retried(retries, new_room(n=2), "lost")
    firsts = tuple(Delta(room.id, choice, 0, Token(7 + choice), None) for choice in (0, 1))
    room.accept(PromptResult(room.id, 0, (), firsts), 0.0)
    rooms = retries.replacements(Retry(room, "lost", "why"), 0.0)
    assert [(each.choices, each.generated) for each in rooms] == [({0}, (7,)), ({1}, (8,))]


def test_last_attempts_run_one_request_at_a_time():
    retries = Retries(roster_of(), ATTEMPTS, 1.5, mint_room)
    first, second = (retried(retries, new_room(), "lost", "lost") for _ in range(2))
    Placement(roster_of(), 10).add(first)
    retries.on_placed(first)
    assert [retries.holds_back(room) for room in (first, second, new_room())] == [
        False,
        True,
        False,
    ]
    assert not retries.end_probation()
    first.losses = 0
    assert retries.end_probation() and not retries.holds_back(second)
