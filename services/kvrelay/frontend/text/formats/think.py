"""Reasoning that opens an answer, as Qwen3 and DeepSeek-R1 write it: `<think>...</think>`."""

from typing import ClassVar

from kvrelay.frontend.generation import ExpectedCalls, Reasoning, Text
from kvrelay.frontend.text.conversation import Conversation, ToolUse
from kvrelay.frontend.text.formats.base import ChatFormat, TemplateInput, TemplateSample
from kvrelay.frontend.text.formats.scanner import Scanner, Waits
from kvrelay.frontend.text.lark import ANY_TEXT, Lark, literal


class Think(ChatFormat):
    markers = think_markers = ("<think>", "</think>")
    gap: ClassVar[str] = "\n\n"
    """What the models write between the reasoning and the answer."""
    reasons = True
    writes_calls = False

    def recognises(self, template: TemplateSample) -> bool:
        return any(marker in template.source for marker in self.markers)

    def retell(self, given: TemplateInput) -> None:
        """With thinking off, each prompt ends in an empty think block, which the next must repeat.

        Qwen3's template writes it only for reasoning that is not empty, and then strips newlines.
        """
        if given.variables.get("enable_thinking") is False:
            for message in given.messages:
                if "tool_calls" in message and self.markers[1] not in message["content"]:
                    message["reasoning_content"] = message.get("reasoning_content") or "\n"

    def start_state(
        self, conversation: Conversation, prompt: str, tools: ToolUse | None
    ) -> str | None:
        """It is "open" if the prompt has begun the reasoning, and "possible" if the model may."""
        opener, closer = self.markers
        if conversation.ending == "continue_last":
            begun = conversation.messages[-1].text
            return "open" if begun.rfind(opener) > begun.rfind(closer) else None
        ending = prompt.rstrip()
        if ending.endswith(opener):
            return "open"
        return None if ending.endswith(closer) else "possible"

    def read(self, scanner: Scanner, state: str, calls: ExpectedCalls | None) -> Waits[None]:
        opener, closer = self.markers
        if not (state == "open" or (yield from scanner.skip(opener))):
            return
        yield from _skip_newlines(scanner)
        if scanner.call_opener:
            # Reasoning may draft a call. It is a real one only if the reasoning is never closed.
            yield from scanner.emit_until(Reasoning, closer, scanner.call_opener)
            if not (yield from scanner.find(0, closer)) and scanner.holds_call(scanner.text):
                return
        yield from scanner.emit_until(Reasoning, closer)
        yield from scanner.skip(closer)
        yield from _skip_newlines(scanner)

    def grammar(self, lark: Lark, state: str, tools: ToolUse | None, rest: str | None) -> str:
        opener, closer = self.markers
        reasoning = lark.text_through("reasoning", closer)
        if self.gap:
            reasoning += f" {literal(self.gap)}"
        if state != "open":
            reasoning = f"({lark.marker(opener)} {reasoning})?"
        return f"{reasoning} ({rest or ANY_TEXT})"


class MistralThink(Think):
    markers = think_markers = ("[THINK]", "[/THINK]")
    gap = ""

    def retell(self, given: TemplateInput) -> None:
        return


class GraniteThink(Think):
    """Granite 3.3 follows its reasoning with `<response>...</response>`."""

    _OPENER, _CLOSER = "<response>", "</response>"

    def recognises(self, template: TemplateSample) -> bool:
        return super().recognises(template) and self._OPENER + self._CLOSER in template.source

    def retell(self, given: TemplateInput) -> None:
        if "enable_thinking" in given.variables:
            given.variables.setdefault("thinking", given.variables["enable_thinking"])

    def start_state(
        self, conversation: Conversation, prompt: str, tools: ToolUse | None
    ) -> str | None:
        """It is "verbatim" in place of "possible" if an output format says what the answer is."""
        state = super().start_state(conversation, prompt, tools)
        return "verbatim" if state == "possible" and conversation.output else state

    def read(self, scanner: Scanner, state: str, calls: ExpectedCalls | None) -> Waits[None]:
        if state != "open" and (yield from scanner.peek(self.markers[0])) is None:
            return  # Without reasoning, such tags are there because the user asked for them.
        yield from super().read(scanner, state, calls)
        if state == "verbatim" or (calls and not calls.free_text):
            return
        if (yield from scanner.skip(self._OPENER)):
            yield from _skip_newlines(scanner)
            yield from scanner.emit_until(Text, self._CLOSER, scanner.call_opener or self._CLOSER)
            if (yield from scanner.skip(self._CLOSER)) and (yield from scanner.peek("")) is None:
                scanner.text = ""


def _skip_newlines(scanner: Scanner) -> Waits[None]:
    """Only the two that a model sets after a marker: more may be part of the answer."""
    while scanner.text in ("", "\n") and not scanner.last:
        yield
    scanner.text = scanner.text.removeprefix("\n").removeprefix("\n")
