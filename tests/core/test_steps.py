"""What goes into a step, and what is planned while one is in flight."""

import pytest

from kvrelay.decode.role import DecodeRole
from kvrelay.protocol.messages import Delta, Offer, PromptResult
from tests.core.parts import (
    DECODE,
    DRAWN,
    FRONTEND,
    PREFILL,
    finish,
    handoff_submit,
    local_submit,
    reports,
    worker_core,
)

STOP = 9


def streaming(prompt=(1, 2, 3), *, max_tokens=20, **options):
    """A decode worker with one stream that has its first token."""
    core = worker_core(DECODE, DecodeRole, **options)
    submit = local_submit(1, prompt, max_tokens=max_tokens, stop_token_ids=(STOP,))
    core.on_message(FRONTEND, submit, 0.0)
    finish(core, core.next_step(0.0))
    core.take_actions()
    return core


def test_a_second_step_is_planned_before_the_first_is_read_and_never_a_third():
    core = streaming()
    (first,), (second,) = core.next_step(0.0).chunks, core.next_step(0.0).chunks
    assert (first.tokens, first.start, first.follows) == ((DRAWN,), 3, None)
    assert (second.start, second.follows, second.draws[0].position) == (4, 0, 2)
    assert len(second.blocks) == len(first.blocks) + 1
    assert core.next_step(0.0) is None


@pytest.mark.parametrize("slow_steps", [False, True])
def test_a_slow_step_is_not_planned_ahead_of_a_stream_that_is_joining(slow_steps):
    core = streaming(slow_steps=slow_steps)
    core.on_message(FRONTEND, handoff_submit(2), 0.0)
    core.on_message(PREFILL, Offer(2), 0.0)
    assert core.next_step(0.0)
    assert (core.next_step(0.0) is None) == slow_steps


def test_a_step_carries_the_answer_so_far_only_if_the_sampling_reads_it():
    core = streaming()
    core.on_message(FRONTEND, local_submit(2, (1, 2), max_tokens=9, frequency_penalty=1), 0.0)
    finish(core, core.next_step(0.0))
    plain, penalised = (chunk.draws[0] for chunk in core.next_step(0.0).chunks)
    assert (plain.position, plain.generated) == (2, ())
    assert (penalised.position, penalised.generated) == (1, (DRAWN,))


def test_nothing_is_planned_past_max_tokens():
    core = streaming(max_tokens=2)
    assert core.next_step(0.0)
    assert core.next_step(0.0) is None


def test_a_token_computed_past_a_stop_reaches_neither_the_client_nor_the_cache():
    core = streaming((1, 2))
    first, second = core.next_step(0.0), core.next_step(0.0)
    finish(core, first, STOP)
    assert core.load().blocks.held == 1  # The second step is about to fill it.
    finish(core, second)
    assert [(r.token.id, r.finish) for r in reports(core)] == [(STOP, "stop")]
    assert (core.load().blocks.held, core.load().blocks.cached) == (0, 0)


def test_a_full_pool_waits_for_the_step_in_flight_and_then_preempts_the_youngest():
    core = worker_core(DECODE, DecodeRole, num_blocks=2)
    for room in 1, 2:
        core.on_message(FRONTEND, local_submit(room, (room, 2, 3), max_tokens=5), 0.0)
    finish(core, core.next_step(0.0))
    step = core.next_step(0.0)
    assert core.next_step(0.0) is None
    finish(core, step)
    (chunk,) = core.next_step(0.0).chunks
    assert (chunk.draws[0].prompt[0], core.scheduler.preemptions) == (1, 1)


def test_a_long_prompt_takes_a_bounded_part_of_each_step_and_pauses_no_stream():
    core = streaming(prompt_tokens=8)
    core.on_message(FRONTEND, local_submit(2, range(40), max_tokens=1), 0.0)
    for _ in range(5):
        step = core.next_step(0.0)
        assert [len(chunk.tokens) for chunk in step.chunks] == [1, 8]
        finish(core, step)
    heard = reports(core)
    assert [r.position for r in heard if isinstance(r, Delta)] == [1, 2, 3, 4, 5]
    assert [r.room for r in heard if isinstance(r, PromptResult)] == [2]


def test_a_step_is_stuck_by_its_own_time_and_not_by_its_wait():
    core = streaming()
    first, _ = core.next_step(0.0), core.next_step(0.0)
    finish(core, first, now_s=9.0)
    core.tick(18.0)
    assert core.state == "ready"
    core.tick(20.0)
    assert core.state == "stuck"
    assert core.load().work.busy_s == 9.0


def test_a_preempted_prompt_does_not_report_its_own_work_as_cached():
    core = streaming(max_tokens=8, num_blocks=8, prompt_tokens=2)
    core.on_message(FRONTEND, local_submit(2, range(10, 34), max_tokens=1), 0.0)
    while step := core.next_step(0.0):
        finish(core, step)
    (prompt_result,) = (report for report in reports(core) if isinstance(report, PromptResult))
    assert core.scheduler.preemptions == 1 and core.scheduler.work.cached_tokens > 0
    assert prompt_result.cached_tokens == 0
