"""Control messages. Each is refused by the decoder, or taken by a core that has a room open."""

import contextlib

import msgspec

from kvrelay.decode.role import DecodeRole
from kvrelay.prefill.role import PrefillRole
from kvrelay.protocol.codec import encode
from tests.core import test_codec
from tests.core.parts import DECODE, FRONTEND, PREFILL
from tests.fuzz.mutate import damaged, mutated


@contextlib.contextmanager
def target(folder, *, quick):
    yield _check


def _check(rng):
    frames = []
    for message in rng.choices(test_codec.SAMPLES, k=12):
        tree = msgspec.msgpack.decode(encode(rng.choice([FRONTEND, PREFILL, DECODE]), "", message))
        if rng.randrange(2):
            tree[3] = mutated(tree[3], rng)
        frames.append(damaged(msgspec.msgpack.encode(tree), rng))
    test_codec.feed_worker(rng.choice([(PREFILL, PrefillRole), (DECODE, DecodeRole)]), frames)
    test_codec.feed_frontend(frames)
