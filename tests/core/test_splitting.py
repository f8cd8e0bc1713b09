"""A failed step runs again in parts: which parts, and how many at most."""

import pytest

from kvrelay.protocol.sampling import Sampling, Token
from kvrelay.scheduling.splitting import MOST_PIECES, Fault, run_in_parts
from kvrelay.scheduling.step import Chunk, ChunkResult, Draw, Save

FULL = Fault("full", out_of_memory=True)
GIVEN_UP = ChunkResult(error="full", retry=True)


def chunk(length, draws=1, **fields):
    choices = tuple(Draw(choice, (), ()) for choice in range(draws))
    return Chunk(tuple(range(length)), 0, (), Sampling(9), choices, **fields)


def split(chunks, fits, fault=FULL):
    """Return the results, and every part that was tried. A draw gives its choice's number."""
    tried = []

    def run(part):
        tried.append(part)
        if not fits(part):
            return fault
        return [ChunkResult(tuple(Token(draw.choice) for draw in each.draws)) for each in part]

    return run_in_parts(chunks, fault, run, list), tried


def rows(part):
    return sum(len(each.tokens) + len(each.drafts) for each in part)


def test_streams_run_in_two_halves_and_not_one_by_one():
    results, tried = split([chunk(1)] * 256, lambda part: rows(part) <= 200)
    assert [len(part) for part in tried] == [128, 128]
    assert results == [ChunkResult((Token(0),))] * 256


@pytest.mark.parametrize("most_rows", [0, 1, 127, 128, 129])
def test_a_long_prompt_is_given_up_before_it_takes_a_run_for_each_token(most_rows):
    (result,), tried = split([chunk(8192)], lambda part: rows(part) <= most_rows)
    assert len(tried) < 2 * MOST_PIECES
    assert result == (GIVEN_UP if most_rows < 128 else ChunkResult((Token(0),)))


def test_a_chunk_that_never_fits_costs_its_neighbours_nothing():
    chunks = [chunk(3), chunk(9, long_rope=True), chunk(1)]
    results, _ = split(chunks, lambda part: not any(each.long_rope for each in part))
    assert [result.error for result in results] == [None, "full", None]


def test_choices_are_drawn_a_few_at_a_time():
    (result,), _ = split([chunk(2, draws=7)], lambda part: len(part[0].draws) <= 2)
    assert [token.id for token in result.drawn] == list(range(7))


def test_drafts_are_dropped_with_the_states_after_them():
    saves = tuple(Save(length, (length,)) for length in (1, 2, 3))
    (result,), tried = split([chunk(1, drafts=(5, 6), saves=saves)], lambda part: rows(part) == 1)
    assert (result.error, tried) == (None, [[chunk(1, saves=saves[:1])]])


def test_another_fault_is_the_chunks_own_and_final():
    results, tried = split([chunk(50)] * 2, lambda _: False, Fault("bug", out_of_memory=False))
    assert (results, len(tried)) == ([ChunkResult(error="bug")] * 2, 2)
