"""Rewrite the histories that a chat template refuses, or drops text from.

Each repair has a probe: a short conversation that needs it. A template gets only the repairs whose
probes it fails at start-up. A repair changes messages where they stand, so that a longer history
still extends the prompt of a shorter one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvrelay.frontend.fields import Json
from kvrelay.frontend.text.formats.base import TemplateInput

_BLANK = " "
"""The text of a message that only fills a place. Some templates refuse an empty one."""


@dataclass(frozen=True, slots=True)
class Repair:
    probes: tuple[str, ...]
    """Shapes of conversations, in the letters of `shapes.py`."""
    apply: Callable[[TemplateInput], None]


def _join_opening_systems(given: TemplateInput) -> None:
    messages = given.messages
    count = next((i for i, each in enumerate(messages) if each["role"] != "system"), len(messages))
    if count > 1:
        messages[:count] = [_joined(messages[:count])]


def _later_systems_as_user(given: TemplateInput) -> None:
    for message in given.messages[1:]:
        if message["role"] == "system":
            message["role"] = "user"


def _opening_system_as_user(given: TemplateInput) -> None:
    if given.messages[0]["role"] == "system":
        given.messages[0]["role"] = "user"


def _lone_system_as_user(given: TemplateInput) -> None:
    if len(given.messages) == 1:
        _opening_system_as_user(given)


def _function_results_as_user(given: TemplateInput) -> None:
    for message in given.messages:
        if message["role"] == "function":
            message["role"] = "user"


def _stray_results_as_user(given: TemplateInput) -> None:
    after_call = False
    for message in given.messages:
        if message["role"] != "tool":
            after_call = "tool_calls" in message
        elif not after_call:
            message["role"] = "user"


def _join_neighbours(given: TemplateInput) -> None:
    runs: list[list[Json]] = []
    for message in given.messages:
        role, last = message["role"], runs[-1][-1] if runs else {}
        if role in ("user", "assistant") and role == last.get("role") and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    given.messages = [_joined(run) for run in runs]


def _open_with_user(given: TemplateInput) -> None:
    messages = given.messages
    first = next((i for i, each in enumerate(messages) if each["role"] != "system"), None)
    if first is not None and messages[first]["role"] != "user":
        messages.insert(first, {"role": "user", "content": _BLANK})


def _add_missing_user(given: TemplateInput) -> None:
    if not any(message["role"] == "user" for message in given.messages):
        _open_with_user(given)


def _system_into_last_user(given: TemplateInput) -> None:
    """Mistral Nemo's template puts it there itself, but only if no message follows."""
    messages = given.messages
    users = [message for message in messages if message["role"] == "user"]
    if users and messages[0]["role"] == "system" and messages[-1]["role"] != "user":
        users[-1].update(_joined([messages.pop(0), users[-1]]))


def _text_before_calls(given: TemplateInput) -> None:
    split: list[Json] = []
    for message in given.messages:
        if "tool_calls" in message and message["content"]:
            split.append({"role": "assistant", "content": message["content"]})
            message["content"] = ""
        split.append(message)
    given.messages = split


def _answer_before_user(given: TemplateInput) -> None:
    filled: list[Json] = []
    for message in given.messages:
        last = filled[-1] if filled else {}
        if message["role"] == "user" and (last.get("role") == "tool" or "tool_calls" in last):
            filled.append({"role": "assistant", "content": _BLANK})
        filled.append(message)
    given.messages = filled


def _fill_empty_answers(given: TemplateInput) -> None:
    for message in given.messages:
        if message["role"] == "assistant" and "tool_calls" not in message:
            message["content"] = message["content"] or _BLANK


def _wrap_broken_arguments(given: TemplateInput) -> None:
    for message in given.messages:
        for call in message.get("tool_calls", ()):
            if not isinstance(arguments := call["function"]["arguments"], dict):
                call["function"]["arguments"] = {"arguments": arguments}


def _spell_out_unions(given: TemplateInput) -> None:
    """Hermes 3's template recurses without end on the type "null"."""

    def rewrite(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        schema = {key: rewrite(child) for key, child in value.items()}
        if (declared := schema.get("type")) == "null" or isinstance(declared, list):
            del schema["type"]
            names = declared if isinstance(declared, list) else [declared]
            schema.setdefault("anyOf", [{"type": name} for name in names])
        return schema

    given.tools = [rewrite(tool) for tool in given.tools]


def _joined(messages: list[Json]) -> Json:
    """The last message, with the text of all."""
    texts = filter(None, (message["content"] for message in messages))
    return messages[-1] | {"content": "\n\n".join(texts)}


REPAIRS = (
    Repair(("u",), _spell_out_unions),
    Repair(("ubt",), _wrap_broken_arguments),
    Repair(("ssu",), _join_opening_systems),
    Repair(("suasu",), _later_systems_as_user),
    Repair(("su",), _opening_system_as_user),
    Repair(("s",), _lone_system_as_user),
    Repair(("uaf",), _function_results_as_user),
    Repair(("uat",), _stray_results_as_user),
    Repair(("uu", "uaau"), _join_neighbours),
    Repair(("au",), _open_with_user),
    Repair(("a", "sa"), _add_missing_user),
    Repair(("suct",), _system_into_last_user),
    Repair(("uxt",), _text_before_calls),
    Repair(("uctu",), _answer_before_user),
    Repair(("ueu",), _fill_empty_answers),
)
"""In the order in which they are probed and applied."""
