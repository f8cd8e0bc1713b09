"""A custom tool's input is plain text, which its own grammar binds in every chat format."""

import json
import re

import pytest

from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.generation import CallArguments, CallStart
from kvrelay.frontend.text.conversation import (
    Call,
    Conversation,
    LarkOutput,
    Message,
    RegexOutput,
    SamplingOptions,
    Tool,
    ToolChoice,
)
from kvrelay.frontend.text.formats import OutputParser
from kvrelay.frontend.text.prepare import prepare_chat
from tests.grammar.families import FAMILIES
from tests.grammar.models import Model

EDITS = r"""
start: "BEGIN \"" NAME "\"" LF line+ "end"i LF?  // A "comment" with / and <.
line: ("+" | "-") /(.*)/ LF -> changed
NAME: ("a".."z" | DIGIT)+
%import common.LF
%import common (DIGIT, WS)
"""
EDIT = 'BEGIN "a1"\n+say("é\\n")\t<b>\n-\nEnd\n'
OTHER = Tool(name="editor", description="", schema={}, strict=False, name_param="", schema_param="")


class Asked(Model):
    """A model that is asked with a custom tool, in no API's terms."""

    def __init__(self, model, grammar, *history, others=(OTHER,)):
        self.__dict__ = dict(model.__dict__)
        edit = Tool.custom(name="edit", description="", grammar=grammar, name_param="name")
        conversation = Conversation(
            messages=[Message("user", "?"), *history],
            tools=[*others, edit],
            tool_choice=ToolChoice("required", parallel=False),
            reasoning_effort="none",
        )
        self._generation = prepare_chat(self.served, conversation, SamplingOptions())

    def generation(self):
        return self._generation

    def call_in(self, text):
        parser = OutputParser(self._generation.markup)
        events = [event for char in text for event in parser.feed(char, last=False)]
        events += parser.feed("", last=True)
        (name,) = [event.name for event in events if type(event) is CallStart]
        return name, "".join(event.text for event in events if type(event) is CallArguments)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_input_is_plain_text_that_fits_its_grammar(family_model, name):
    def call(text):
        return FAMILIES[name].write([("edit", {"input": text})])

    bound, free = (Asked(family_model(name), each) for each in (LarkOutput(EDITS, "g"), None))
    for model in (bound, free):
        assert model.allows(call(EDIT))
        assert model.call_in(call(EDIT)) == ("edit", EDIT)
        assert model.allows(FAMILIES[name].write([("editor", {})]))
    assert free.call_in(call("🙂 null")) == ("edit", "🙂 null")
    for wrong in (EDIT.replace("+", "*"), EDIT.replace("<b>", "\nb"), EDIT[:-4]):
        assert not bound.allows(call(wrong))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5"])
@pytest.mark.parametrize("regex", [r'[^a-z]{3}[\n\t ]"\\n', r"(?s:.)\n.\W(?i)\t\d|[\x00-\x22]{4}"])
def test_whatever_the_grammar_allows_matches_the_regex(family_model, name, regex):
    model = Asked(family_model(name), RegexOutput(regex, "g"), others=())
    for seed in range(8):
        text = model.tokenizer.decode(model.improvise(seed)[:-1], False)
        assert re.fullmatch(regex.replace("(?i)", ""), model.call_in(text)[1], re.ASCII)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5"])
def test_a_grammar_that_allows_any_text_can_still_end(family_model, name):
    model = Asked(family_model(name), RegexOutput("(?s).+", "g"))
    assert model.allows(FAMILIES[name].write([("edit", {"input": 'a"\n'})]))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5"])
def test_a_grammar_may_be_recursive_and_ignore_spaces(family_model, name):
    source = 'start: "(" start ")" | /"[a-z]*"/\n%import common.WS_INLINE\n%ignore WS_INLINE'
    model = Asked(family_model(name), LarkOutput(source, "g"))
    for text, fits in (('( ("a"))', True), ('(("a")', False)):
        assert model.allows(FAMILIES[name].write([("edit", {"input": text})])) == fits


def test_the_prompt_shows_the_grammar_and_past_calls(family_model):
    past = Message("assistant", "", calls=[Call.custom("1", "edit", EDIT)])
    prompt = Asked(family_model("qwen3"), RegexOutput("a+b", "g"), past).prompt()
    assert "a+b" in prompt and json.dumps({"input": EDIT}, ensure_ascii=False) in prompt


@pytest.mark.parametrize(
    "source", ["start: other", 'start: "a', "start: <think>", "start: /(/", "start: %json {}", ""]
)
def test_a_bad_grammar_is_refused_by_its_field(family_model, source):
    with pytest.raises(ApiError) as caught:
        Asked(family_model("qwen3"), LarkOutput(source, "g"))
    assert (caught.value.status, caught.value.param) == (400, "g")
