"""No bytes can crash the decoder, and no message that it lets through can crash a core."""

import contextlib
import itertools

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.decode.role import DecodeRole
from kvrelay.frontend.dispatch.dispatcher import DispatchConfig, Dispatcher
from kvrelay.frontend.dispatch.prompt import Prompt
from kvrelay.prefill.role import PrefillRole
from kvrelay.protocol import messages as m
from kvrelay.protocol.actions import Linked
from kvrelay.protocol.capabilities import RETURNS
from kvrelay.protocol.codec import BadMessageError, decode, encode
from kvrelay.protocol.sampling import Sampling, Token
from tests.core.parts import DECODE, FRONTEND, PREFILL, Recorder, finish, status, worker_core

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)

_FIRST = m.Delta(1, 0, 0, Token(3, -0.5, ((3, -0.5),)), None)
_PROMPT_RESULT = m.PromptResult(1, 0, (), (_FIRST,))
_SAMPLING = Sampling(max_tokens=4, logit_bias=((2, 1.5),), stop_token_ids=(9,))
SAMPLES = [
    m.Ping(1.0),
    m.Submit(1, (1, 2, 3, 4, 5), (), (0,), _SAMPLING, PREFILL, DECODE),
    m.Abort(1, 0),
    m.Drain(),
    m.Output((m.Started(1), _PROMPT_RESULT, m.Delta(1, 0, 1, Token(2), "stop"))),
    m.Output((m.Failure(1, "lost", "why"),)),
    status(PREFILL, rooms=(1,)),
    m.Greeting("weights", b"agent"),
    m.Severed(),
    m.Offer(1),
    m.Grant(1, 0, (0, 1)),
    m.Seal(1, 0, _PROMPT_RESULT),
    m.Close(1),
    m.Settle(1, 1),
    m.Submit(2, (1, 2, 3, 4, 5), (), (0,), _SAMPLING, PREFILL, DECODE, return_from=DECODE),
    m.ReturnAsk(2, 0, (b"key",), 4),
    m.ReturnOffer(2, 1),
    m.ReturnGrant(2, (0, None)),
    m.ReturnSeal(2, 1),
    m.ReturnClose(2),
    m.ReturnSettle(2, 1),
]
_ODD_VALUES = st.sampled_from(
    [0, 1, 2, -1, 99, 2**31, 2**64 - 1, 0.5, float("nan"), "", "x", b"", None, True, [], [0], {}]
)


@st.composite
def altered(draw):
    """The bytes of a valid message, perhaps with one value deep inside it replaced."""
    sender = draw(st.sampled_from([FRONTEND, PREFILL, DECODE]))
    tree = msgspec.msgpack.decode(encode(sender, "", draw(st.sampled_from(SAMPLES))))
    if draw(st.booleans()):
        parent, key = tree, 3
        while isinstance(child := parent[key], list | dict) and child and draw(st.integers(0, 5)):
            keys = list(child) if isinstance(child, dict) else range(len(child))
            parent, key = child, draw(st.sampled_from(keys))
        parent[key] = draw(_ODD_VALUES)
    return msgspec.msgpack.encode(tree)


def _decoded(frames):
    for frame in frames:
        with contextlib.suppress(BadMessageError):
            yield decode(frame, "me")


@pytest.mark.parametrize("message", SAMPLES, ids=lambda message: type(message).__name__)
def test_a_message_survives_the_wire(message):
    assert decode(encode(PREFILL, "me", message), "me") == (PREFILL, message)


def test_a_message_for_an_earlier_process_at_this_address_is_refused():
    with pytest.raises(BadMessageError, match="foreign"):
        decode(encode(PREFILL, "my predecessor", m.Offer(1)), "me")


def test_another_version_is_refused():
    tree = msgspec.msgpack.decode(encode(PREFILL, "me", m.Offer(1)))
    with pytest.raises(BadMessageError, match="version"):
        decode(msgspec.msgpack.encode([tree[0] + 1, *tree[1:]]), "me")


def test_deep_nesting_is_refused():
    with pytest.raises(BadMessageError, match="malformed"):
        decode(b"\x95" + encode(PREFILL, "me", m.Offer(1))[1:] + b"\x91" * 100_000, "me")


@seeded
@given(altered(), st.integers(0, 300), st.integers(0, 4), st.binary(max_size=4))
def test_damaged_bytes_are_a_message_or_a_refusal(frame, at, cut, junk):
    at %= len(frame)
    for _, message in _decoded([frame[:at] + junk + frame[at + cut :], frame[:at], junk]):
        assert isinstance(message, m.Message)


@seeded
@given(st.sampled_from([(PREFILL, PrefillRole), (DECODE, DecodeRole)]), st.lists(altered()))
def test_a_worker_with_an_open_room_takes_any_messages(who, frames):
    feed_worker(who, frames)


def feed_worker(who, frames):
    core = worker_core(*who, capabilities=frozenset({RETURNS}))
    for sender, message in itertools.chain([(FRONTEND, SAMPLES[1])], _decoded(frames)):
        core.on_message(sender, message, 0.0)
        for peer in PREFILL, DECODE:
            core.on_mover(Linked(peer.id), 0.0)
        if step := core.next_step(0.0):
            finish(core, step)
    core.hand_back()
    assert core.open_rooms == 0


@seeded
@given(st.lists(altered()))
def test_a_frontend_with_an_open_room_takes_any_messages(frames):
    feed_frontend(frames)


def feed_frontend(frames):
    dispatcher = Dispatcher(
        "words", DispatchConfig(3, 10, 1.5, 60, 60), itertools.count(1).__next__
    )
    for peer in PREFILL, DECODE:
        dispatcher.on_message(peer, status(peer), 0.0)
    listener = Recorder()
    dispatcher.submit("r", [Prompt((1, 2, 3, 4, 5), _SAMPLING)], listener, 0.0)
    for sender, message in _decoded(frames):
        dispatcher.on_message(sender, message, 0.1)
        dispatcher.tick([], 0.1)
    dispatcher.release("r")
    assert len(listener.ends) == 1
    assert dispatcher.admission.pending == 0
