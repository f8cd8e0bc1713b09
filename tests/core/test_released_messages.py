"""Processes of the last release and of this one understand each other, as a rolling upgrade needs.

`released_messages.json` holds the bytes that release fd3192e wrote for `MESSAGES`, in hex. It is a
recording: never change it to suit new code.
"""

import json
from pathlib import Path

import msgspec
import pytest

from kvrelay.protocol import messages as m
from kvrelay.protocol.codec import decode, encode
from kvrelay.protocol.sampling import CAPABILITY_FIELDS, Sampling, Token

RECORDED = json.loads(Path(__file__).with_name("released_messages.json").read_text())
SENDER, OTHER = m.Peer("sender", "tcp://sender:1"), m.Peer("other", "tcp://other:2")

# No field is at its default, and neighbours differ, so a field that is lost or moved shows.
_SAMPLING = Sampling(1, 2, 0.3, 0.4, 5, 0.6, 0.7, 0.8, 0.9, ((10, 1.1),), (12,), 13, 14, True, "g")
_DELTA = m.Delta(1, 2, 3, Token(4, -0.5, ((6, -0.7),)), "stop")
_RESULT = m.PromptResult(1, 2, (Token(3, -0.4),), (_DELTA,))
_INFO = m.WorkerInfo(SENDER, "decode", 1, "weights", "words", 2, 3, 4, 5, 6, "node")
_WORK = m.Work(1, 2, 3, 4, 5, 6, 7, 0.8)
_LOAD = m.Load(1, 2, 3, 4, m.Blocks(5, 6, 7, 8), 9, _WORK, (m.Link("other", "tcp", 1.5),), 10, 11)
MESSAGES = {
    "Ping": m.Ping(1.5, True),
    "Submit": m.Submit(
        1, (2,), (3,), (4,), _SAMPLING, SENDER, OTHER, "salt", "r", "t", True, m.Shortcut(5, True)
    ),
    "Abort": m.Abort(1, 2),
    "Output": m.Output((m.Started(1), _RESULT, _DELTA, m.Failure(1, "declined", "why", "other"))),
    "Status": m.Status(1.5, _INFO, "full", _LOAD, (2,), m.OtherFrontends(3, 4, ((5, -6),))),
    "Greeting": m.Greeting("weights", b"agent"),
    "Severed": m.Severed(),
    "Offer": m.Offer(1),
    "Grant": m.Grant(1, 2, (3,)),
    "Seal": m.Seal(1, 2, _RESULT),
    "Close": m.Close(1),
    "Settle": m.Settle(1, 2),
}


def known_part(new, old):
    """What a reader that knows only the fields of `old` keeps of `new`."""
    if isinstance(old, dict):
        return {key: known_part(new[key], old[key]) for key in old}
    if isinstance(old, list):
        return [known_part(new[index], each) for index, each in enumerate(old)]
    return new


@pytest.mark.parametrize("kind", RECORDED)
def test_we_read_what_the_last_release_wrote(kind):
    assert decode(bytes.fromhex(RECORDED[kind]), "me") == (SENDER, MESSAGES[kind])


@pytest.mark.parametrize("kind", RECORDED)
def test_we_write_what_the_last_release_wrote_and_only_add_to_it(kind):
    old = msgspec.msgpack.decode(bytes.fromhex(RECORDED[kind]))
    new = msgspec.msgpack.decode(encode(SENDER, "me", MESSAGES[kind]))
    assert known_part(new, old) == old


def test_a_sampling_field_that_the_last_release_would_drop_is_a_capability():
    *_, submit = msgspec.msgpack.decode(bytes.fromhex(RECORDED["Submit"]))
    (released,) = (field for field in submit if isinstance(field, dict))
    assert set(Sampling.__struct_fields__) == {*released, *CAPABILITY_FIELDS}
