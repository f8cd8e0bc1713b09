"""Reasoning that opens an answer, as Qwen3 and DeepSeek-R1 write it: `<think>...</think>`."""

from kvrelay.frontend.generation import ExpectedCalls, Reasoning
from kvrelay.frontend.text.conversation import Conversation, ToolUse
from kvrelay.frontend.text.formats.base import ChatFormat, TemplateSample
from kvrelay.frontend.text.formats.scanner import Scanner, Waits
from kvrelay.frontend.text.lark import ANY_TEXT, Lark

_OPEN, _CLOSE = "<think>", "</think>"


class Think(ChatFormat):
    markers = visible_markers = (_OPEN, _CLOSE)
    writes_calls = False

    def recognises(self, template: TemplateSample) -> bool:
        return _OPEN in template.source or _CLOSE in template.source

    def start_state(
        self, conversation: Conversation, prompt: str, tools: ToolUse | None
    ) -> str | None:
        """It is "open" if the prompt has begun the reasoning, and "possible" if the model may."""
        if conversation.ending == "continue_last":
            begun = conversation.messages[-1].text
            return "open" if begun.rfind(_OPEN) > begun.rfind(_CLOSE) else None
        ending = prompt.rstrip()
        if ending.endswith(_OPEN):
            return "open"
        return None if ending.endswith(_CLOSE) else "possible"

    def read(self, scanner: Scanner, state: str, calls: ExpectedCalls | None) -> Waits[None]:
        if state == "open" or (yield from scanner.skip(_OPEN)):
            yield from _skip_newlines(scanner)
            yield from scanner.emit_until(Reasoning, _CLOSE)
            yield from scanner.skip(_CLOSE)
            yield from _skip_newlines(scanner)

    def grammar(self, lark: Lark, state: str, tools: ToolUse | None, rest: str | None) -> str:
        reasoning = f'{lark.text_through("reasoning", _CLOSE)} "\\n\\n"'
        if state != "open":
            reasoning = f"({lark.marker(_OPEN)} {reasoning})?"
        return f"{reasoning} ({rest or ANY_TEXT})"


def _skip_newlines(scanner: Scanner) -> Waits[None]:
    """Only the two that a model sets after a marker: more may be part of the answer."""
    while scanner.text in ("", "\n") and not scanner.last:
        yield
    scanner.text = scanner.text.removeprefix("\n").removeprefix("\n")
