"""Write a grammar in llguidance's Lark syntax, and trace its errors back to a body's fields."""

import json
import re
from collections.abc import Mapping

from llguidance import regex_to_lark

from kvrelay.frontend.errors import invalid
from kvrelay.frontend.text.conversation import RegexOutput

ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex_rule(output: RegexOutput) -> str:
    if (len(output.pattern) - len(output.pattern.rstrip("\\"))) % 2:
        raise invalid(output.param, "invalid regex: it ends with a lone backslash")
    return f"/{regex_to_lark(output.pattern, 'dw')}/"


class Lark:
    """A grammar that is being written."""

    def __init__(self, marker_tokens: Mapping[str, int], param: str) -> None:
        """A marker among `marker_tokens` is matched as that token, and any other as text.

        `param` is the field to blame for a rule that names none of its own.
        """
        self.marker_tokens = marker_tokens
        self.param = param
        self.lines: list[str] = []
        self._params: list[str] = []
        """One for each line of the text."""

    def add(self, name: str, body: str, param: str | None = None) -> str:
        self.lines.append(f"{name}: {body}")
        self._params += [param or self.param] * (1 + body.count("\n"))
        return name

    def marker(self, marker: str) -> str:
        if marker not in self.marker_tokens:
            return literal(marker)
        # llguidance knows a token by its name only if that is in angle brackets.
        return marker if marker.startswith("<") else f"<[{self.marker_tokens[marker]}]>"

    def text_through(self, name: str, marker: str) -> str:
        """Any text up to the first marker, and the marker."""
        if marker in self.marker_tokens:
            return f"{self.text_without(name.upper(), marker)} {self.marker(marker)}"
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
