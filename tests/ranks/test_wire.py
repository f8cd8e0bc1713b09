"""Steps reach the other ranks unchanged, at a cost that does not grow with their sequences."""

import socket

from hypothesis import given
from hypothesis import strategies as st

from kvrelay.protocol.sampling import Sampling
from kvrelay.scheduling.step import Chunk, Draw, Step
from kvrelay.worker.ranks.wire import StepPacker, Wire, encode

SAMPLINGS = [Sampling(max_tokens=9), Sampling(max_tokens=5, temperature=0.3, grammar="g")]
PROMPTS = [(1, 2, 3), (4,)]
TOKENS = st.lists(st.integers(0, 1), max_size=4).map(tuple)

draws = st.builds(Draw, st.integers(0, 1), st.sampled_from(PROMPTS), TOKENS)
chunks = st.builds(
    Chunk,
    tokens=TOKENS,
    start=st.integers(0, 9),
    blocks=TOKENS,
    sampling=st.sampled_from(SAMPLINGS),
    draws=st.lists(draws, max_size=2).map(tuple) | st.tuples(draws),
    scored=TOKENS,
    follows=st.none() | st.integers(0, 3),
)
steps = st.builds(Step, st.lists(chunks, max_size=6).map(tuple), st.just(((1, 2),)))


@given(st.lists(steps, max_size=6))
def test_any_run_of_steps_arrives_unchanged(run):
    near, far = (Wire(end.detach()) for end in socket.socketpair())
    packer, unpacker = StepPacker(), StepPacker()
    for step in run:
        near.send(packer.pack(step))
        assert unpacker.unpack(far.receive()) == step


def test_a_running_sequence_sends_only_what_is_new():
    prompt, sampling = tuple(range(5000)), Sampling(max_tokens=9999, grammar="g" * 5000)
    packer, unpacker, sizes = StepPacker(), StepPacker(), []
    for length in range(3000, 3003):
        draw = Draw(0, prompt, (*range(length), 0))
        step = Step((Chunk((0,), 5000 + length, (1,), sampling, (draw,), follows=0),))
        packed = packer.pack(step)
        sizes.append(len(encode(packed)))
        assert unpacker.unpack(packed) == step
    assert sizes[0] > 20_000
    assert max(sizes[1:]) < 200
