"""gpt-oss's Harmony. An answer is a row of messages, and each one's header says what it holds:

<|channel|>analysis<|message|>The reasoning.<|end|>
<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{...}
<|start|>assistant<|channel|>final<|message|>The answer.

The models repeat and misplace the parts of a header, so these are read in any order.
"""

import re

from kvrelay.frontend.generation import ExpectedCalls, Reasoning, Text
from kvrelay.frontend.text.conversation import Conversation, ToolUse
from kvrelay.frontend.text.formats import json_calls
from kvrelay.frontend.text.formats.base import ChatFormat, TemplateInput, TemplateSample
from kvrelay.frontend.text.formats.retelling import one_call_each
from kvrelay.frontend.text.formats.scanner import Scanner, Waits
from kvrelay.frontend.text.lark import ANY_TEXT, Lark, literal

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_END, _CALL, _RETURN = "<|end|>", "<|call|>", "<|return|>"
_CLOSERS = (_END, _CALL, _RETURN)
_MARKERS = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, *_CLOSERS)
_HEADER_WORDS = re.compile(
    r"(?:\s|<\|\w+\|>|to=[^\s<{]*|(?:assistant|analysis|commentary|final|json|code)\b)*"
)
_CHANNEL_NAME = re.compile(r"(?<![\w.=-])(?:analysis|commentary|final)\b")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<{]+)")
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
"""The models know only low, medium and high."""


class Harmony(ChatFormat):
    markers = _MARKERS
    unspellable = r"[\s<{]"
    reasons = True

    def recognises(self, template: TemplateSample) -> bool:
        return _CHANNEL in template.source and _MESSAGE in template.source

    def retell(self, given: TemplateInput) -> None:
        """The template takes one call a message, with `thinking` or text but not both.

        It writes either as reasoning, and drops that once an answer follows. So text joins the
        reasoning while the calls go on, and becomes a message of its own after that.
        """
        if (effort := given.variables.get("reasoning_effort")) in _EFFORTS:
            given.variables["reasoning_effort"] = _EFFORTS[effort]
        backwards, answered = [], False
        for message in reversed(one_call_each(given.messages)):
            backwards.append(message)
            thoughts = [message.pop("reasoning_content", "")]
            if "tool_calls" not in message:
                answered |= message["role"] == "assistant"
            elif text := message["content"]:
                message["content"] = ""
                if answered:
                    backwards.append({"role": "assistant", "content": text})
                else:
                    thoughts.append(text)
            if any(thoughts):
                message["thinking"] = "\n\n".join(filter(None, thoughts))
        given.messages = backwards[::-1]

    def start_state(
        self, conversation: Conversation, prompt: str, tools: ToolUse | None
    ) -> str | None:
        """It is "final" if the prompt has begun the answer's text, and else "header"."""
        return "final" if conversation.ending == "continue_last" else "header"

    def read(self, scanner: Scanner, state: str, calls: ExpectedCalls | None) -> Waits[None]:
        if state == "final" or not (yield from scanner.peek_any((*_MARKERS, "to="))):
            yield from scanner.emit_until(Text, *_MARKERS)
        while not scanner.finished and (yield from scanner.peek("")) is not None:
            if closer := (yield from scanner.peek_any(_CLOSERS)):
                scanner.take(closer[1])
                continue
            header = yield from _read_header(scanner)
            name = _callee(header, calls)
            if calls and name and (yield from _read_call(scanner, name, calls)):
                # The model now waits for the result, whether or not `<|call|>` is an EOS.
                ends = yield from scanner.peek_any((_CALL, _RETURN))
                scanner.finished = scanner.finished or (ends is not None and scanner.called)
            elif _CHANNEL_NAME.findall(header)[-1:] == ["analysis"]:
                yield from scanner.emit_until(Reasoning, *_MARKERS)
            else:
                yield from scanner.emit_until(Text, *_MARKERS)
        scanner.text = ""

    def grammar(self, lark: Lark, state: str, tools: ToolUse | None, rest: str | None) -> str:
        if state == "final" and not (tools and tools.required):
            return rest or ANY_TEXT
        start, channel, constrain, message, end = map(lark.marker, _MARKERS[:5])
        new_message = f'{end} {start} "assistant"'
        json_type = f'(" " {constrain} "json" | " json")?'
        aside = f'{message} {lark.text_through("aside", _END)} {start} "assistant"'
        options, opening = [], f'({channel} "analysis" {aside})?'
        if not (tools and tools.required):
            options.append(f'{channel} "final" {json_type} {message} ({rest or ANY_TEXT})')
            if not rest:
                opening += f' ({channel} "commentary" {aside})?'
        for index, tool in enumerate(tools.allowed if tools else ()):
            to = literal(f" to=functions.{tool.name}")
            header = f'({channel} "commentary" {to} | {to} {channel} "commentary") {json_type}'
            options.append(f"{header} {message} {json_calls.arguments_rule(lark, index, tool)}")
        return f"{new_message if state == 'final' else ''} {opening} ({' | '.join(options)})"


def _read_header(scanner: Scanner) -> Waits[str]:
    if (found := (yield from scanner.find(0, _MESSAGE, *_CLOSERS))) and found[1] == _MESSAGE:
        return scanner.take(found[0] + len(_MESSAGE))
    if not found and scanner.cut:
        return scanner.take(len(scanner.text))
    # The model has left out `<|message|>`, so the header ends where its words do.
    words = _HEADER_WORDS.match(scanner.text, 0, found[0] if found else len(scanner.text))
    assert words
    return scanner.take(words.end())


def _callee(header: str, calls: ExpectedCalls | None) -> str | None:
    for recipient in _RECIPIENT.findall(header):
        for name in (
            recipient,
            recipient.removesuffix("json"),
            recipient.removesuffix("commentary"),
        ):
            if calls and name in calls.schemas:
                return str(name)
    return None


def _read_call(scanner: Scanner, name: str, calls: ExpectedCalls) -> Waits[bool]:
    if (end := (yield from scanner.peek("{"))) is not None:
        scanner.take(end - 1)
        yield from json_calls.stream_arguments(scanner, name)
    elif name in calls.custom or (yield from scanner.peek_any(_MARKERS)) or not scanner.text:
        parts: list[str] = []  # A custom tool's input without JSON around it, or no arguments.
        if not (yield from scanner.pass_until(parts.append, *_MARKERS)) and scanner.cut:
            return True
        scanner.whole_call(name, "".join(parts) if name in calls.custom else "{}")
    else:
        return False
    scanner.finished = not calls.parallel
    return True
