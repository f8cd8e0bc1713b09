"""Write the one grammar that binds an answer: its reasoning, then its text or its tool calls."""

from collections.abc import Callable

import msgspec
from msgspec import structs

from kvrelay.frontend.errors import ApiError, invalid
from kvrelay.frontend.fields import Json
from kvrelay.frontend.generation import Markup
from kvrelay.frontend.limits import MAX_BOUND_SUBSCHEMAS, MAX_GRAMMAR_BYTES
from kvrelay.frontend.text.conversation import JsonOutput, OutputFormat, RegexOutput, ToolUse
from kvrelay.frontend.text.formats import FORMATS
from kvrelay.frontend.text.json_schema import count_subschemas, json_rule, without_patterns
from kvrelay.frontend.text.lark import Lark, literal, regex_rule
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
    if tools and _too_many(tools):
        tools = _relaxed(tools, lambda schema: {"type": "object"})
    try:
        return _compiled(model, output, tools, markup, param)
    except ApiError:
        # A schema that is not strict may have a pattern in another dialect of regex.
        plain_tools, plain_output = tools and _relaxed(tools, without_patterns), output
        if isinstance(output, JsonOutput) and output.lenient and isinstance(output.schema, dict):
            plain_output = structs.replace(output, schema=without_patterns(output.schema))
        if (plain_tools, plain_output) == (tools, output):
            raise
    return _compiled(model, plain_output, plain_tools, markup, param)


def _too_many(tools: ToolUse) -> bool:
    """Whether their schemas would come near a limit. Unlike a clock, this never varies."""
    schemas = [tool.schema for tool in tools.allowed]
    if len(msgspec.json.encode(schemas)) > MAX_GRAMMAR_BYTES:
        return True
    return sum(map(count_subschemas, schemas)) > MAX_BOUND_SUBSCHEMAS


def _relaxed(tools: ToolUse, relax: Callable[[Json], Json]) -> ToolUse:
    """With other schemas for the tools that were promised nothing."""
    allowed = [
        tool if tool.strict or tool.is_custom else structs.replace(tool, schema=relax(tool.schema))
        for tool in tools.allowed
    ]
    return structs.replace(tools, allowed=allowed)


def _compiled(
    model: ServedModel,
    output: OutputFormat | None,
    tools: ToolUse | None,
    markup: Markup | None,
    param: str,
) -> str:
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
        return regex_rule(output)
    return " | ".join(map(literal, output.texts))
