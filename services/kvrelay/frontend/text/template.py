"""Turn a conversation into the text that the model was trained on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import get_args

from kvrelay.frontend.errors import invalid
from kvrelay.frontend.fields import Json
from kvrelay.frontend.generation import ExpectedCalls, Markup
from kvrelay.frontend.text import shapes
from kvrelay.frontend.text.conversation import Conversation, Effort, Message, ToolUse
from kvrelay.frontend.text.formats import recognise
from kvrelay.frontend.text.formats.base import ChatFormat, TemplateInput, TemplateSample
from kvrelay.frontend.text.quoting import Quoter
from kvrelay.frontend.text.repairs import REPAIRS, Repair
from kvrelay.frontend.text.template_files import OPTIONS, TemplateFiles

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

_PROBED_TOOL = "probed_tool"
_NO_ARGUMENTS = {"type": "object", "properties": {}}
_NULLABLE = {
    "type": "object",
    "properties": {"a": {"type": ["string", "null"], "description": "?"}},
}


@dataclass(frozen=True, slots=True)
class Rendered:
    text: str
    tools: ToolUse | None
    """None if the answer can hold no call."""
    markup: Markup | None


class _Renderer:
    """The template with its formats and repairs, for conversations with tools or for those without.

    A template may write the history's calls only when it is also given tools.
    """

    def __init__(self, files: TemplateFiles, formats: Sequence[ChatFormat], *, tools: bool) -> None:
        self._files, self._formats, self._tools = files, formats, tools
        self._repairs: list[Repair] = []
        for repair in REPAIRS:
            if not all(map(self._keeps_all, repair.probes)):
                self._repairs.append(repair)
        self.first_dropped = lru_cache(256)(self._first_dropped)

    def run(self, given: TemplateInput) -> str:
        for chat_format in self._formats:
            chat_format.retell(given)
        for repair in self._repairs:
            repair.apply(given)
        text = self._files.run(given)
        for chat_format in self._formats:
            text = chat_format.amend(text, given)
        return text

    def takes(self, variables: Json) -> bool:
        return self._try("u", variables) is not None

    def _keeps_all(self, shape: str) -> bool:
        """Whether the prompt has the tools, and the messages' texts in their order."""
        text = self._try(shape, {}) or ""
        has_tools = _PROBED_TOOL in text or not self._tools
        return has_tools and shapes.shown(text) == shapes.with_text(shape)

    def _first_dropped(self, shape: str) -> int | None:
        """The index of a message whose text the template leaves out, in spite of the repairs."""
        if (text := self._try(shape, {})) is None:
            return None
        return min(set(shapes.with_text(shape)).difference(shapes.shown(text)), default=None)

    def _try(self, shape: str, variables: Json) -> str | None:
        """None if the template refuses the shape."""
        schema = _NULLABLE if self._tools else None
        try:
            return self.run(_stand_ins(shape, schema, {"add_generation_prompt": True} | variables))
        except Exception:
            return None


class ChatTemplate:
    def __init__(self, folder: Path, override: str | None) -> None:
        """`override` names a file to use in place of the template in `folder`."""
        files = self._files = TemplateFiles(folder, override)
        self.formats = recognise(self._sample(tools=True))
        formats = list(self.formats.values())
        self.call_opener = formats[-1].call_opener
        self._unspellable = formats[-1].unspellable
        self._think_markers = formats[0].think_markers
        self._knows_tools = formats[-1].trained
        self._with_tools = _Renderer(files, formats, tools=True)
        if self._knows_tools:
            formats = list(recognise(self._sample(tools=False)).values())
        self._without_tools = _Renderer(files, formats, tools=False)
        self._efforts = {
            effort
            for effort in get_args(Effort)
            if self.spells("reasoning_effort")
            and self._without_tools.takes({"reasoning_effort": effort})
        }

    def spells(self, text: str) -> bool:
        return text in self._files.source

    def render(self, conversation: Conversation, quoter: Quoter | None = None) -> Rendered:
        param = conversation.param("messages")
        if not self._files.exist:
            raise invalid(param, "the model has no chat template; see --chat-template")
        if reserved := _RESERVED.intersection(conversation.variables):
            raise invalid(conversation.param("variables"), f"{min(reserved)} cannot be set here")
        # A model that was not trained on tools tends to repeat its call for as long as it may.
        use = conversation.tool_use(parallel_by_default=self._knows_tools)
        for tool in use.allowed if use and self._unspellable else ():
            if found := re.search(self._unspellable, tool.name):
                raise invalid(
                    tool.name_param, f"this model's calls cannot spell {found[0]!r} in it"
                )
        # The prompt has all tools whatever may be called, so that tool_choice keeps the cache.
        renderer = self._with_tools if conversation.tools else self._without_tools
        given = self._input(conversation, quoter)
        try:
            if self._continues_reasoning(conversation):
                text = self._continue_reasoning(renderer, given)
            else:
                text = renderer.run(given)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise invalid(param, f"the chat template refused them: {error!s:.300}") from None
        if (index := renderer.first_dropped(shapes.shape_of(conversation.messages))) is not None:
            role = conversation.messages[index].role
            raise invalid(param, f"the chat template would drop message {index}, of the {role}")
        return Rendered(text, use, self._markup(conversation, text, use))

    def _input(self, conversation: Conversation, quoter: Quoter | None) -> TemplateInput:
        messages = [_message(message) for message in conversation.messages]
        tools = [_tool(tool.name, tool.description, tool.schema) for tool in conversation.tools]
        own = {name: value for name, value in conversation.variables.items() if name not in OPTIONS}
        if quoter:
            messages = [
                quoter.quote(each, self._think_markers if each["role"] == "assistant" else ())
                for each in messages
            ]
            tools, own = quoter.quote(tools), quoter.quote(own)
        effort = conversation.reasoning_effort
        variables: Json = {
            **({"enable_thinking": False} if effort == "none" else {}),
            **({"reasoning_effort": effort} if effort in self._efforts else {}),
            **own,
            "add_generation_prompt": conversation.ending == "new_message",
            "continue_final_message": conversation.ending == "continue_last",
        }
        return TemplateInput(messages, tools, variables)

    def _continues_reasoning(self, conversation: Conversation) -> bool:
        last = conversation.messages[-1]
        if conversation.ending != "continue_last" or last.role != "assistant":
            return False
        return len(conversation.messages) > 1 and any(m in last.text for m in self._think_markers)

    def _continue_reasoning(self, renderer: _Renderer, given: TemplateInput) -> str:
        """Templates take a think block apart, so the message goes after a new turn's opening."""
        begun: str = given.messages.pop()["content"]
        given.variables |= {"add_generation_prompt": True, "continue_final_message": False}
        prompt, (opener, closer) = renderer.run(given), self._think_markers
        # The opening may have begun a think block itself, or closed an empty one.
        before, found, block = prompt.rpartition(opener)
        if not found or block.strip() not in ("", closer):
            return prompt + begun
        return before + (begun if opener in begun else f"{opener}\n{begun}")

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
            bound = use.needs_grammar or conversation.output is not None
            custom = tuple(tool.name for tool in use.allowed if tool.is_custom)
            calls = ExpectedCalls(schemas, use.required, use.parallel, free_text, bound, custom)
        return Markup(formats, calls) if formats else None

    def _sample(self, *, tools: bool) -> TemplateSample:
        try:
            text = self._files.run(_stand_ins("uc", _NO_ARGUMENTS if tools else None, {}))
        except Exception:
            text = ""
        drops_tools = tools and _PROBED_TOOL not in text
        return TemplateSample(self._files.source, "" if drops_tools else text)


def _stand_ins(shape: str, tool_schema: Json | None, variables: Json) -> TemplateInput:
    tools = [_tool(_PROBED_TOOL, "?", tool_schema)] if tool_schema else []
    return TemplateInput([_message(each) for each in shapes.stand_ins(shape)], tools, variables)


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


def _tool(name: str, description: str, schema: Json) -> Json:
    function = {"name": name, "description": description, "parameters": schema or _NO_ARGUMENTS}
    return {"type": "function", "function": function}
