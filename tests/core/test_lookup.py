"""What the default drafter guesses, and how sure it is."""

import random
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.scheduling.lookup import WINDOW_TOKENS, Lookup

FILE = tuple(range(100, 300))


def after(answer, prompt=FILE, prediction=()):
    lookup = Lookup(prompt, prediction)
    for token in answer:
        lookup.read([token])
        lookup.search()
    return lookup


def test_the_longest_match_wins_and_then_the_latest():
    prompt = (1, 2, 3, 50, 9, 2, 3, 60, 8, 2, 3, 70, 7)
    assert after((1, 2, 3), prompt).guesses(1) == (50,)
    assert after((4, 2, 3), prompt).guesses(1) == (70,)
    assert after((5,), prompt).guesses(1) == ()


def test_a_loop_goes_round():
    assert after((1, 2, 1, 2)).guesses(5) == (1, 2, 1, 2, 1)


@pytest.mark.parametrize("cut", [0, 1, 30])
def test_a_copy_resumes_one_token_after_an_edit_although_that_token_stands_elsewhere_too(cut):
    resumed = FILE[50 + cut :]
    prompt = (*FILE, resumed[0], 1, 2, 3)
    assert after((*FILE[:50], 7, 8, resumed[0]), prompt).guesses(9) == resumed[1:10]


def test_a_prediction_is_followed_from_its_start_to_its_end_and_no_further():
    lookup = after((1,), prediction=(1, 2, 3))
    assert lookup.guesses(9) == (2, 3)
    assert len([*lookup.chances()]) == 2
    lookup.read((2, 3))
    lookup.search()
    assert lookup.guesses(9) == ()


def test_after_a_preamble_the_prediction_beats_the_file_that_it_edits():
    edited = (*FILE[:20], 7, *FILE[21:])
    assert after((*[9] * 70, *FILE[:10]), prediction=edited).guesses(12) == edited[10:22]


def test_chances_follow_how_often_guesses_were_right():
    noise = random.Random(0).choices(range(20), k=3000)
    misled = after(noise[1000:], noise[:1000])
    assert next(misled.chances()) < 0.15
    copying = [*islice(after(FILE[:100]).chances(), 20)]
    assert copying == sorted(copying, reverse=True) and copying[-1] > 0.7


def test_only_a_window_of_a_huge_prompt_is_read():
    prompt = (1, 2, *[0] * WINDOW_TOKENS, 3, 4, 5)
    assert (after((1,), prompt).guesses(1), after((3,), prompt).guesses(1)) == ((), (4,))


_TOKENS = st.lists(st.sampled_from([0, 1, 0xD800, 200_000]), max_size=30)


@given(_TOKENS, _TOKENS, st.lists(_TOKENS, max_size=8))
def test_every_guess_is_a_token_of_the_request_and_has_a_chance(prompt, prediction, steps):
    lookup, known = Lookup(prompt, prediction), {*prompt, *prediction}
    for tokens in steps:
        lookup.read(tokens)
        lookup.search()
        known.update(tokens)
        guesses = lookup.guesses(40)
        assert known.issuperset(guesses)
        assert len(guesses) == len([*islice(lookup.chances(), 40)])
