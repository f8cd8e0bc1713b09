"""Ways to rewrite a history's calls that several formats need."""

import json
from collections.abc import Callable

from kvrelay.frontend.fields import Json


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def spell_calls(messages: list[Json], spell: Callable[[list[Json]], str]) -> None:
    """For a template that reads only `content`. `spell` gets each call's name and arguments."""
    for message in messages:
        if calls := message.pop("tool_calls", None):
            text = spell([call["function"] for call in calls])
            message["content"] = "\n".join(filter(None, [message["content"], text]))


def one_call_each(messages: list[Json]) -> list[Json]:
    """For a template that takes no parallel calls: each gets a message, just before its result."""
    retold: list[Json] = []
    waiting: list[Json] = []  # The calls that are not yet placed.
    said: Json = {}  # The rest of their message, which goes with the first that is placed.

    def place(call: Json) -> None:
        nonlocal said
        retold.append(said | {"tool_calls": [call]})
        said = {"role": "assistant", "content": ""}

    for message in messages:
        if message["role"] == "tool" and waiting:
            ids, wanted = [call["id"] for call in waiting], message.get("tool_call_id")
            place(waiting.pop(ids.index(wanted) if wanted in ids else 0))
            retold.append(message)
            continue
        for call in waiting:
            place(call)
        said, waiting = message, list(message.get("tool_calls", ()))
        if not waiting:
            retold.append(message)
    for call in waiting:
        place(call)
    return retold
