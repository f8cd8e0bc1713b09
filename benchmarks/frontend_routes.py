"""How frontend.py asks each dialect for a stream, and finds the tokens in it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_ASK = [{"role": "user", "content": "Tell a story."}]


@dataclass(frozen=True)
class Route:
    path: str
    fields: dict[str, Any]
    mark: bytes
    """Each token's event has it once, and no word has it."""
    text_of: Callable[[dict[str, Any]], str]
    length_field: str = "max_tokens"
    opening_marks: int = 1
    """How many marks a stream has had with its first token."""


ROUTES = {
    "completions": Route(
        "/v1/completions", {"prompt": "Once upon a time"}, b"]", lambda e: e["choices"][0]["text"]
    ),
    "chat": Route(
        "/v1/chat/completions",
        {"messages": _ASK},
        b"]",
        lambda event: event["choices"][0]["delta"]["content"],
        opening_marks=2,
    ),
    "messages": Route(
        "/v1/messages", {"messages": _ASK}, b"text_delta", lambda event: event["delta"]["text"]
    ),
    "responses": Route(
        "/v1/responses",
        {"input": _ASK},
        b'"response.output_text.delta"',
        lambda event: event["delta"],
        length_field="max_output_tokens",
    ),
}
