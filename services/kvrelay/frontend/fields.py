"""Turn a body's JSON into typed fields, or into a 400 that names one.

Null means the default. An unknown field is ignored, but a known one that this server cannot
honour is refused.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from kvrelay.frontend import limits
from kvrelay.frontend.errors import invalid, unsupported

_T = TypeVar("_T")
Json = dict[str, Any]
Refused = Mapping[str, tuple[object, ...]]
"""A field that is not supported -> the values of it that ask for nothing, and so are accepted."""

# The ranges that workers can take, whichever dialect a value comes in.
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
TopK = Annotated[int, Meta(ge=-1, le=2**63 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=0.001, le=1000)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
TopLogprobs = Annotated[int, Meta(ge=0, le=limits.MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARS)]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
CacheSalt = Annotated[str, Meta(max_length=limits.MAX_CACHE_SALT_CHARS)]


class Body(Struct, kw_only=True):
    refused: ClassVar[Refused] = {}

    model: str | None = None

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        # JSON has one kind of number, so 40.0 is an integer. orjson also reads one of more than
        # 64 bits as a float.
        given = {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in fields.items()
            if value is not None
        }
        for name, harmless in cls.refused.items():
            if name in given and given[name] not in harmless:
                raise unsupported(name)
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise invalid(*_locate(str(error))) from None


def parse_query(query: Mapping[str, str], kind: type[_T]) -> _T:
    try:
        return msgspec.convert(dict(query), kind, strict=False)
    except msgspec.ValidationError as error:
        raise invalid(*_locate(str(error))) from None


def _locate(report: str) -> tuple[str, str]:
    """Split msgspec's "<problem> - at `$.<path>`" into the field and the problem."""
    problem, _, path = report.rpartition(" - at `$.") if report.endswith("`") else ("", "", "")
    if not problem:
        problem, path = report, ""
    path = path.removesuffix("`").removesuffix("[...]")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        return f"{path}.{missing[1]}".lstrip("."), "this field is required"
    if item := re.fullmatch(r"(.+?)((?:\[\d+\])+)", path):
        return item[1], f"{problem:.200} at {item[2]}"
    return path, problem[:200]


def check_nesting(value: object, param: str) -> None:
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.MAX_NESTING):
        if not level:
            return
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
    if level:
        raise invalid(param, f"nested more than {limits.MAX_NESTING} levels deep")
