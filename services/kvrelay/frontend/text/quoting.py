"""Keep a control token that a message spells, such as `<|im_end|>`, as plain text.

Before the template runs, a mark goes into each such spelling, so that the tokenizer does not match
it. The mark's own tokens are taken out afterwards.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from kvrelay.frontend.text.windows import Tokens

_T = TypeVar("_T")
_MARK = "\U0010ffff"
"""No text holds this code point, so no tokenizer has learnt to merge it with a neighbour."""
_BRACKETED = r"<[^<>\s]{1,64}>|\[[^\[\]<\s]{1,64}\]"
"""Nearly all control tokens. A tokenizer may have thousands, too many to try at each position."""


class Quoter:
    def __init__(self, control_tokens: Iterable[str]) -> None:
        self._tokens = frozenset(token for token in control_tokens if len(token.strip()) > 1)
        others = [token for token in self._tokens if not re.fullmatch(_BRACKETED, token)]
        # As a look-ahead it also finds a token that starts inside another's brackets.
        spellings = "|".join([*map(re.escape, sorted(others)), _BRACKETED])
        self._pattern = re.compile(f"(?=({spellings})).", re.DOTALL)

    def quote(self, value: Any, keep: Collection[str] = ()) -> Any:
        """A copy of a JSON value in which no string spells a control token, but those in `keep`."""

        def mark(found: re.Match[str]) -> str:
            return found[0] + _MARK * (found[1] in self._tokens and found[1] not in keep)

        if isinstance(value, str):
            return self._pattern.sub(mark, value)
        if isinstance(value, list):
            return [self.quote(each, keep) for each in value]
        if isinstance(value, dict):
            return {self.quote(key, keep): self.quote(each, keep) for key, each in value.items()}
        return value


@dataclass(frozen=True, slots=True)
class Unmarked:
    """The tokens of a quoted text, less those of the marks. It reads like an Encoding."""

    encoding: Tokens
    text: str

    @property
    def ids(self) -> list[int]:
        return self._keep(self.encoding.ids)

    @property
    def tokens(self) -> list[str]:
        return self._keep(self.encoding.tokens)

    def __len__(self) -> int:
        return len(self.ids)

    def _keep(self, values: list[_T]) -> list[_T]:
        if _MARK not in self.text:
            return values
        spans = zip(values, self.encoding.offsets, strict=True)
        return [value for value, (start, end) in spans if self.text[start:end] != _MARK]
