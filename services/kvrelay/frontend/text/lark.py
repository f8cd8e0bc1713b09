"""Write a grammar in llguidance's Lark syntax, and trace its errors back to a body's fields."""

import json
import re

ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class Lark:
    """A grammar that is being written, one rule a line."""

    def __init__(self, marker_tokens: frozenset[str], param: str) -> None:
        """A marker among `marker_tokens` is matched as that token, and any other as text.

        `param` is the field to blame for a rule that names none of its own.
        """
        self.marker_tokens = marker_tokens
        self.param = param
        self.lines: list[str] = []
        self._params: list[str] = []

    def add(self, name: str, body: str, param: str | None = None) -> str:
        self.lines.append(f"{name}: {body}")
        self._params.append(param or self.param)
        return name

    def marker(self, marker: str) -> str:
        return marker if marker in self.marker_tokens else literal(marker)

    def text_through(self, name: str, marker: str) -> str:
        """Any text up to the first marker, and the marker."""
        if marker in self.marker_tokens:
            return f"{self.text_without(name.upper(), marker)} {marker}"
        self.add(f"{name}[lazy]", f"{ANY_TEXT} {literal(marker)}")
        return name

    def text_without(self, name: str, marker: str) -> str:
        """`name` is in capitals, which makes it one lexeme."""
        return self.add(name, f"{ANY_TEXT} & ~({ANY_TEXT} {literal(marker)} {ANY_TEXT})")

    def blame(self, problem: str) -> tuple[str, str]:
        """The field whose rule failed, and llguidance's message without the lines it quotes."""
        if problem.startswith("NoExtension"):
            return self.param, "no text can match it"
        found = re.match(r"(?:at (\d+)\(\d+\): )?(.*)", problem)
        assert found
        line = int(found[1] or 0)
        param = self._params[line - 1] if 0 < line <= len(self._params) else self.param
        cause = re.search(r"^error: (.*)", problem, re.MULTILINE)
        message = f"invalid regex: {cause[1]}" if cause else found[2]
        return param, message[:300]
