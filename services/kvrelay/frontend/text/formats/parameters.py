"""What the formats share that write a call's arguments one by one, and not as a JSON object."""

from dataclasses import dataclass

import msgspec

from kvrelay.frontend.errors import invalid
from kvrelay.frontend.fields import Json
from kvrelay.frontend.text.conversation import JsonOutput, Tool
from kvrelay.frontend.text.json_schema import arguments_schema, json_rule, moved_to

_ACROSS_PARAMETERS = frozenset(
    {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "dependentRequired", "dependentSchemas"}
    | {"minProperties", "maxProperties", "patternProperties", "propertyNames"}
)


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    schema: Json
    required: bool


def listed_parameters(tool: Tool) -> list[Parameter] | None:
    """In the schema's order. None if the tool takes any, with any values."""
    schema = arguments_schema(tool)
    listed, required = schema.get("properties") or {}, schema.get("required") or []
    if not (isinstance(listed, dict) and isinstance(required, list)):
        raise invalid(tool.schema_param, "properties must be an object, and required an array")
    unlisted = schema.get("additionalProperties")
    if tool.strict:
        across = _ACROSS_PARAMETERS & schema.keys()
        if isinstance(unlisted, dict) and unlisted and not listed:
            across = frozenset({"additionalProperties"})
        if across:
            problem = f"this model's calls cannot be held to a top-level {min(across)}"
            raise invalid(tool.schema_param, problem)
    needed = dict.fromkeys(name for name in required if isinstance(name, str))
    if not (listed or needed or unlisted is False):
        return None
    return [
        Parameter(name, own if isinstance(own := listed.get(name), dict) else {}, name in needed)
        for name in listed | needed
        if listed.get(name) is not False
    ]


def value_rule(tool: Tool, parameter: Parameter | None) -> str:
    """The right side of a rule for a parameter's value as JSON. With None, for any value."""
    schema = parameter.schema if parameter else {}
    if b'"$ref"' in msgspec.json.encode(schema):
        place = "/$defs/arguments"
        whole = moved_to(place, tool.schema)
        schema = {"anyOf": [moved_to(place, schema)], "$defs": {"arguments": whole}}
    return json_rule(JsonOutput(schema, tool.schema_param, lenient=not tool.strict))
