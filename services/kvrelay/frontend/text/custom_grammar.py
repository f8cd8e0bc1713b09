"""Turn the Lark grammar or regex of a custom tool's input into a rule.

Most formats put the input into a JSON string, where a newline is written `\\n`. The grammar is then
rewritten to match that spelling: wherever it matches a character that JSON escapes, it matches the
escape instead.
"""

import json
import re
from functools import cache, lru_cache
from graphlib import CycleError, TopologicalSorter

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from kvrelay.frontend.errors import invalid
from kvrelay.frontend.limits import MAX_CUSTOM_GRAMMAR_CHARS
from kvrelay.frontend.text.conversation import LarkOutput, RegexOutput
from kvrelay.frontend.text.grammar_check import ByteVocabulary
from kvrelay.frontend.text.lark import literal, regex_rule

_STRING = r'"(?:\\.|[^"\\\n])*+"'
_LARK_PART = re.compile(
    r"(?P<comment>(?://|#)[^\n]*)"
    rf"|(?P<low>{_STRING})\s*\.\.\s*(?P<high>{_STRING})"
    rf"|(?P<string>{_STRING})(?P<any_case>i\b)?"
    r"|/(?P<regex>(?:\\.|[^/\\])++)/(?P<flags>[imsux]*)"
    r"|%import\s+common\s*(?:\.(?P<name>\w+)(?:\s*->\s*(?P<alias>\w+))?|\((?P<names>[\w\s,]*)\))"
    r"""|(?P<unsupported>%(?!ignore\b)\w*|[<@&"/]|~(?!\s*\d))"""
)
_NAME = r"[a-zA-Z_](?:\w|-(?!>))*"
_DEFINITION = re.compile(rf"^[ \t]*[?!]?({_NAME})[ \t]*:", re.MULTILINE)
_NAME_OR_PART = re.compile(
    rf"{_LARK_PART.pattern}|(?P<label>->\s*{_NAME})|(?:^[ \t]*[?!])?(?P<word>{_NAME})", re.MULTILINE
)
_REGEX_PART = re.compile(
    r"\(\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?[:)]|\(\?P?<\w+>|\{[\d,\s]*\}|\\[AzbB]|[()|*+?^$]"
    r"|(?P<atom>\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^]\\])*+\]?"
    r"|\\[pPxuU]\{[^}]{0,64}\}|\\[pP].|\\x..|\\u....|\\U.{8}|\\.|.)",
    re.DOTALL,
)
_NEEDS_ESCAPE = frozenset(map(chr, range(32))) | {'"', "\\"}
_COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "SH_COMMENT": r"#[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
}
"""Those of Lark's built-in terminals that can match a character which JSON escapes."""


def raw_input_rule(grammar: RegexOutput | LarkOutput) -> str:
    """The right side of a rule for the input as it is."""
    escaped_input_rule(grammar)  # So that every format refuses the same grammars.
    return f"%lark {{\n{_source(grammar)}\n}}"


def escaped_input_rule(grammar: RegexOutput | LarkOutput) -> str:
    """The right side of a rule for the input as it stands between a JSON string's quotes."""
    try:
        return f"%lark {{\n{_LARK_PART.sub(_escape_part, _source(grammar))}\n}}"
    except ValueError as error:
        raise invalid(grammar.param, f"invalid grammar: {error!s:.200}") from None


def _source(grammar: RegexOutput | LarkOutput) -> str:
    source = grammar.source if isinstance(grammar, LarkOutput) else f"start: {regex_rule(grammar)}"
    if len(source) > MAX_CUSTOM_GRAMMAR_CHARS:
        raise invalid(grammar.param, f"it is over {MAX_CUSTOM_GRAMMAR_CHARS} characters")
    outline = _LARK_PART.sub(" ", source)
    if not re.search(r"\bstart\b", outline):
        raise invalid(grammar.param, "invalid grammar: it has no rule named start")
    return _as_one_lexeme(source, outline)


def _as_one_lexeme(source: str, outline: str) -> str:
    """Make every rule a terminal, unless the grammar is recursive or ignores some text.

    The lexer looks only one byte ahead, and every escape starts with a backslash. So it cannot end
    `/.*/` before an escaped newline, but it can follow both within one lexeme.
    """
    _, *parts = _DEFINITION.split(outline)
    uses = {
        name: re.findall(_NAME, re.sub(rf"->\s*{_NAME}", "", body))
        for name, body in zip(parts[::2], parts[1::2], strict=True)
    }
    has_options = re.search(r"\][ \t]*:|::", outline)
    if "%ignore" in outline or has_options or "start" not in uses:
        return source
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return source
    terminals = {name: f"RULE__{i}" for i, name in enumerate(uses) if not name.isupper()}

    def rename(part: re.Match[str]) -> str:
        return "" if part["label"] else terminals.get(part["word"], part[0])

    return f"{_NAME_OR_PART.sub(rename, source)}\nstart: {terminals['start']}"


def _escape_part(part: re.Match[str]) -> str:
    if part["unsupported"]:
        raise ValueError(f"{part.string[part.start() : part.start() + 20]!r} is not supported")
    if part["comment"]:
        return ""
    if part["low"]:
        ends = [_hex(_text(part[end])) for end in ("low", "high")]
        return _escape_regex(f"[{ends[0]}-{ends[1]}]", "")
    if part["any_case"]:
        return _escape_regex(_hex(_text(part["string"])), "i")
    if part["string"]:
        return literal(literal(_text(part["string"]))[1:-1])
    if part["regex"]:
        return _escape_regex(part["regex"], part["flags"])
    names = [part["name"]] if part["name"] else re.findall(r"\w+", part["names"])
    return "\n".join(
        f"{part['alias'] or name}: {_escape_regex(_COMMON[name], '')}"
        if name in _COMMON
        else f"%import common.{name} -> {part['alias'] or name}"
        for name in names
    )


def _text(string: str) -> str:
    text = str(json.loads(string.replace("\\'", "'"), strict=False))
    text.encode()  # Refuses a lone surrogate.
    return text


def _hex(text: str) -> str:
    return "".join(rf"\x{{{ord(char):x}}}" for char in text)


def _escape_regex(pattern: str, flags: str) -> str:
    parts, dot_all = [], ["s" in flags]  # Whether `.` matches a newline, in each open group.
    for part in _REGEX_PART.finditer(pattern):
        text = part[0]
        if "x" in flags + (part["on"] or ""):
            raise ValueError("the regex flag x is not supported")
        if part["atom"]:
            text = _escape_atom((r"[\s\S]" if dot_all[-1] else r"[^\n]") if text == "." else text)
        elif text.startswith("("):
            now = "s" in (part["on"] or "") or (dot_all[-1] and "s" not in (part["off"] or ""))
            dot_all[len(dot_all) - text.endswith(")") :] = [now]
        elif text == ")" and len(dot_all) > 1:
            dot_all.pop()
        parts.append(text)
    return f"/{''.join(parts)}/{flags}"


@lru_cache(512)
def _escape_atom(atom: str) -> str:
    """`atom` matches one character. llguidance says which, since its syntax is not Python's."""
    if len(atom) == 1 and atom not in _NEEDS_ESCAPE:
        return atom
    atom = _hex(atom) if len(atom) == 1 else atom
    matcher = LLMatcher(_byte_tokenizer(), f"start: /{atom}/", log_level=0)
    first_bytes = {
        chr(i) for i, allowed in enumerate(matcher.compute_logit_bias()[:256]) if allowed
    }
    if matcher.is_error() or not first_bytes & _NEEDS_ESCAPE:
        return atom
    escapes = [_hex(json.dumps(char)[1:-1]) for char in sorted(first_bytes & _NEEDS_ESCAPE)]
    others = rf'|[{atom}&&[^"\\\x00-\x1f]]' if first_bytes - _NEEDS_ESCAPE else ""
    return f"(?:(?-i:{'|'.join(escapes)}){others})"


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(ByteVocabulary(())))
