"""To a model, a custom tool is a function of one string. To a client, its input is that string."""

import json
import re

_OPENING = re.compile(r'\s*\{\s*"[^"\\]*"\s*:\s*"')
_PLAIN = re.compile(r'[^"\\]*')
_ESCAPE = re.compile(
    r'\\u(?i:d[89ab][\da-f]{2}(?-i:\\u)d[c-f][\da-f]{2}|[\da-f]{4})|\\["\\/bfnrt]', re.A
)
_PAIR_CHARS = len(r"\ud83d\ude00")


class InputDecoder:
    """Turns `{"input": "..."}` into the string as it arrives. Other text comes out as it is."""

    def __init__(self) -> None:
        self._held = ""
        self._opened = self._closed = False

    def feed(self, json_text: str, *, last: bool = False) -> str:
        if self._closed:
            return ""
        text, position, parts = self._held + json_text, 0, []
        if not self._opened:
            if not (opening := _OPENING.match(text)):
                self._held = text
                return text if last else ""
            self._opened, position = True, opening.end()
        while plain := _PLAIN.match(text, position):
            parts.append(plain[0])
            position = plain.end()
            ahead = text[position : position + _PAIR_CHARS]
            self._closed = ahead.startswith('"')
            undecided = ahead == "\\" or (ahead.startswith("\\u") and len(ahead) < _PAIR_CHARS)
            if self._closed or not ahead or (undecided and not last):
                break
            escape = _ESCAPE.match(ahead)
            char = json.loads(f'"{escape[0]}"') if escape else "\\"
            parts.append("\ufffd" if "\ud800" <= char <= "\udfff" else char)
            position += escape.end() if escape else 1
        self._held = text[position:]
        return "".join(parts)
