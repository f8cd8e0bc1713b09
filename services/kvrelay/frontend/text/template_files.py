"""Find a model's chat templates, and run them."""

import inspect
from pathlib import Path
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from kvrelay.frontend.fields import Json
from kvrelay.frontend.text.formats.base import TemplateInput
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.files import read_json, read_text

# A tokenizer with no vocabulary can render, and loads neither a file nor torch.
_apply_chat_template = PreTrainedTokenizerBase().apply_chat_template
OPTIONS = frozenset(inspect.signature(_apply_chat_template).parameters) - {"kwargs"}
"""Its own parameters. No template can read a variable of such a name."""


class TemplateFiles:
    def __init__(self, folder: Path, override: str | None) -> None:
        """`override` names a file to use in place of the template in `folder`."""
        config = read_json(folder / "tokenizer_config.json", optional=True)
        sources = (
            {"default": read_text(Path(override))} if override else _find_sources(folder, config)
        )
        self._default = sources.get("default")
        self._for_tools = sources.get("tool_use", self._default)
        self.exist = self._default is not None
        self.source = (self._default or "") + sources.get("tool_use", "")
        named = read_json(folder / "special_tokens_map.json", optional=True)
        self._special_tokens = _special_tokens(named) | _special_tokens(config)
        if override and "messages" not in self.source:
            raise StartupError(f"{override} is no chat template: it never reads `messages`")
        if self._default is not None:
            _check_syntax(self._default)

    def run(self, given: TemplateInput) -> str:
        """A template is a program, and may raise anything."""
        tools: list[Any] = given.tools
        text = _apply_chat_template(
            given.messages,
            tools or None,
            chat_template=self._for_tools if tools else self._default,
            tokenize=False,
            **(self._special_tokens | given.variables),
        )
        assert isinstance(text, str)
        return text


def _check_syntax(source: str) -> None:
    try:
        _apply_chat_template(
            [{"role": "user", "content": "?"}], chat_template=source, tokenize=False
        )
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
        return {name: read_text(file) for name, file in files.items()}
    source = (read_json(folder / "chat_template.json", optional=True) or config).get(
        "chat_template"
    )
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
