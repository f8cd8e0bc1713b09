"""OpenAI's Predicted Outputs: text that the client expects much of the answer to repeat."""

from typing import Literal

from msgspec import Struct


class _TextPart(Struct):
    type: Literal["text"]
    text: str


class Prediction(Struct):
    type: Literal["content"]
    content: str | list[_TextPart]

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "".join(part.text for part in parts)
