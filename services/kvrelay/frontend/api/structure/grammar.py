"""Write the one grammar that binds an answer: its reasoning, then its text or its tool calls."""

import re

import orjson

from kvrelay.frontend.api.limits import MAX_GRAMMAR_BYTES, MAX_PARALLEL_CALLS
from kvrelay.frontend.api.model import ServedModel
from kvrelay.frontend.api.responses import invalid
from kvrelay.frontend.api.schema import Function
from kvrelay.frontend.api.structure.formats import Rule, json_rule, literal
from kvrelay.frontend.api.structure.markup import END_THINK, THINK, CallFormat, Thought
from kvrelay.frontend.api.structure.tools import ToolUse
from kvrelay.frontend.api.vocabulary import BareVocabulary

_ANY = "/(?s:.*)/"


def grammar_for(
    model: ServedModel, text: Rule | None, use: ToolUse | None, thought: Thought | None
) -> str:
    """A grammar that is known to compile, or the empty string if the answer is free."""
    if text is None and not (use and use.needs_grammar):
        return ""
    lark = _Lark(model.vocabulary.markers, text.param if text and not use else "tools")
    if isinstance(model.vocabulary, BareVocabulary):
        raise invalid(lark.param, "it needs a tokenizer.json, which the model lacks")
    answers = _calls(lark, use, model.template.call_format, text is None) if use else []
    opening = ""
    if thought:
        opening = f'{lark.text_through("thought", END_THINK)} "\\n\\n"'
        opening = opening if thought == "open" else f"({lark.marker(THINK)} {opening})?"
    if text and not (use and use.required):
        answers.append("text")
    lark.add("start", f"{opening} ({' | '.join(answers)})")
    if text and "text" in answers:
        lark.add("text", text.lark, text.param)  # Last, so that a bad regex swallows no rule.

    grammar = "\n".join(lark.lines)
    if len(grammar.encode()) > MAX_GRAMMAR_BYTES:
        raise invalid(lark.param, f"its grammar is over {MAX_GRAMMAR_BYTES} bytes")
    if problem := model.trials.problem(grammar):
        raise invalid(*lark.blame(problem))
    return grammar


class _Lark:
    def __init__(self, tokens: frozenset[str], param: str) -> None:
        """A marker among `tokens` is matched as that token, and any other as text."""
        self.tokens = tokens
        self.param = param
        self.lines: list[str] = []
        self._params: list[str] = []

    def add(self, name: str, body: str, param: str | None = None) -> str:
        self.lines.append(f"{name}: {body}")
        self._params.append(param or self.param)
        return name

    def marker(self, marker: str) -> str:
        return marker if marker in self.tokens else literal(marker)

    def text_through(self, name: str, marker: str) -> str:
        """Any text up to the first marker, and the marker."""
        if marker in self.tokens:
            return f"{self.text_without(name.upper(), marker)} {marker}"
        self.add(f"{name}[lazy]", f"{_ANY} {literal(marker)}")
        return name

    def text_without(self, name: str, marker: str) -> str:
        """`name` is in capitals, which makes it one lexeme."""
        return self.add(name, f"{_ANY} & ~({_ANY} {literal(marker)} {_ANY})")

    def blame(self, problem: str) -> tuple[str, str]:
        """The field whose rule failed, and llguidance's message without its quotes of ours."""
        if problem.startswith("NoExtension"):
            return self.param, "no text can match it"
        found = re.match(r"(?:at (\d+)\(\d+\): )?(.*)", problem)
        assert found
        line = int(found[1] or 0)
        cause = re.search(r"^error: (.*)", problem, re.MULTILINE)
        message = f"invalid regex: {cause[1]}" if cause else found[2]
        return self._params[line - 1] if 0 < line <= len(self._params) else self.param, message[
            :300
        ]


def _calls(lark: _Lark, use: ToolUse, form: CallFormat, free_text: bool) -> list[str]:
    """Add the rules for calls, and return the forms that the answer may take."""
    options = []
    for index in use.allowed:
        rule = _call(use.offered[index], form, f"tools[{index}].function.parameters")
        options.append(lark.add(f"call_{index}", rule.lark, rule.param))
    call = lark.add("call", " | ".join(options))
    more = f"{{0,{MAX_PARALLEL_CALLS - 1}}}"
    may_talk = free_text and not use.required

    if not form.tagged:
        calls = f'{call} ("; " {call}){more}' if use.parallel else call
        answers = [f"{form.opener}? {calls}" if form.opener in lark.tokens else calls]
        return answers + [r"/[^{\s](?s:.*)/"] * may_talk
    opener = lark.marker(form.opener)
    call = f'"\\n" {call} "\\n" {lark.marker(form.closer)}'
    calls = f'{call} ("\\n" {opener} {call}){more}' if use.parallel else call
    if not may_talk:
        return [f"{opener} {calls}"]
    talk = lark.text_without("TALK", form.opener)
    return [talk, f"{lark.text_through('preamble', form.opener)} {calls}"]


def _call(function: Function, form: CallFormat, param: str) -> Rule:
    """The whole call is one schema, so that the lexer can follow it and a JSON answer at once."""
    schema = {"type": "object"} | (function.parameters or {"properties": {}})
    if schema["type"] != "object":
        raise invalid(param, 'its type must be "object"')
    if schema.get("properties") == {} and not schema.get("required"):
        schema = {"additionalProperties": False} | schema
    # The schema is no longer the root, so its references to itself move with it.
    schema.pop("$id", None)
    moved = rf"\g<0>/properties/{form.arguments_key}"
    text = re.sub(r'"\$ref":"#(?=[/"])', moved, orjson.dumps(schema).decode())
    members = {"name": {"const": function.name}, form.arguments_key: orjson.Fragment(text)}
    call = {"type": "object", "properties": members, "required": list(members)}
    return json_rule(call | {"additionalProperties": False}, param, lenient=not function.strict)
