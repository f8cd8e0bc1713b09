"""/openapi.json. Bodies are described from the very types that parse them."""

import re
from collections.abc import Iterable
from importlib.metadata import version

import msgspec
from fastapi.routing import APIRoute
from starlette.routing import BaseRoute

from kvrelay.frontend.fields import Body, Json

VERSION = version("kvrelay")

_BODIES = "x-bodies"
_REPLIES = {
    "200": {"description": "Success: JSON, or server-sent events if a stream was asked for."},
    "default": {"description": "An error, in the envelope of the route's API."},
}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def takes(*bodies: type[msgspec.Struct], optional: Iterable[str] = ()) -> Json:
    """A route's `openapi_extra`: its body has the fields of all these types.

    `optional` names fields that one of the types requires, but the route does not.
    """
    return {_BODIES: (bodies, frozenset(optional))}


def document(routes: Iterable[BaseRoute]) -> Json:
    shown = [route for route in routes if isinstance(route, APIRoute) and route.include_in_schema]
    taken = [(route.openapi_extra or {}).get(_BODIES, ((), ())) for route in shown]
    types = list(dict.fromkeys(body for bodies, _ in taken for body in bodies))
    references, schemas = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    names = {
        body: each["$ref"].rpartition("/")[2] for body, each in zip(types, references, strict=True)
    }
    paths: dict[str, Json] = {}
    for route, (bodies, optional) in zip(shown, taken, strict=True):
        operation: Json = {"summary": route.name.replace("_", " "), "responses": _REPLIES}
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"\{(\w+)\}", route.path_format)
        ]
        if bodies:
            schema = _merge({body: schemas[names[body]] for body in bodies}, optional)
            operation["requestBody"] = {"content": {"application/json": {"schema": schema}}}
        for method in sorted(route.methods or ()):
            paths.setdefault(route.path_format, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvrelay", "version": VERSION},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _KEYS},
        "security": [{}, *({name: []} for name in _KEYS)],
    }


def _merge(schemas: dict[type[msgspec.Struct], Json], optional: frozenset[str]) -> Json:
    """One object, as `Body.parse` reads it: null is the default, and some fields are refused."""
    properties: Json = {}
    required: set[str] = set()
    for body, schema in schemas.items():
        for name, harmless in (body.refused if issubclass(body, Body) else {}).items():
            properties[name] = {"description": "Not supported.", "enum": [*harmless, None]}
        required.update(set(schema.get("required", ())) - optional)
        for name, field in schema["properties"].items():
            properties[name] = field if name in required else {"anyOf": [field, {"type": "null"}]}
    return {"type": "object", "properties": properties, "required": sorted(required)}
