"""Conversations without their words, to find out what a chat template does with a history.

A shape has one letter for each message:

    s u a t f   the text of the system, the user, the assistant, a tool or a function
    e           an empty answer
    c x b       a call: alone, after text, or with arguments that are no JSON
"""

import re
from collections.abc import Sequence
from typing import Any

from kvrelay.frontend.text.conversation import Call, Message

_ROLES: dict[str, Any] = {"s": "system", "u": "user", "t": "tool", "f": "function"}
_LETTERS = {role: letter for letter, role in _ROLES.items()} | {"developer": "s"}
_TEXTLESS = "ecb"
_CALL_ID = "a1b2c3d4e"


def shape_of(messages: Sequence[Message]) -> str:
    return "".join(
        _LETTERS.get(each.role) or ("cx" if each.calls else "ea")[bool(each.text)]
        for each in messages
    )


def stand_ins(shape: str) -> list[Message]:
    """Messages of this shape. Each one's text is its index."""
    messages = []
    for index, letter in enumerate(shape):
        calls = [Call(_CALL_ID, "f", "{" if letter == "b" else {})] if letter in "cxb" else []
        text = "" if letter in _TEXTLESS else f"#{index}#"
        call_id = _CALL_ID if letter == "t" else None
        messages.append(Message(_ROLES.get(letter, "assistant"), text, None, None, calls, call_id))
    return messages


def with_text(shape: str) -> list[int]:
    return [index for index, letter in enumerate(shape) if letter not in _TEXTLESS]


def shown(prompt: str) -> list[int]:
    """The indices of the stand-ins that a prompt holds, in its order."""
    return list(dict.fromkeys(map(int, re.findall(r"#(\d+)#", prompt))))
