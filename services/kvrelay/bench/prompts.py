"""Requests, and prompts of random ids: those have an exact length, and no cache has them."""

import random
from dataclasses import dataclass

_FIRST_ID = 300
"""Below this lie most vocabularies' special tokens and raw bytes."""


@dataclass(frozen=True, slots=True)
class Request:
    prompt: list[int]
    output_tokens: int


@dataclass(frozen=True, slots=True)
class ChatRequest:
    messages: tuple[tuple[str, str], ...]
    """Each one's role and content."""
    output_tokens: int
    """At most: what a model writes past its answer's end tends to loop, which flatters drafts."""


class Prompts:
    def __init__(self, vocab_size: int, seed: str | None = None) -> None:
        self._ids = range(min(_FIRST_ID, vocab_size // 2), vocab_size)
        self._random = random.Random(seed)
        self._salt = self._random.getrandbits(64)

    def fresh(self, length: int) -> list[int]:
        return self._random.choices(self._ids, k=length)

    def block(self, key: int | str, length: int) -> list[int]:
        """The same tokens whenever this object is given the same key."""
        return random.Random(f"{self._salt}/{key}").choices(self._ids, k=length)

    def request(self, prompt_tokens: int, output_tokens: int) -> Request:
        return Request(self.fresh(prompt_tokens), output_tokens)
