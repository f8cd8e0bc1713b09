"""What a chat format implements.

A model has one format that writes calls, and may have others before it, such as one for reasoning.
They read an answer one after another, each from where the one before has stopped. A format that
frames the whole answer, with channels for instance, does both jobs and reads to the end.

Formats hold no state, and any thread may call them.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from kvrelay.frontend.fields import Json
from kvrelay.frontend.generation import ExpectedCalls
from kvrelay.frontend.text.conversation import Conversation, ToolUse
from kvrelay.frontend.text.formats.scanner import Scanner, Waits
from kvrelay.frontend.text.lark import Lark


@dataclass(frozen=True, slots=True)
class TemplateSample:
    source: str
    rendered_call: str
    """Its text for a conversation in which a tool named `f` is called with no arguments.

    Empty if the template fails on that, or leaves out the tools that it is given.
    """


@dataclass(slots=True)
class TemplateInput:
    """What a template is about to get. The lists, the messages and `variables` may be changed."""

    messages: list[Json]
    tools: list[Json]
    variables: Json


class ChatFormat(ABC):
    markers: ClassVar[tuple[str, ...]]
    """Strings that are one added token in some tokenizers. A grammar may name them, and `read`
    sees them even where special tokens are skipped."""
    skippable_markers: ClassVar[tuple[str, ...]] = ()
    """Those that `read` can do without. They are skipped like any special token."""
    call_opener: ClassVar[str] = ""
    """The marker that starts a call, if there is one."""
    think_markers: ClassVar[tuple[str, ...]] = ()
    """Those that open and close reasoning within a message's text, if there are any."""
    unspellable: ClassVar[str] = ""
    """A regex for what a tool's name must not hold, since it would end the name in a call."""
    reasons: ClassVar[bool] = False
    writes_calls: ClassVar[bool] = True
    trained: ClassVar[bool] = True
    """False if the model knows the format only from the prompt."""

    @abstractmethod
    def recognises(self, template: TemplateSample) -> bool: ...

    def retell(self, given: TemplateInput) -> None:
        """Put the history and the tools into the form that this format's templates take."""
        return

    def amend(self, prompt: str, given: TemplateInput) -> str:
        """Add what the template has no place for."""
        return prompt

    def start_state(
        self, conversation: Conversation, prompt: str, tools: ToolUse | None
    ) -> str | None:
        """The state that the prompt leaves the format in, for `read` and `grammar`.

        The format chooses the words. None means that it has no part in this answer.
        """
        return "possible" if tools else None

    @abstractmethod
    def read(self, scanner: Scanner, state: str, calls: ExpectedCalls | None) -> Waits[None]:
        """Turn the format's part of the text into events, and leave the rest in the scanner."""

    @abstractmethod
    def grammar(self, lark: Lark, state: str, tools: ToolUse | None, rest: str | None) -> str:
        """Add rules, and return the expression for the answer from this format's part on.

        `rest` is the expression for what the later formats and the output format allow. It is
        None if they demand nothing.
        """
