"""The order in which a worker computes prompts, and those that decode computes itself."""

import itertools

import pytest
from msgspec.structs import replace

from kvrelay.decode.role import DecodeRole
from kvrelay.prefill.role import PrefillRole
from kvrelay.protocol.actions import Linked, Send
from kvrelay.protocol.messages import (
    Abort,
    Delta,
    Failure,
    Grant,
    Offer,
    PromptResult,
    Shortcut,
    Submit,
)
from kvrelay.protocol.sampling import Sampling
from kvrelay.scheduling.shares import PATIENCE
from tests.core.parts import DECODE, FRONTEND, PREFILL, finish, local_submit, reports, worker_core

STEP = 8


@pytest.fixture(params=["prefill", "decode"])
def core(request):
    peer, role = (PREFILL, PrefillRole) if request.param == "prefill" else (DECODE, DecodeRole)
    return worker_core(peer, role, step_tokens=STEP)


def submit(core, room, prompt):
    """A prompt with nothing to hand over. A length stands for tokens that no other room has."""
    tokens = (room % 50, room // 50, *[0] * (prompt - 2)) if isinstance(prompt, int) else prompt
    pair = (PREFILL, None) if core.info.role == "prefill" else (None, DECODE)
    core.on_message(FRONTEND, Submit(room, tokens, (), (0,), Sampling(1), *pair), 0.0)


def run(core, steps=1000):
    """Return the rooms that opened."""
    for step in itertools.islice(iter(lambda: core.next_step(0.0), None), steps):
        finish(core, step)
    return [report.room for report in reports(core) if isinstance(report, PromptResult)]


def test_a_short_prompt_overtakes_long_ones_even_if_begun_and_equal_ones_keep_their_order(core):
    for room in 1, 2:
        submit(core, room, 10 * STEP)
    assert run(core, 2) == []
    submit(core, 3, STEP)
    assert [run(core, steps) for steps in (1, 8, 10)] == [[3], [1], [2]]


def test_a_long_prompt_ends_in_bounded_time_under_a_flood_of_short_ones(core):
    submit(core, 1, 10 * STEP)
    opened = []
    for room in range(2, 2 + (PATIENCE + 1) * 10):
        submit(core, room, STEP)
        opened += run(core, 1)
    assert opened[0] == 2 and 1 in opened


def test_a_cached_prompt_counts_as_short(core):
    submit(core, 1, (1,) * 80)
    run(core)
    submit(core, 2, 40)
    submit(core, 3, (1,) * 84)
    assert run(core) == [3, 2]


def test_a_begun_prompt_goes_on_while_a_shorter_one_waits_for_its_blocks():
    core = worker_core(PREFILL, PrefillRole, num_blocks=20, step_tokens=STEP)
    submit(core, 1, 80)
    run(core, 1)
    submit(core, 2, 8)
    assert run(core) == [1, 2]


def test_prefill_plans_a_second_step_only_if_it_is_full():
    core = worker_core(PREFILL, PrefillRole, step_tokens=STEP)
    submit(core, 1, 2 * STEP + 3)
    first, second = core.next_step(0.0), core.next_step(0.0)
    assert [step.chunks[0].start for step in (first, second)] == [0, STEP]
    finish(core, first)
    assert core.next_step(0.0) is None


def test_a_prompt_waits_for_the_step_in_flight_that_computes_its_prefix():
    core = worker_core(PREFILL, PrefillRole, step_tokens=STEP)
    submit(core, 1, (1,) * STEP)
    submit(core, 2, (1,) * 3 * STEP)
    first = core.next_step(0.0)
    assert core.next_step(0.0) is None
    finish(core, first)
    assert core.next_step(0.0).chunks[0].start == STEP


def offer(core, room, length):
    message = Submit(room, (room,) * length, (), (0,), Sampling(5), PREFILL, DECODE)
    core.on_message(FRONTEND, message, 0.0)
    core.on_mover(Linked(PREFILL.id), 0.0)
    core.on_message(PREFILL, Offer(room), 0.0)
    core.next_step(0.0)
    sent = [action.message for action in core.take_actions() if isinstance(action, Send)]
    return any(isinstance(message, Grant) for message in sent)


def test_short_prompts_are_granted_blocks_beside_one_that_fills_its_peer_s_share():
    core = worker_core(DECODE, DecodeRole, num_blocks=160)
    granted = [offer(core, room, length) for room, length in enumerate([240, 19, 19, 19])]
    assert granted == [True, True, True, False]


@pytest.mark.parametrize(("stream_due", "size"), [(False, 32), (True, 8)])
def test_decode_takes_full_chunks_unless_a_stream_would_wait_for_them(stream_due, size):
    core = worker_core(DECODE, DecodeRole)
    assert not stream_due or offer(core, 1, 5)
    core.on_message(FRONTEND, local_submit(2, range(40), max_tokens=5), 0.0)
    assert len(core.next_step(0.0).chunks[0].tokens) == size


def test_a_stream_that_resumes_after_a_preemption_does_not_wait_for_a_full_chunk():
    core = worker_core(DECODE, DecodeRole, num_blocks=12, prompt_tokens=2)
    core.on_message(FRONTEND, local_submit(1, range(1, 37), max_tokens=9), 0.0)
    core.on_message(FRONTEND, local_submit(2, [40], max_tokens=40), 0.0)
    while not core.scheduler.preemptions:
        finish(core, core.next_step(0.0))
    (preempted,) = core.scheduler.waiting
    (other,) = core.scheduler.running
    core.on_message(FRONTEND, Abort(other.submit.room), 0.0)
    core.on_message(FRONTEND, local_submit(3, [41] * 8, max_tokens=2), 0.0)

    step = core.next_step(0.0)

    assert preempted.prompt_done and preempted in core.scheduler.running
    assert sum(len(chunk.tokens) for chunk in step.chunks) <= 2


@pytest.mark.parametrize("max_tokens", [0, 1, 3])
def test_decode_computes_a_prompt_once_for_all_of_its_choices(max_tokens):
    core = worker_core(DECODE, DecodeRole)
    message = replace(local_submit(1, range(10), max_tokens=max_tokens), choices=(0, 1, 2))
    core.on_message(FRONTEND, message, 0.0)
    while step := core.next_step(0.0):
        finish(core, step)
    _, prompt_result, *deltas = reports(core)
    drawn = {(each.choice, each.position) for each in [*prompt_result.firsts, *deltas]}
    assert drawn == set(itertools.product(range(3), range(max_tokens)))
    assert all(isinstance(delta, Delta) for delta in deltas)
    load = core.load()
    assert load.work.computed_tokens == 10 + len(deltas)
    assert (core.open_rooms, load.blocks.held) == (0, 0)


def test_grants_do_not_take_the_seat_that_a_prompt_waits_for():
    core = worker_core(DECODE, DecodeRole)
    seats = core.scheduler.max_seqs
    for room in range(seats + 1):
        core.on_message(FRONTEND, local_submit(room, (1, 2), max_tokens=50), 0.0)
        finish(core, core.next_step(0.0))
    assert not offer(core, 20, 5)
    core.on_message(FRONTEND, Abort(0), 0.0)
    core.next_step(0.0)
    assert [each.submit.room for each in core.scheduler.running] == [*range(1, seats + 1)]
    assert core.load().waiting == 1


def objection(core, room, prompt):
    message = replace(local_submit(room, prompt, max_tokens=5), shortcut=Shortcut(8, at_once=True))
    core.on_message(FRONTEND, message, 0.0)
    failures = [report for report in reports(core) if isinstance(report, Failure)]
    assert all(failure.kind == "declined" for failure in failures)
    return "".join(failure.reason for failure in failures)


def test_decode_declines_a_shortcut_that_was_a_wrong_guess():
    core = worker_core(DECODE, DecodeRole)
    assert "not cached" in objection(core, 1, range(45))
    submit(core, 2, tuple(range(40)))
    run(core)
    assert not objection(core, 3, range(45))
    assert "fill the next step" in objection(core, 4, range(44))
    assert core.load().work.rooms == 2


def test_shortcuts_do_not_take_the_blocks_that_an_offer_waits_for():
    core = worker_core(DECODE, DecodeRole, num_blocks=12)
    assert [offer(core, 1, 20), offer(core, 2, 40)] == [True, False]
    assert "wait for a place" in objection(core, 3, (1, 2))
