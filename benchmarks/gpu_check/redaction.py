"""Takes out of a report whatever is secret, or names its machine or its user.

The report is given none of that on purpose. But it quotes errors and logs, and a peer's too.
"""

import getpass
import os
import re
import shlex
import socket
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

_SECRET_NAME = r"[\w-]*(?:key|token|secret|password|passwd|credentials?|auth)"
_SHORTEST_SECRET = 6
"""A shorter value, such as 1 or true, would match all over a report."""
_PATTERNS = (
    (r"(?<=://)[^/\s@]+@", "<secret>@"),
    (r"(?i)\b(bearer|basic) [\w.~+/=-]{8,}", r"\1 <secret>"),
    (r"\b(?:hf_|sk-|gh[pos]_)[\w-]{16,}", "<secret>"),
    (r"\bGPU-[0-9a-f-]{36}", "<gpu>"),
    (r"(?<![\w.])(?!127\.)(?:\d{1,3}\.){3}\d{1,3}(?![\w+]|\.\d)", "<address>"),
    (
        r"(?i)(?<![\w:])(?=[0-9a-f:]*::|(?:\w+:){7})[0-9a-f]{1,4}(?::[0-9a-f]{0,4}){2,7}(?![\w:])",
        "<address>",
    ),
)


class Redactor:
    def __init__(self, peer_command: str) -> None:
        """Make it before any variable is taken out of the environment."""
        words = shlex.split(peer_command)
        pairs = [*os.environ.items(), *pairwise(words), *(w.partition("=")[::2] for w in words)]
        secrets = {
            piece
            for name, value in pairs
            if re.match(rf"{_SECRET_NAME}s?(?![a-z])", name, re.IGNORECASE) and "tokens" not in name
            for piece in (value, *value.split(","))
            if len(piece) >= _SHORTEST_SECRET
        }
        self._literals = dict.fromkeys(secrets, "<secret>")
        self._literals |= {str(Path(__file__).parents[2]): ".", os.path.expanduser("~"): "~"}
        self._literals.pop("/", None)
        self._words = dict.fromkeys(
            (socket.gethostname(), socket.gethostname().split(".")[0]), "<host>"
        )
        with suppress(KeyError, OSError):  # A container's user may have no name.
            self._words[getpass.getuser()] = "<user>"
        self._words.pop("kvrelay", None)

    def __call__(self, text: str) -> str:
        for literal in sorted(self._literals, key=len, reverse=True):
            text = text.replace(literal, self._literals[literal])
        for pattern, replacement in _PATTERNS:
            text = re.sub(pattern, replacement, text)
        for word, replacement in self._words.items():
            text = re.sub(rf"\b{re.escape(word)}\b", replacement, text)
        return text
