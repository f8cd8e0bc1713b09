"""Turn a conversation into the text that the model was trained on."""

from pathlib import Path
from typing import Any

import jinja2
import orjson
from transformers.utils.chat_template_utils import render_jinja_template

from kvrelay.frontend.api.responses import invalid, unsupported
from kvrelay.frontend.api.schema import ContentPart, Conversation, Message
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


class ChatTemplate:
    def __init__(self, folder: Path, override: str | None) -> None:
        """`override` names a file to use in place of the template in `folder`."""
        config = _read_json(folder / "tokenizer_config.json")
        self._source = _read(Path(override)) if override else _find_source(folder, config)
        self._special_tokens = _special_tokens(_read_json(folder / "special_tokens_map.json"))
        self._special_tokens |= _special_tokens(config)
        if self._source is not None:
            try:
                render_jinja_template([], chat_template=self._source)
            except jinja2.TemplateSyntaxError as error:
                where = f"line {error.lineno}: {error.message}"
                raise StartupError(f"the chat template is invalid at {where}") from error

    def render(self, conversation: Conversation) -> str:
        if self._source is None:
            raise invalid("messages", "the model has no chat template; see --chat-template")
        if reserved := _RESERVED.intersection(conversation.chat_template_kwargs):
            raise invalid("chat_template_kwargs", f"{min(reserved)} cannot be set here")
        continues = conversation.continue_final_message
        if continues and conversation.add_generation_prompt:
            raise invalid("continue_final_message", "it excludes add_generation_prompt")
        messages = [_plain(m, f"messages[{i}]") for i, m in enumerate(conversation.messages)]
        variables: dict[str, Any] = self._special_tokens | conversation.chat_template_kwargs
        try:
            rendered: Any = render_jinja_template(
                [messages],
                chat_template=self._source,
                add_generation_prompt=not continues
                and conversation.add_generation_prompt is not False,
                continue_final_message=continues,
                **variables,
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise invalid("messages", f"the chat template refused them: {error!s:.300}") from None
        texts: list[str] = rendered[0]
        return texts[0]


def _plain(message: Message, param: str) -> dict[str, str]:
    for name in ("tool_calls", "function_call", "audio"):
        if getattr(message, name):
            raise unsupported(f"{param}.{name}")
    content = message.content
    if isinstance(content, list):
        content = "\n".join(_text(part, f"{param}.content[{i}]") for i, part in enumerate(content))
    elif content is None:
        if message.role not in ("assistant", "function"):
            raise invalid(f"{param}.content", "this field is required")
        content = message.refusal or ""
    fields = {
        "role": "system" if message.role == "developer" else message.role,
        "content": content,
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_call_id": message.tool_call_id,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _text(part: ContentPart, param: str) -> str:
    if part.type not in ("text", "refusal"):
        raise unsupported(f"{param}.type", f": the model reads text, not {part.type:.40}")
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise invalid(f"{param}.{part.type}", "this field is required")
    return text


def _find_source(folder: Path, config: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return _read(folder / "chat_template.jinja")
    source = (_read_json(folder / "chat_template.json") or config).get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    return source if isinstance(source, str) else None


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
