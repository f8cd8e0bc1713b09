"""Chat formats: the ways in which models write reasoning and tool calls.

base        what a format implements
scanner     what it reads an unfinished text with
json_calls  what the formats whose calls are JSON objects share

Every other file is a format, and has a line in FORMATS.
"""

from kvrelay.frontend.generation import Event, Markup, Text
from kvrelay.frontend.text.formats import hermes, llama_json, think
from kvrelay.frontend.text.formats.base import ChatFormat, TemplateSample
from kvrelay.frontend.text.formats.scanner import Scanner, Waits

FORMATS: dict[str, ChatFormat] = {
    "think": think.Think(),
    "hermes": hermes.Hermes(),
    "llama_json": llama_json.LlamaJson(),
    "prompted_hermes": hermes.PromptedHermes(),
}
"""In the order in which they read an answer. The last fits any template. A Generation holds these
names."""

MARKERS = frozenset(marker for each in FORMATS.values() for marker in each.markers)
VISIBLE_MARKERS = frozenset(marker for each in FORMATS.values() for marker in each.visible_markers)


def recognise(template: TemplateSample) -> dict[str, ChatFormat]:
    """The formats that a template has, up to the first that writes calls."""
    found = {}
    for name, chat_format in FORMATS.items():
        if chat_format.recognises(template):
            found[name] = chat_format
            if chat_format.writes_calls:
                break
    return found


class OutputParser(Scanner):
    """Splits one choice's text into events as it arrives. What no format takes is Text."""

    def __init__(self, markup: Markup) -> None:
        super().__init__()
        self._steps = self._read(markup)

    def feed(self, text: str, *, last: bool) -> list[Event]:
        """Return the events that are now certain."""
        self.text += text
        self.last = last
        next(self._steps)
        events, self.events = self.events, []
        return events

    def _read(self, markup: Markup) -> Waits[None]:
        for name, state in markup.formats:
            yield from FORMATS[name].read(self, state, markup.calls)
        # Where a call is required, any other text is the start of one that was cut short.
        keep = not (self.finished or (markup.calls and markup.calls.required))
        while True:
            if self.text and keep:
                self.events.append(Text(self.text))
            self.text = ""
            yield
