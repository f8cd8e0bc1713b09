"""Varied requests from a seed. They suit any model with a chat template and 2,048 positions."""

import random
from dataclasses import dataclass
from string import ascii_lowercase

_WORDS = "the user asks a question and one worker writes an answer Hello world! Café 日本語 🙂"
# Some come up in most models' answers. Others only begin to, so that text is held back.
_STOPS = ["the", " an", "er", "\n\n", "e\1\2", " \0\0\0", "。"]
_IDS = range(3, 300)
_LETTER_IDS = range(60, 100)
"""A byte-level vocabulary has its lowercase letters among these."""
BACKGROUND_PATH = "/v1/responses"


@dataclass(frozen=True)
class Request:
    number: int
    path: str
    body: dict
    later_turns: tuple[list[int], ...] = ()
    """What each adds to the turn before and its answer."""


def make_requests(count, seed, *, for_any_release=False):
    """`for_any_release` leaves out the routes and fields that the first release lacks."""
    rng = random.Random(f"requests {seed}")
    shared = [rng.choices(_IDS, k=length) for length in (16, 100, 400)]
    return [_request(number, rng, shared, for_any_release) for number in range(count)]


def _request(number, rng, shared, for_any_release):
    body = {
        "seed": rng.randrange(2**31),
        "max_tokens": rng.choice([1, 2, rng.randint(3, 40), *rng.sample(range(40, 300), 3)]),
        "n": rng.choice([1, 1, 1, 2, 3]),
        "temperature": rng.choice([0, 0.7, 1, 1.3]),
    }
    optional = {
        "top_p": 0.9,
        "top_k": 40,
        "min_p": 0.02,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.2,
        "repetition_penalty": 1.15,
        "logit_bias": {str(rng.choice(_IDS)): 3},
        "ignore_eos": True,
        "min_tokens": body["max_tokens"] // 2,
        "stop": rng.sample(_STOPS, 2),
    }
    body |= {name: value for name, value in optional.items() if rng.random() < 0.3}
    if rng.random() < 0.1:  # A grammar decides by itself where the answer may end.
        body |= {
            "guided_regex": "[A-Z][a-z ]{20,90}: the user asks [0-9]{30}",
            "min_tokens": 0,
            "ignore_eos": False,
        }
    elif not for_any_release and rng.random() < 0.2:
        body |= _token_lists(rng)
    if rng.random() < 0.6:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    top = rng.choice([None, None, 0, 2])

    if number % 6 == 5 and not for_any_release:
        # Long enough to be running when its frontend is hit.
        body |= {"input": _text(rng), "n": 1, "top_logprobs": top, "ignore_eos": True}
        body |= {"max_tokens": rng.randint(200, 400), "guided_regex": None, "stream_options": None}
        body["stop"] = _STOPS[4:6]
        return Request(number, BACKGROUND_PATH, body)

    if number % 6 == 2 and not for_any_release:
        body |= {"prompt": _tokens(rng, shared)[:400], "logprobs": top, "return_token_ids": True}
        body["max_tokens"] = max(40, body["max_tokens"])
        # Each adds too much for decode to compute it, so prefill has the last answer returned.
        turns = tuple(rng.choices(_IDS, k=rng.randint(40, 200)) for _ in range(rng.randint(1, 2)))
        return Request(number, "/v1/completions", body, turns)

    if rng.random() < 0.2:
        body["messages"] = [{"role": "user", "content": _text(rng)}]
        body |= {} if top is None else {"logprobs": True, "top_logprobs": top}
        if not for_any_release:
            body["prediction"] = {"type": "content", "content": _text(rng)}
        return Request(number, "/v1/chat/completions", body)

    as_text = rng.random() < 0.3
    size = rng.choice([1, 1, 1, 1, 2, 4])
    body["prompt"] = [_text(rng) if as_text else _tokens(rng, shared) for _ in range(size)]
    body |= {"logprobs": top, "echo": as_text and rng.random() < 0.4}
    return Request(number, "/v1/completions", body)


def _token_lists(rng):
    """With few tokens to draw from, bad words of several tokens keep coming up across a retry."""
    allowed = {"allowed_token_ids": rng.sample(_IDS, 40)}
    pairs = [first + second for first in ascii_lowercase for second in ascii_lowercase]
    bad = {"bad_words": rng.sample(pairs, 200)}
    return rng.choice([allowed, bad, bad | {"allowed_token_ids": list(_LETTER_IDS)}])


def _text(rng):
    return " ".join(rng.choices(_WORDS.split(), k=rng.randint(1, 40)))


def _tokens(rng, shared):
    """Up to six prefill chunks long, and often with a start that the caches have."""
    length = rng.choice([1, 16, 17, rng.randint(2, 100), rng.randint(100, 1100)])
    return rng.choice([[], [], *shared]) + rng.choices(_IDS, k=length)
