"""What sliding windows and recurrent states take from a pool, and what the cache keeps of them."""

from msgspec.structs import replace

from kvrelay.decode.role import DecodeRole
from kvrelay.frontend.dispatch.cache_map import CacheMap
from kvrelay.kv.footprint import NO_BLOCK, fits, longest_sequence
from kvrelay.kv.prefix import Prefix
from kvrelay.protocol.messages import PromptResult
from tests.core.parts import (
    BLOCK_SIZE,
    DECODE,
    DRAWN,
    FRONTEND,
    finish,
    info,
    local_submit,
    reports,
    worker_core,
)

TEXT = tuple(index * index % 47 for index in range(400))
FIVE_IN_SIX = (None, *5 * [8])


def cached_tokens(core, prompt, max_tokens=1):
    """Serve a prompt, and say how much of it was reused."""
    room = core.scheduler.work.rooms
    core.on_message(FRONTEND, local_submit(room, prompt, max_tokens=max_tokens), 0.0)
    while step := core.next_step(0.0):
        finish(core, step)
    assert core.load().blocks.held == 0
    (result,) = (each for each in reports(core) if isinstance(each, PromptResult))
    return result.cached_tokens


def test_a_prompt_fits_a_pool_that_could_not_hold_it_for_every_layer():
    core = worker_core(DECODE, DecodeRole, num_blocks=160, step_tokens=8, windows=FIVE_IN_SIX)
    assert longest_sequence(core.info) == 400
    assert not fits(core.info, 401, 1, 1)
    assert cached_tokens(core, TEXT) == 0
    assert cached_tokens(core, TEXT) == 396


def test_a_stream_holds_only_its_windows():
    core = worker_core(DECODE, DecodeRole, windows=FIVE_IN_SIX)
    core.on_message(FRONTEND, local_submit(1, TEXT[:200], max_tokens=300), 0.0)
    while (step := core.next_step(0.0)).chunks[0].start < 400:
        finish(core, step)
    assert core.load().blocks.held == 101 + 5 * 4


def test_any_prefix_is_a_hit_although_the_windows_have_passed_it():
    core = worker_core(DECODE, DecodeRole, step_tokens=8, windows=FIVE_IN_SIX)
    cached_tokens(core, TEXT)
    assert [cached_tokens(core, (*TEXT[:end], 49)) for end in (3, 40, 202)] == [0, 40, 200]


def test_a_block_that_its_prompt_will_write_again_is_not_cached():
    core = worker_core(DECODE, DecodeRole, step_tokens=8, windows=(None, 8))
    core.on_message(FRONTEND, local_submit(1, TEXT, max_tokens=1), 0.0)
    step = core.next_step(0.0)
    assert step.chunks[0].blocks[-1] == NO_BLOCK
    finish(core, step)
    (prompt,) = core.scheduler.running
    twin = type(prompt)(prompt.submit, (0,))
    assert (prompt.computed, core.scheduler.cached_tokens(twin)) == (8, 0)


def test_the_next_turn_starts_from_a_saved_state():
    core = worker_core(DECODE, DecodeRole, state_blocks=3)
    assert cached_tokens(core, TEXT[:50], max_tokens=20) == 0
    assert cached_tokens(core, TEXT[:50] + (DRAWN,) * 20 + TEXT[:9]) == 68
    # Templates drop the reasoning, and with it the last tokens of the prompt that opened it.
    assert cached_tokens(core, TEXT[:50] + (49,) * 30) == 48
    assert cached_tokens(core, TEXT[:46] + (49,) * 30) == 40


def test_a_stream_keeps_only_its_latest_state_cached():
    core = worker_core(DECODE, DecodeRole, state_blocks=3)
    cached_tokens(core, (1,), max_tokens=100)
    assert core.load().blocks.cached == 100 // BLOCK_SIZE + 3


def test_the_third_prompt_with_a_prefix_finds_its_state_and_the_frontend_expects_that():
    core = worker_core(DECODE, DecodeRole, state_blocks=3)
    guess = CacheMap(replace(info(DECODE), state_blocks=3))
    for ending, expected in ((47, 0), (48, 0), (49, 100)):
        prompt = TEXT[:102] + (ending,) * 40
        assert guess.cached_tokens(Prefix(prompt, "")) == expected
        assert cached_tokens(core, prompt) == expected
        guess.add(Prefix(prompt, ""))
