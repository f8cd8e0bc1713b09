"""Turn a conversation into the text that the model was trained on."""

import contextlib
import re
from pathlib import Path
from typing import Any

import jinja2
import orjson
from transformers.utils.chat_template_utils import render_jinja_template

from kvrelay.frontend.api.body import check_nesting
from kvrelay.frontend.api.responses import invalid, unsupported
from kvrelay.frontend.api.schema import ContentPart, Conversation, Message, Tool
from kvrelay.frontend.api.structure.markup import (
    END_THINK,
    HERMES,
    LLAMA,
    THINK,
    CallFormat,
    Thought,
)
from kvrelay.frontend.api.structure.tools import (
    Turn,
    function_of,
    one_call_a_turn,
    spell_out,
    tool_use,
)
from kvrelay.runtime.errors import StartupError

# The renderer's own parameters, which a client's variables must not reach.
_RESERVED = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversations",
        "documents",
        "messages",
        "return_assistant_tokens_mask",
        "tools",
    }
)


_PROBE_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": {}}}
_PROBE_TURNS: list[Turn] = [
    {"role": "user", "content": "?"},
    {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
]
_PROBE_FUNCTION = {
    "name": "probed_tool",
    "description": "?",
    "parameters": {"type": "object", "properties": {}},
}


class ChatTemplate:
    def __init__(self, folder: Path, override: str | None) -> None:
        """`override` names a file to use in place of the template in `folder`."""
        config = _read_json(folder / "tokenizer_config.json")
        sources = {"default": _read(Path(override))} if override else _find_sources(folder, config)
        self._source = sources.get("default")
        self._tool_source = sources.get("tool_use", self._source)
        self._special_tokens = _special_tokens(_read_json(folder / "special_tokens_map.json"))
        self._special_tokens |= _special_tokens(config)
        if self._source is not None:
            try:
                render_jinja_template([], chat_template=self._source)
            except jinja2.TemplateSyntaxError as error:
                where = f"line {error.lineno}: {error.message}"
                raise StartupError(f"the chat template is invalid at {where}") from error
        self._reasons = THINK in (self._source or "") or END_THINK in (self._source or "")
        self._own_format = self._probe([{"type": "function", "function": _PROBE_FUNCTION}])
        self._own_format_without_tools = self._own_format and self._probe([])
        self.knows_tools = self._own_format is not None
        self.call_format = self._own_format or HERMES

    def _probe(self, tools: list[dict[str, Any]]) -> CallFormat | None:
        """How the template writes a call. None if it drops tools or has a format unknown here."""
        try:
            text = self._run(_PROBE_TURNS, tools, self._special_tokens)
        except Exception:  # A template is a program, and may fail in any way.
            return None
        if tools and "probed_tool" not in text:
            return None
        if re.search(r'<tool_call>\s*\{\s*"name":\s*"f",\s*"arguments"', text):
            return HERMES
        return LLAMA if re.search(r'\{"name":\s*"f",\s*"parameters"', text) else None

    def _run(self, turns: list[Turn], tools: list[Any], variables: dict[str, Any]) -> str:
        source = self._tool_source if tools else self._source
        rendered: Any = render_jinja_template(
            [turns], tools or None, chat_template=source, **variables
        )
        texts: list[str] = rendered[0]
        return texts[0]

    def render(self, conversation: Conversation) -> str:
        if self._source is None:
            raise invalid("messages", "the model has no chat template; see --chat-template")
        if reserved := _RESERVED.intersection(conversation.chat_template_kwargs):
            raise invalid("chat_template_kwargs", f"{min(reserved)} cannot be set here")
        continues = conversation.continue_final_message
        if continues and conversation.add_generation_prompt:
            raise invalid("continue_final_message", "it excludes add_generation_prompt")
        turns = [_turn(m, f"messages[{i}]") for i, m in enumerate(conversation.messages)]
        use = tool_use(conversation, trained=self.knows_tools)
        tools = use.descriptions() if use else []
        own_format = self._own_format if tools else self._own_format_without_tools
        if own_format is LLAMA:
            turns = one_call_a_turn(turns)
        elif own_format is None and (tools or any("tool_calls" in turn for turn in turns)):
            turns, tools = spell_out(turns, tools), []

        variables: dict[str, Any] = {
            **self._special_tokens,
            **({"enable_thinking": False} if conversation.reasoning_effort == "none" else {}),
            **conversation.chat_template_kwargs,
            "add_generation_prompt": not continues
            and conversation.add_generation_prompt is not False,
            "continue_final_message": continues,
        }
        try:
            return self._run(turns, tools, variables)
        except Exception as error:
            raise invalid("messages", f"the chat template refused them: {error!s:.300}") from None

    def thought(self, conversation: Conversation, prompt: str) -> Thought | None:
        """Whether the answer to a rendered conversation can start with reasoning."""
        if not self._reasons:
            return None
        if conversation.continue_final_message:
            begun = _turn(conversation.messages[-1], "messages")["content"]
            return "open" if begun.rfind(THINK) > begun.rfind(END_THINK) else None
        ending = prompt.rstrip()
        if ending.endswith(THINK):
            return "open"
        return None if ending.endswith(END_THINK) else "possible"


def _turn(message: Message, param: str) -> Turn:
    for name in ("function_call", "audio"):
        if getattr(message, name):
            raise unsupported(f"{param}.{name}")
    content = message.content
    if isinstance(content, list):
        content = "\n".join(_text(part, f"{param}.content[{i}]") for i, part in enumerate(content))
    elif content is None:
        if message.role not in ("assistant", "function"):
            raise invalid(f"{param}.content", "this field is required")
        content = message.refusal or ""
    if message.tool_calls and message.role != "assistant":
        raise invalid(f"{param}.tool_calls", "only an assistant's message can have them")
    calls = [_call(c, f"{param}.tool_calls[{i}]") for i, c in enumerate(message.tool_calls or ())]
    fields = {
        "role": "system" if message.role == "developer" else message.role,
        "content": content,
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_call_id": message.tool_call_id,
        "tool_calls": calls or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _call(call: Tool, param: str) -> dict[str, Any]:
    function = function_of(call, param)
    arguments = function.arguments or {}
    if isinstance(arguments, str):
        # Templates want an object. But a model can write broken arguments, and an agent then
        # sends them back with its complaint, so those stay text.
        with contextlib.suppress(orjson.JSONDecodeError):
            arguments = orjson.loads(arguments)
        check_nesting(arguments, f"{param}.function.arguments")
    body = {"name": function.name, "arguments": arguments}
    return {"id": call.id or "", "type": "function", "function": body}


def _text(part: ContentPart, param: str) -> str:
    if part.type not in ("text", "refusal"):
        raise unsupported(f"{param}.type", f": the model reads text, not {part.type:.40}")
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise invalid(f"{param}.{part.type}", "this field is required")
    return text


def _find_sources(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """Templates by name. Some models have one called tool_use beside the default."""
    if (folder / "chat_template.jinja").is_file():
        files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
        files["default"] = folder / "chat_template.jinja"
        return {name: _read(file) for name, file in files.items()}
    source = (_read_json(folder / "chat_template.json") or config).get("chat_template")
    if isinstance(source, list):
        return {entry["name"]: entry["template"] for entry in source}
    return {"default": source} if isinstance(source, str) else {}


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """bos_token and its like, each saved as a string or as an object with `content`."""
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8")
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{file} is not UTF-8 text") from error


def _read_json(file: Path) -> dict[str, Any]:
    try:
        content = orjson.loads(_read(file)) if file.is_file() else {}
    except orjson.JSONDecodeError as error:
        raise StartupError(f"{file} is invalid: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{file} is invalid: it must hold an object")
    return content
