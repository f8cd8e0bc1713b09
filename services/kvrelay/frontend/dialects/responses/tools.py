"""A response's tools. The model sees one flat list, with no namespaces and no hosted tools."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvrelay.frontend import limits
from kvrelay.frontend.dialects.openai import CustomGrammar
from kvrelay.frontend.errors import invalid, unsupported
from kvrelay.frontend.fields import Json
from kvrelay.frontend.stored.log import Callee
from kvrelay.frontend.text.conversation import Tool, ToolChoice

_Name = Annotated[str, Meta(min_length=1, max_length=limits.MAX_TOOL_NAME_CHARS)]
_OURS = ("function", "custom", "namespace")
"""Any other type is a tool that OpenAI runs itself, such as web_search."""
_NOT_HOSTED = ": it runs no tools itself"


class _Format(CustomGrammar):
    type: Literal["text", "grammar"]


class ToolField(Struct):
    """A tool, a namespace of them, or a choice among them."""

    type: str = "function"
    name: _Name | None = None
    namespace: _Name | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _Format | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list["ToolField"], Meta(max_length=limits.MAX_TOOLS)] = []


ChoiceField = Literal["none", "auto", "required"] | ToolField


def model_name(name: str, namespace: str | None) -> str:
    """Joined with underscores, which every chat format allows in a name."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Toolbox:
    def __init__(self, fields: Sequence[ToolField]) -> None:
        self.tools: list[Tool] = []
        self.callees: dict[str, Callee] = {}
        """By the name that the model knows."""
        self._has_hosted = any(field.type not in _OURS for field in fields)
        for index, field in enumerate(fields):
            if field.type == "namespace":
                self._add_namespace(field, f"tools[{index}]")
            elif field.type in _OURS:
                self._add(field, f"tools[{index}]")
        if len(self.tools) > limits.MAX_TOOLS:
            raise invalid("tools", f"its namespaces hold more than {limits.MAX_TOOLS} tools")

    def choice(self, field: ChoiceField, parallel: bool | None) -> ToolChoice:
        if isinstance(field, str):
            if field == "required" and self._has_hosted and not self.tools:
                raise unsupported("tool_choice", _NOT_HOSTED)
            return ToolChoice(field, None, parallel)
        if field.type == "allowed_tools":
            only = [
                named
                for index, each in enumerate(field.tools)
                for named in self._named(each, f"tool_choice.tools[{index}]")
            ]
            return ToolChoice(field.mode, only, parallel)
        if field.type not in _OURS:
            raise unsupported("tool_choice.type", _NOT_HOSTED)
        return ToolChoice("required", list(self._named(field, "tool_choice")), parallel=False)

    def _add_namespace(self, field: ToolField, param: str) -> None:
        namespace = _name(field, param)
        for index, member in enumerate(field.tools):
            if member.type not in ("function", "custom"):
                raise invalid(f"{param}.tools[{index}].type", "it must be function or custom")
            # The namespace's description stands once, ahead of its first tool's.
            preface = None if index else field.description
            self._add(member, f"{param}.tools[{index}]", namespace, preface)

    def _add(
        self, field: ToolField, param: str, namespace: str | None = None, preface: str | None = None
    ) -> None:
        callee = Callee(_name(field, param), namespace, custom=field.type == "custom")
        name, name_param = model_name(callee.name, namespace), f"{param}.name"
        description = "\n\n".join(filter(None, (preface, field.description)))
        if callee.custom:
            grammar = None
            if field.format and field.format.type == "grammar":
                grammar = field.format.output(f"{param}.format")
            tool = Tool.custom(
                name=name, description=description, grammar=grammar, name_param=name_param
            )
        else:
            tool = Tool(
                name=name,
                description=description,
                schema=field.parameters or {},
                strict=bool(field.strict),
                name_param=name_param,
                schema_param=f"{param}.parameters",
            )
        self.tools.append(tool)
        self.callees[name] = callee

    def _named(self, field: ToolField, param: str) -> Iterator[tuple[str, str]]:
        """The model's names for what a choice names. A tool's namespace may be left out."""
        if field.type not in _OURS:
            return
        name, callees = _name(field, param), self.callees.items()
        exact = model_name(name, field.namespace)
        if field.type == "namespace":
            found = [known for known, callee in callees if callee.namespace == name]
        elif field.namespace or exact in self.callees:
            found = []
        else:
            found = [known for known, callee in callees if callee.name == name]
        for known in found or [exact]:
            yield known, f"{param}.name"


def _name(field: ToolField, param: str) -> str:
    if field.name is None:
        raise invalid(f"{param}.name", "this field is required, beside type and not in an object")
    return field.name
