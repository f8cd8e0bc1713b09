"""Chat formats: the ways in which models write reasoning and tool calls.

base          what a format implements
scanner       what it reads an unfinished text with
marked_calls, json_calls, parameters, retelling, custom_input
              what several formats share

Every other file is a format.

No library's parser fits. transformers' gives a call's parsed arguments only when the call has
ended, and does not check its name. openai-harmony downloads its vocabulary, and raises on the
headers that gpt-oss really writes. Neither gives a grammar, which has to agree with the parser.
"""

from msgspec import structs

from kvrelay.frontend.generation import CallStart, Event, Markup, Text
from kvrelay.frontend.text.formats import (
    granite,
    harmony,
    hermes,
    llama_json,
    mistral_args,
    mistral_list,
    phi4,
    python_calls,
    qwen_xml,
    smollm3,
    think,
)
from kvrelay.frontend.text.formats.base import ChatFormat, TemplateSample
from kvrelay.frontend.text.formats.scanner import Scanner, Waits

FORMATS: dict[str, ChatFormat] = {
    "harmony": harmony.Harmony(),
    "granite_think": think.GraniteThink(),
    "think": think.Think(),
    "mistral_think": think.MistralThink(),
    "hermes": hermes.Hermes(),
    "qwen_xml": qwen_xml.QwenXml(),
    "mistral_list": mistral_list.MistralList(),
    "mistral_args": mistral_args.MistralArgs(),
    "llama_json": llama_json.LlamaJson(),
    "python_calls": python_calls.PythonCalls(),
    "granite": granite.Granite(),
    "phi4": phi4.Phi4(),
    "smollm3": smollm3.SmolLm3(),
    "prompted_hermes": hermes.PromptedHermes(),
}
"""In the order in which they read an answer. The last fits any template. A Generation holds these
names."""

MARKERS = frozenset(marker for each in FORMATS.values() for marker in each.markers)


def recognise(template: TemplateSample) -> dict[str, ChatFormat]:
    """The formats that a template has: at most one for reasoning, and one that writes calls."""
    found: dict[str, ChatFormat] = {}
    for name, chat_format in FORMATS.items():
        if not (found and chat_format.reasons) and chat_format.recognises(template):
            found[name] = chat_format
            if chat_format.writes_calls:
                break
    return found


def markers_of(markup: Markup) -> frozenset[str]:
    """Those that the parser has to see."""
    formats = [FORMATS[name] for name, _ in markup.formats]
    return frozenset(m for each in formats for m in each.markers if m not in each.skippable_markers)


def has_reasoning(markup: Markup) -> bool:
    return any(FORMATS[name].reasons for name, _ in markup.formats)


class OutputParser(Scanner):
    """Splits one choice's text into events as it arrives. What no format takes is Text."""

    def __init__(self, markup: Markup) -> None:
        super().__init__(markup.calls.custom if markup.calls else ())
        if markup.calls:
            self.call_opener = FORMATS[markup.formats[-1][0]].call_opener
        self._markup = markup
        self._steps = self._read(markup)

    def feed(self, text: str, *, last: bool, cut: bool = False) -> list[Event]:
        """Return the events that are now certain."""
        self.text += text
        if last:
            self.last, self.cut = True, cut
        next(self._steps)
        events, self.events = self.events, []
        return events

    def holds_call(self, text: str) -> bool:
        trial = OutputParser(structs.replace(self._markup, formats=self._markup.formats[-1:]))
        events = trial.feed(text, last=True, cut=self.cut)
        return any(type(event) is CallStart for event in events)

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
