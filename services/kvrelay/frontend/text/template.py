"""Turn a conversation into the text that the model was trained on."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import orjson
from transformers import PreTrainedTokenizerBase

from kvrelay.frontend.errors import invalid
from kvrelay.frontend.fields import Json
from kvrelay.frontend.generation import ExpectedCalls, Markup
from kvrelay.frontend.text.conversation import Conversation, Message, Tool, ToolUse
from kvrelay.frontend.text.formats import recognise
from kvrelay.frontend.text.formats.base import TemplateSample
from kvrelay.runtime.errors import StartupError

# A tokenizer with no vocabulary can render, and loads neither a file nor torch.
_apply_chat_template = PreTrainedTokenizerBase().apply_chat_template
_OPTIONS = frozenset(inspect.signature(_apply_chat_template).parameters) - {"kwargs"}
"""Its own parameters. No template can read a variable of such a name, so a client's is left out."""
# A client's variable of one of these names would replace the conversation or the template.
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

_SAMPLE_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": {}}}
_SAMPLE_MESSAGES: list[Json] = [
    {"role": "user", "content": "?"},
    {"role": "assistant", "content": "", "tool_calls": [_SAMPLE_CALL]},
]
_NO_ARGUMENTS = {"type": "object", "properties": {}}
_SAMPLE_FUNCTION = {"name": "probed_tool", "description": "?", "parameters": _NO_ARGUMENTS}


@dataclass(frozen=True, slots=True)
class Rendered:
    text: str
    tools: ToolUse | None
    """None if the answer can hold no call."""
    markup: Markup | None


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
            _check_syntax(self._source)
        self.formats = recognise(self._sample([{"type": "function", "function": _SAMPLE_FUNCTION}]))
        self._knows_tools = all(each.trained for each in self.formats.values())
        # A template may write the history's calls only when it is also given tools.
        self._formats_without_tools = (
            recognise(self._sample([])) if self._knows_tools else self.formats
        )

    def render(self, conversation: Conversation) -> Rendered:
        param = conversation.param("messages")
        if self._source is None:
            raise invalid(param, "the model has no chat template; see --chat-template")
        if reserved := _RESERVED.intersection(conversation.variables):
            raise invalid(conversation.param("variables"), f"{min(reserved)} cannot be set here")
        # A model that was not trained on tools tends to repeat its call for as long as it may.
        use = conversation.tool_use(parallel_by_default=self._knows_tools)
        messages = [_message(message) for message in conversation.messages]
        tools = [_tool(tool) for tool in use.offered] if use else []
        for chat_format in (self.formats if use else self._formats_without_tools).values():
            messages, tools = chat_format.retell(messages, tools)

        variables: Json = {
            **({} if conversation.allow_reasoning else {"enable_thinking": False}),
            **{k: v for k, v in conversation.variables.items() if k not in _OPTIONS},
            "add_generation_prompt": conversation.ending == "new_message",
            "continue_final_message": conversation.ending == "continue_last",
        }
        try:
            text = self._run(messages, tools, variables)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise invalid(param, f"the chat template refused them: {error!s:.300}") from None
        return Rendered(text, use, self._markup(conversation, text, use))

    def _markup(self, conversation: Conversation, text: str, use: ToolUse | None) -> Markup | None:
        formats = tuple(
            (name, state)
            for name, chat_format in self.formats.items()
            if (state := chat_format.start_state(conversation, text, use)) is not None
        )
        calls = None
        if use:
            schemas = {tool.name: tool.schema for tool in use.allowed}
            free_text = not use.required and conversation.output is None
            calls = ExpectedCalls(schemas, use.required, use.parallel, free_text)
        return Markup(formats, calls) if formats else None

    def _sample(self, tools: list[Json]) -> TemplateSample:
        try:
            text = self._run(_SAMPLE_MESSAGES, tools, {})
        except Exception:
            text = ""
        drops_tools = tools and "probed_tool" not in text
        return TemplateSample(self._source or "", "" if drops_tools else text)

    def _run(self, messages: list[Json], tools: list[Any], variables: Json) -> str:
        source = self._tool_source if tools else self._source
        variables = self._special_tokens | variables
        text = _apply_chat_template(
            messages, tools or None, chat_template=source, tokenize=False, **variables
        )
        assert isinstance(text, str)
        return text


def _message(message: Message) -> Json:
    """In the form that templates read."""
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in message.calls
    ]
    fields = {
        "role": "system" if message.role == "developer" else message.role,
        "content": message.text,
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_call_id": message.call_id,
        "tool_calls": calls or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _tool(tool: Tool) -> Json:
    schema = tool.schema or _NO_ARGUMENTS
    function = {"name": tool.name, "description": tool.description, "parameters": schema}
    return {"type": "function", "function": function}


def _check_syntax(source: str) -> None:
    try:
        _apply_chat_template(_SAMPLE_MESSAGES, chat_template=source, tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        where = f"line {error.lineno}: {error.message}"
        raise StartupError(f"the chat template is invalid at {where}") from error
    except Exception:
        pass  # It compiled, and may refuse only this conversation.


def _find_sources(folder: Path, config: Json) -> dict[str, str]:
    """Templates by name. Some models have one called tool_use beside the default."""
    if (folder / "chat_template.jinja").is_file():
        files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
        files["default"] = folder / "chat_template.jinja"
        return {name: _read(file) for name, file in files.items()}
    source = (_read_json(folder / "chat_template.json") or config).get("chat_template")
    if isinstance(source, list):
        return {entry["name"]: entry["template"] for entry in source}
    return {"default": source} if isinstance(source, str) else {}


def _special_tokens(config: Json) -> dict[str, str]:
    """bos_token and its like, each saved as a string or as an object with `content`."""
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{file} is not UTF-8 text") from error


def _read_json(file: Path) -> Json:
    try:
        content = orjson.loads(_read(file)) if file.is_file() else {}
    except orjson.JSONDecodeError as error:
        raise StartupError(f"{file} is invalid: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{file} is invalid: it must hold an object")
    return content
