"""OpenAI's Chat Completions API."""

import secrets
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import orjson
from msgspec import Meta, Struct, field, structs

from kvrelay.frontend import limits
from kvrelay.frontend.dialects import choices, openai
from kvrelay.frontend.dialects.base import Dialect, Encoder
from kvrelay.frontend.dialects.prediction import Prediction
from kvrelay.frontend.errors import invalid, unsupported
from kvrelay.frontend.fields import Body, Json, Positive, Refused, TopLogprobs
from kvrelay.frontend.generation import (
    CallArguments,
    CallStart,
    End,
    Generation,
    Reasoning,
    Text,
    Update,
    Usage,
)
from kvrelay.frontend.text.conversation import Call, Conversation, Effort, Message, Tool, ToolChoice
from kvrelay.frontend.text.model import ServedModel
from kvrelay.frontend.text.prepare import prepare_chat
from kvrelay.protocol.sampling import Token

_REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning")
_ToolName = Annotated[str, Meta(min_length=1, max_length=limits.MAX_TOOL_NAME_CHARS)]


class _ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[_ContentPart] | None" = None
    """Anthropic's clients send a string, and Mistral's send parts."""


class _Function(Struct):
    """A tool's definition, or just its name. In a past call, its name and arguments."""

    name: _ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    arguments: str | Json | None = None


class _CustomFormat(Struct):
    type: Literal["text", "grammar"]
    grammar: openai.CustomGrammar = field(default_factory=openai.CustomGrammar)


class _Custom(Struct):
    """The same for a tool whose input is plain text."""

    name: _ToolName
    description: str | None = None
    format: _CustomFormat | None = None
    input: str | None = None


class _Tool(Struct):
    """A tool or, with an id, a past call of one."""

    type: str | None = None
    function: _Function | None = None
    custom: _Custom | None = None
    id: str | None = None


_Tools = Annotated[list[_Tool], Meta(max_length=limits.MAX_TOOLS)]


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: _Tools


class _ToolChoice(_Tool):
    allowed_tools: _AllowedTools | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_call_id: str | None = None
    tool_calls: _Tools | None = None
    function_call: Any = None
    audio: Any = None


class ConversationBody(Body, kw_only=True):
    """The fields that decide the prompt. /tokenize takes them too."""

    refused: ClassVar[Refused] = {
        "chat_template": (),
        "documents": ([],),
        "function_call": ("none", "auto"),
        "functions": ([],),
    }

    messages: Annotated[list[_Message], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    tools: _Tools = []
    tool_choice: Literal["none", "auto", "required"] | _ToolChoice = "auto"
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None


class ChatBody(openai.OpenAiBody, kw_only=True):
    """The other fields of a chat request."""

    refused: ClassVar[Refused] = {
        **openai.OpenAiBody.refused,
        "audio": (),
        "echo": (False,),
        "include_reasoning": (True,),
        "modalities": ([], ["text"]),
        "moderation": (),
        "separate_reasoning": (True,),
        "store": (False,),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    prediction: Prediction | None = None


def needs_grammar(fields: Json) -> bool:
    return bool(fields.get("tools")) or openai.has_output_format(fields)


def parse(model: ServedModel, fields: Json) -> tuple[Generation, Encoder]:
    body = ChatBody.parse(model.with_sampling_defaults(fields))
    model.check_name(body.model)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "it needs logprobs to be true")
    logprobs = body.top_logprobs if body.logprobs else None
    options = openai.sampling_options(body, logprobs)
    if body.prediction:
        options = structs.replace(options, prediction=body.prediction.text)
    conversation = structs.replace(parse_conversation(fields), output=openai.output_format(body))
    generation = prepare_chat(model, conversation, options)
    return generation, ChatEncoder(model, body, generation, logprobs)


def parse_conversation(fields: Json) -> Conversation:
    body = ConversationBody.parse(fields)
    ending: Literal["new_message", "continue_last", "closed"] = "new_message"
    if body.continue_final_message:
        if body.add_generation_prompt:
            raise invalid("continue_final_message", "it excludes add_generation_prompt")
        ending = "continue_last"
    elif body.add_generation_prompt is False:
        ending = "closed"
    return Conversation(
        messages=[_message(each, f"messages[{i}]") for i, each in enumerate(body.messages)],
        tools=[_tool(each, f"tools[{i}]") for i, each in enumerate(body.tools)],
        tool_choice=_tool_choice(body.tool_choice, body.parallel_tool_calls),
        ending=ending,
        reasoning_effort=body.reasoning_effort,
        variables=body.chat_template_kwargs,
        add_special_tokens=body.add_special_tokens,
        params={"variables": "chat_template_kwargs"},
    )


def _message(message: _Message, param: str) -> Message:
    for name in ("function_call", "audio"):
        if getattr(message, name):
            raise unsupported(f"{param}.{name}")
    text, reasoning = message.content, message.reasoning_content or message.reasoning
    if isinstance(text, list):
        texts, thoughts = [], []
        for index, part in enumerate(text):
            if message.role == "assistant" and part.type in _REASONING_PARTS:
                thoughts.append(_thought(part))
            else:
                texts.append(_text(part, f"{param}.content[{index}]"))
        text, reasoning = "\n".join(texts), reasoning or "\n".join(filter(None, thoughts))
    elif text is None:
        if message.role not in ("assistant", "function"):
            raise invalid(f"{param}.content", "this field is required")
        text = message.refusal or ""
    if message.tool_calls and message.role != "assistant":
        raise invalid(f"{param}.tool_calls", "only an assistant's message can have them")
    calls = [_call(c, f"{param}.tool_calls[{i}]") for i, c in enumerate(message.tool_calls or ())]
    reasoning = reasoning or message.reasoning_content
    return Message(message.role, text, message.name, reasoning, calls, message.tool_call_id)


def _thought(part: _ContentPart) -> str:
    if isinstance(part.thinking, list):
        return "".join(each.text or "" for each in part.thinking)
    return part.thinking or part.text or ""


def _text(part: _ContentPart, param: str) -> str:
    if part.type not in ("text", "refusal"):
        raise unsupported(f"{param}.type", f": the model reads text, not {part.type:.40}")
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise invalid(f"{param}.{part.type}", "this field is required")
    return text


def _call(call: _Tool, param: str) -> Call:
    given, param = _contents(call, param)
    if isinstance(given, _Custom):
        return Call.custom(call.id or "", given.name, given.input or "")
    return Call.parse(call.id or "", given.name, given.arguments or {}, f"{param}.arguments")


def _tool(tool: _Tool, param: str) -> Tool:
    given, param = _contents(tool, param)
    name, name_param, about = given.name, f"{param}.name", given.description or ""
    if isinstance(given, _Custom):
        grammar = None
        if given.format and given.format.type == "grammar":
            grammar = given.format.grammar.output(f"{param}.format.grammar")
        return Tool.custom(name=name, description=about, grammar=grammar, name_param=name_param)
    return Tool(
        name=name,
        description=about,
        schema=given.parameters or {},
        strict=bool(given.strict),
        name_param=name_param,
        schema_param=f"{param}.parameters",
    )


def _tool_choice(
    choice: Literal["none", "auto", "required"] | _ToolChoice, parallel: bool | None
) -> ToolChoice:
    def named(tool: _Tool, param: str) -> tuple[str, str]:
        given, param = _contents(tool, param)
        return given.name, f"{param}.name"

    if isinstance(choice, str):
        return ToolChoice(choice, None, parallel)
    if choice.type != "allowed_tools":
        return ToolChoice("required", [named(choice, "tool_choice")], parallel=False)
    allowed, param = choice.allowed_tools, "tool_choice.allowed_tools"
    if allowed is None:
        raise invalid(param, "this field is required")
    only = [named(tool, f"{param}.tools[{i}]") for i, tool in enumerate(allowed.tools)]
    return ToolChoice(allowed.mode, only, parallel)


def _contents(tool: _Tool, param: str) -> tuple[_Function | _Custom, str]:
    """The object that the tool's type names, and its path."""
    kind = "function" if tool.type is None else tool.type
    if kind not in ("function", "custom"):
        raise unsupported(f"{param}.type", ": only function and custom tools are")
    if (given := tool.custom if kind == "custom" else tool.function) is None:
        raise invalid(f"{param}.{kind}", "this field is required")
    return given, f"{param}.{kind}"


class ChatEncoder(choices.ChoicesEncoder):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_in_choice = False

    def __init__(
        self, model: ServedModel, body: ChatBody, generation: Generation, logprobs: int | None
    ) -> None:
        super().__init__(model, body, generation, logprobs)
        calls = generation.markup.calls if generation.markup else None
        self._custom_tools = calls.custom if calls else ()
        self._custom_calls: set[tuple[int, int]] = set()
        """The choice and index of each call of a custom tool."""

    def start(self, usage: Usage) -> bytes:
        # SDKs join deltas, and an answer that is only calls must come out with null content.
        markup = self._generation.markup
        delta = {"role": "assistant", "content": None if markup and markup.calls else ""}
        rest = {"delta": delta, "logprobs": None, "finish_reason": None}
        return b"".join(
            self._chunk({"index": index} | rest, Update(index, (), 0), usage)
            for index in range(self._generation.n)
        )

    def update(self, update: Update, usage: Usage) -> bytes:
        # Nearly every token is one of the first two cases.
        events, finish = update.events, None
        if len(events) == 1 and type(events[0]) is Text:
            delta = {"content": events[0].text}
        elif len(events) == 1 and type(events[0]) is Reasoning:
            delta = {"reasoning_content": events[0].text}
        else:
            delta, finish = self._delta(update)
        choice = {
            "index": update.choice,
            "delta": delta,
            "logprobs": self._logprobs(update.tokens) if self._with_logprobs else None,
            "finish_reason": finish,
        }
        return self._chunk(choice, update, usage)

    def _whole_choice(self, joined: Update) -> Json:
        delta, finish = self._delta(joined)
        for call in delta.get("tool_calls", ()):
            del call["index"]
        return {
            "index": joined.choice,
            "message": {"role": "assistant", "content": None, "refusal": None} | delta,
            "logprobs": self._logprobs(joined.tokens) if self._with_logprobs else None,
            "finish_reason": finish,
        }

    def _delta(self, update: Update) -> tuple[Json, str | None]:
        """What the update adds to the message, and the finish reason."""
        reasoning, content, finish = [], [], None
        names: dict[int, str] = {}
        arguments: dict[int, list[str]] = {}
        for event in update.events:
            if type(event) is Text:
                content.append(event.text)
            elif type(event) is Reasoning:
                reasoning.append(event.text)
            elif type(event) is CallStart:
                names[event.index], arguments[event.index] = event.name, []
            elif type(event) is CallArguments:
                arguments.setdefault(event.index, []).append(event.text)
            elif type(event) is End:
                finish = choices.FINISH_REASONS[event.reason]
        delta: Json = {"reasoning_content": "".join(reasoning)} if reasoning else {}
        if content or finish in ("stop", "length") or not self._generation.markup:
            delta["content"] = "".join(content)
        if arguments:
            delta["tool_calls"] = [
                self._call_delta(update.choice, index, names.get(index), "".join(texts))
                for index, texts in arguments.items()
            ]
        return delta, finish

    def _call_delta(self, choice: int, index: int, name: str | None, text: str) -> Json:
        """Only a call's first delta has its name and an id."""
        if name in self._custom_tools:
            self._custom_calls.add((choice, index))
        custom = (choice, index) in self._custom_calls
        kind, part = ("custom", {"input": text}) if custom else ("function", {"arguments": text})
        if name is None:
            return {"index": index, kind: part}
        call_id = f"call_{secrets.token_hex(12)}"
        return {"index": index, "id": call_id, "type": kind, kind: {"name": name} | part}

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        entries = (
            self._logprob(token.id, token.logprob)
            | {"top_logprobs": [self._logprob(*rival) for rival in token.top[: self._alternatives]]}
            for token in tokens
        )
        # As objects, a long answer's would take six times the memory, and hold the GIL to encode.
        content = [orjson.Fragment(orjson.dumps(e)) if len(tokens) > 1 else e for e in entries]
        return {"content": content, "refusal": None}

    def _logprob(self, token_id: int, logprob: float | None) -> Json:
        return {
            "token": self._vocabulary.label(token_id),
            "logprob": choices.finite(logprob),
            "bytes": tuple(self._vocabulary.token_bytes[token_id]),
        }


DIALECT = Dialect(
    "/v1/chat/completions", parse, needs_grammar, openai.error_body, (ConversationBody, ChatBody)
)
