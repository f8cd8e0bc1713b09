import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pytest

from harness.ops import GivenLogits
from kvrelay.protocol.sampling import MIN_LOGPROB, Sampling, Token
from kvrelay.scheduling.step import Chunk, Draw

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

PROBABILITIES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
LOGITS = np.log(PROBABILITIES) + 3


class NoToken(Exception):
    pass


def draws(
    logits: Any,
    seeds: Iterable[int],
    *,
    choice: int = 0,
    prompt: tuple[int, ...] = (),
    generated: tuple[int, ...] = (),
    **sampling: Any,
) -> list[Token]:
    cases = [(Sampling(9, seed, **sampling), Draw(choice, prompt, generated)) for seed in seeds]
    rows = np.tile(np.array(logits, np.float32), (len(cases), 1))
    results = GivenLogits(len(logits)).draw(cases, rows)
    if results[0].error:
        raise NoToken(results[0].error)
    return [result.drawn[0] for result in results]


def draw(logits: Any, seed: int = 0, **options: Any) -> Token:
    return draws(logits, [seed], **options)[0]


def greedy(logits: Any, **options: Any) -> int:
    return draw(logits, temperature=0, **options).id


def support(logits: Any, **options: Any) -> set[int]:
    return {token.id for token in draws(logits, range(600), **options)}


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 1e300}, np.ones(5)),
        ({"top_k": 3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_p": 0.69}, [0, 0.4, 0, 0.3, 0]),
        ({"top_p": 0.71}, [0, 0.4, 0, 0.3, 0.15]),
        ({"min_p": 0.2}, [0.1, 0.4, 0, 0.3, 0.15]),
        ({"top_k": 3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0]),
        ({"temperature": 0.5, "top_p": 0.8}, [0, 0.16, 0, 0.09, 0]),
        ({"logit_bias": ((2, math.log(4)), (1, -100))}, [0.1, 0, 0.2, 0.3, 0.15]),
        ({"stop_token_ids": (1,), "min_tokens": 1}, [0.1, 0, 0.05, 0.3, 0.15]),
    ],
)
def test_draws_follow_the_distribution(options: dict[str, Any], weights: Any) -> None:
    # Spread over a vocabulary of several runs, among tokens that have no chance.
    ids = [0, 1, 2, 255, 600] if options.get("temperature", 1) <= 1 else list(range(5))
    logits = np.full(max(ids) + 1, -1e4)
    logits[ids] = LOGITS
    total = 3000
    counts = Counter(token.id for token in draws(logits, range(total), **options))
    assert set(counts) <= set(ids)
    for token_id, share in zip(ids, np.array(weights) / np.sum(weights), strict=True):
        assert abs(counts[token_id] - total * share) <= 4 * math.sqrt(total * share * (1 - share))


@pytest.mark.parametrize("spread", [0.001, 1, 5])
@pytest.mark.parametrize("top_p", [0.02, 0.5, 0.97])
def test_top_p_draws_what_a_full_sort_would(spread: float, top_p: float) -> None:
    logits = (spread * np.random.default_rng(1).standard_normal(3001)).astype(np.float32)
    order = np.argsort(-logits, kind="stable")
    running = np.exp(logits[order].astype(np.float64)).cumsum()
    truncated = logits.copy()
    truncated[order[running.searchsorted(top_p * running[-1]) + 1 :]] = -1e4
    for seed in range(50):
        assert draw(logits, seed=seed, top_p=top_p) == draw(truncated, seed=seed)


def test_seed_choice_and_position_each_key_the_draw() -> None:
    flat = np.zeros(50_000)
    keys = [(s, c, (0,) * p) for s in (0, 1, 2**63 - 1) for c in range(3) for p in range(3)]
    first, again = (
        [draw(flat, seed=s, choice=c, generated=g).id for s, c, g in keys] for _ in range(2)
    )
    assert first == again
    assert len(set(first)) == len(keys)


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"temperature": 1e-300}, {"top_p": 0}, {"top_p": 1e-300}, {"top_k": 1}],
)
def test_greedy_takes_the_lowest_id_among_the_likeliest(options: dict[str, Any]) -> None:
    assert support([1, 2, 2, 1.9], **options) == {1}


def test_filters_break_ties_by_the_lower_id() -> None:
    logits = [0, 0, 0, 0.1, 0, 0]
    assert support(logits, top_k=3) == {0, 1, 3}
    assert support(logits, top_p=0.45) == {0, 1, 3}
    assert support([0, 1, 1], min_p=1) == {1, 2}
    assert [token_id for token_id, _ in draw(logits, logprobs=3).top] == [3, 0, 1]


def test_presence_and_frequency_count_generated_tokens_only() -> None:
    assert greedy([2, 1], prompt=(0, 0), presence_penalty=2, frequency_penalty=2) == 0
    assert greedy([2, 1], generated=(0,), presence_penalty=1.1) == 1
    assert greedy([2, 1], generated=(0, 0), presence_penalty=0.6) == 0
    assert greedy([2, 1], generated=(0,), frequency_penalty=0.6) == 0
    assert greedy([2, 1], generated=(0, 0), frequency_penalty=0.6) == 1
    assert greedy([2, 1], generated=(1,), frequency_penalty=-1.1) == 1


def test_the_repetition_penalty_counts_the_prompt_and_each_token_once() -> None:
    assert greedy([2, 1.5], prompt=(0,), repetition_penalty=1.5) == 1
    assert greedy([-1, -1.2], generated=(0,), repetition_penalty=1.5) == 1
    assert greedy([2, 1.5], prompt=(0, 0), generated=(0,), repetition_penalty=1.3) == 0
    assert support([2, 3, -1], prompt=(0, 2), repetition_penalty=1e-320) == {0}
    assert support([2, 99, -1], prompt=(0, 2), repetition_penalty=1e308) == {1}


def test_no_stop_token_comes_before_min_tokens() -> None:
    options = {"stop_token_ids": (0,), "min_tokens": 2, "logit_bias": ((0, 100),)}
    assert greedy([2, 1], generated=(1,), **options) == 1
    assert greedy([2, 1], generated=(1, 1), **options) == 0
    with pytest.raises(NoToken, match="forbidden"):
        greedy([2, 1], stop_token_ids=(0, 1), min_tokens=1)


def test_logprobs_are_the_models_own_and_only_given_when_asked() -> None:
    assert draw(LOGITS, temperature=0) == Token(1)
    assert draw(LOGITS, temperature=0, logprobs=0) == Token(1, pytest.approx(math.log(0.4)))
    token = draw(LOGITS, temperature=0.3, top_k=2, logit_bias=((2, 50),), logprobs=20)
    assert (token.id, token.logprob) == (2, pytest.approx(math.log(0.05)))
    assert [token_id for token_id, _ in token.top] == [1, 3, 4, 0, 2]
    assert [math.exp(logprob) for _, logprob in token.top] == pytest.approx(
        [0.4, 0.3, 0.15, 0.1, 0.05]
    )


def test_a_logprob_is_never_minus_infinity() -> None:
    assert draw([3e38, -3e38], logprobs=2).top == ((0, 0), (1, MIN_LOGPROB))


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_are_an_error(poison: float) -> None:
    with pytest.raises(NoToken, match="not finite"):
        greedy([0, poison, 1])


def test_the_choices_that_share_a_row_do_not_see_each_others_edits() -> None:
    sampling = Sampling(9, temperature=0, logit_bias=((0, -0.6),), logprobs=0)
    choices = tuple(Draw(choice, (), ()) for choice in range(3))
    (result,) = GivenLogits(2).run([Chunk((0,), 0, (0,), sampling, choices)], np.float32([[2, 1]]))
    assert result.drawn == (draw([2, 1], temperature=0, logprobs=0),) * 3


@pytest.mark.parametrize(
    ("options", "generated", "left"),
    [
        ({"allowed_token_ids": (0, 4)}, (), {0, 4}),
        ({"allowed_token_ids": (0, 4), "top_k": 1}, (), {4}),
        ({"allowed_token_ids": (0, 4), "stop_token_ids": (4,), "min_tokens": 1}, (), {0}),
        ({"allowed_token_ids": (0, 1, 4), "bad_words": ((1,),)}, (), {0, 4}),
        ({"bad_words": ((1,), (2, 3), (0, 2, 4))}, (), {0, 2, 3, 4}),
        ({"bad_words": ((1,), (2, 3), (0, 2, 4))}, (2,), {0, 2, 4}),
        ({"bad_words": ((1,), (2, 3), (0, 2, 4))}, (4, 0, 2), {0, 2}),
        ({"bad_words": ((1,), (2, 3), (0, 2, 4))}, (0, 2, 0), {0, 2, 3, 4}),
    ],
)
def test_only_allowed_tokens_that_complete_no_bad_word_are_drawn(options, generated, left):
    # The prompt's end does not count towards a bad word.
    assert support(LOGITS, prompt=(0, 2), generated=generated, **options) == left


def test_a_prompts_tokens_are_ranked_only_where_that_is_asked_for():
    plain = Sampling(0, logprobs=0, score_prompt=True)
    ranking = Sampling(0, logprobs=0, score_prompt=True, rank_prompt=True)
    chunks = [Chunk((0, 0, 0), 0, (0,), each, scored=(2, 1, 0)) for each in (plain, ranking)]
    results = GivenLogits(5).run(chunks, np.tile(LOGITS.astype(np.float32), (6, 1)))
    assert [[token.rank for token in each.scores] for each in results] == [[0, 0, 0], [5, 1, 4]]
