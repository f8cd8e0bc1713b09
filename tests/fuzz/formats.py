"""Broken answers in every chat format. They parse, and the same way wherever tokens begin."""

import contextlib
import re

from msgspec import structs

from kvrelay.frontend.text.formats import MARKERS, OutputParser
from tests.fuzz.bodies import SCHEMA, family_models
from tests.fuzz.mutate import mutated
from tests.grammar.families import FAMILIES
from tests.grammar.models import tool

_ARGUMENTS = {"a": 'é "\\\n', "b": -1.5, "c": [1, {"x": None}], "input": "🙂"}
_PIECES = [*sorted(MARKERS), *"{}[]()\"'\\,:=;<> \n\0", "```json", "\\u", "\\ud83d", "f", "1e999"]
_PIECES += ["[" * 1500, "9" * 5000, "-" * 1500, "analysis", "final", "to=functions.f", "True"]


@contextlib.contextmanager
def target(folder, *, quick):
    models = family_models(folder, FAMILIES)
    markups = {
        name: [
            model.generation(tools=[tool("f", SCHEMA)], chat_template_kwargs=variables).markup
            for variables in ({}, {"enable_thinking": True})
        ]
        for name, model in models.items()
    }
    yield lambda rng: _check(rng, markups)


def _check(rng, markups):
    name = rng.choice(list(FAMILIES))
    family, markup = FAMILIES[name], rng.choice(markups[name])
    calls = structs.replace(
        markup.calls,
        schemas={"f": mutated(SCHEMA, rng) if rng.randrange(3) == 0 else SCHEMA},
        parallel=rng.random() < 0.7,
        custom=("f",) * (rng.random() < 0.2),
    )
    markup = structs.replace(markup, calls=calls)
    written = family.write([("f", mutated(_ARGUMENTS, rng))] * (1 + family.parallel))
    parts = re.findall(r"<[^<>]+>|\[[A-Z_/]+\]|\w+|.", written, re.DOTALL)
    parts = [rng.choice(["", "Hi ", "<think>Hm</think>", "Hm</think>"]), *parts]
    for _ in range(rng.randrange(4)):
        at = rng.randrange(len(parts) + 1)
        parts[at : at + rng.choice((0, 0, 1, 3, 999))] = [rng.choice(_PIECES)]
    text, cut = "".join(parts), rng.random() < 0.3
    cuts = sorted(rng.choices(range(len(text) + 1), k=40))
    split = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert _read(markup, split, cut) == _read(markup, [text], cut), f"{name}: {text[:999]!r}"


def _read(markup, pieces, cut):
    """The events, with runs of text joined."""
    parser, events = OutputParser(markup), []
    for number, piece in enumerate(pieces, 1):
        for event in parser.feed(piece, last=number == len(pieces), cut=cut):
            text = getattr(event, "text", None)
            if text is not None:
                assert text.encode(), "a text is never empty, and can be sent"
            if text and events and type(events[-1]) is type(event):
                event = structs.replace(event, text=events.pop().text + text)
            events.append(event)
        if parser.finished:
            break
    return events
