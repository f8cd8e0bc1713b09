"""What the formats share whose calls start with a marker, anywhere in an answer."""

from abc import abstractmethod
from collections.abc import Callable, Mapping

from kvrelay.frontend.generation import ExpectedCalls, Text
from kvrelay.frontend.limits import MAX_PARALLEL_CALLS
from kvrelay.frontend.text.conversation import ToolUse
from kvrelay.frontend.text.formats.base import ChatFormat
from kvrelay.frontend.text.formats.scanner import Scanner, Waits
from kvrelay.frontend.text.lark import Lark

CallReader = Callable[[Scanner, int, ExpectedCalls], Waits[bool]]
"""Takes the calls at a position, and all before it. If there is no call of an expected tool, it
takes nothing and returns False."""


class MarkedCalls(ChatFormat):
    @abstractmethod
    def read_calls(self, scanner: Scanner, start: int, calls: ExpectedCalls) -> Waits[bool]:
        """The CallReader for what follows `call_opener`."""

    @abstractmethod
    def calls_rule(self, lark: Lark, tools: ToolUse) -> str:
        """The expression for what follows the first `call_opener`."""

    def slips(self) -> Mapping[str, CallReader]:
        """Other openers that the models write by mistake.

        They are not read under a grammar, where they are free text that no schema binds.
        """
        return {}

    def read(self, scanner: Scanner, state: str, calls: ExpectedCalls | None) -> Waits[None]:
        assert calls
        readers = {self.call_opener: self.read_calls, **({} if calls.bound else self.slips())}
        while not scanner.finished:
            if calls.free_text:
                yield from scanner.emit_until(Text, *readers)
            if (found := (yield from scanner.peek_any(readers))) is None:
                return
            opener, start = found
            if not (yield from readers[opener](scanner, start, calls)):
                if not calls.free_text:
                    return
                scanner.emit(Text, scanner.take(start))

    def grammar(self, lark: Lark, state: str, tools: ToolUse | None, rest: str | None) -> str:
        assert tools
        opener, calls = lark.marker(self.call_opener), self.calls_rule(lark, tools)
        if rest:
            return f"{opener} {calls} | {rest}"
        if tools.required:
            return f"{opener} {calls}"
        no_call = lark.text_without("TALK", self.call_opener)
        return f"{no_call} | {lark.text_through('preamble', self.call_opener)} {calls}"


def after_call(scanner: Scanner, calls: ExpectedCalls, *closers: str) -> Waits[None]:
    """Drop those of `closers` that follow, and whitespace that ends the answer."""
    scanner.finished = not calls.parallel
    for closer in closers:
        yield from scanner.skip(closer)
    if (yield from scanner.peek("")) is None:
        scanner.text = ""


def repeated(call: str, separator: str, tools: ToolUse) -> str:
    if not tools.parallel:
        return call
    return f"{call} ({separator} {call}){{0,{MAX_PARALLEL_CALLS - 1}}}"
