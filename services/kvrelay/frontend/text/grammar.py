"""Write the one grammar that binds an answer: its reasoning, then its text or its tool calls."""

from llguidance import regex_to_lark

from kvrelay.frontend.errors import invalid
from kvrelay.frontend.generation import Markup
from kvrelay.frontend.limits import MAX_GRAMMAR_BYTES
from kvrelay.frontend.text.conversation import JsonOutput, OutputFormat, RegexOutput, ToolUse
from kvrelay.frontend.text.formats import FORMATS
from kvrelay.frontend.text.json_schema import json_rule
from kvrelay.frontend.text.lark import Lark, literal
from kvrelay.frontend.text.model import ServedModel
from kvrelay.frontend.text.vocabulary import BareVocabulary


def grammar_for(
    model: ServedModel,
    output: OutputFormat | None,
    tools: ToolUse | None = None,
    markup: Markup | None = None,
) -> str:
    """A grammar that is known to compile, or the empty string if the answer is free."""
    if tools and (output or tools.needs_grammar):
        param = tools.param
    elif output:
        param = output.param
    else:
        return ""
    text_rule = _output_rule(output) if output else ""
    if isinstance(model.vocabulary, BareVocabulary):
        raise invalid(param, "it needs a tokenizer.json, which the model lacks")
    if tools and tools.required:
        output = None

    lark = Lark(model.vocabulary.marker_tokens, param)
    answer = "text" if output else None
    for name, state in reversed(markup.formats if markup else ()):
        answer = FORMATS[name].grammar(lark, state, tools, answer)
    assert answer, "tools come with a format that writes calls"
    lark.add("start", answer)
    if output:
        lark.add("text", text_rule, output.param)  # Last, so that a bad regex swallows no rule.

    grammar = "\n".join(lark.lines)
    if len(grammar.encode()) > MAX_GRAMMAR_BYTES:
        raise invalid(param, f"its grammar is over {MAX_GRAMMAR_BYTES} bytes")
    if problem := model.grammar_checker.problem(grammar):
        raise invalid(*lark.blame(problem))
    return grammar


def _output_rule(output: OutputFormat) -> str:
    if isinstance(output, JsonOutput):
        return json_rule(output)
    if isinstance(output, RegexOutput):
        if (len(output.pattern) - len(output.pattern.rstrip("\\"))) % 2:
            raise invalid(output.param, "invalid regex: it ends with a lone backslash")
        return f"/{regex_to_lark(output.pattern, 'dw')}/"
    return " | ".join(map(literal, output.texts))
