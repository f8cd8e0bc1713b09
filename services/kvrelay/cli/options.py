"""Turns a settings class into a command's flags, and back into a child's environment."""

import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings

from kvrelay.bench.settings import ArrivalSettings, ShapeSettings, TraceSettings
from kvrelay.operator.settings import ScalingSettings
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import (
    EngineSettings,
    FrontendSettings,
    ServiceSettings,
    WorkerSettings,
)

S = TypeVar("S", bound=BaseSettings)

PREFIX = "KVRELAY_"
_PANELS: dict[str, type[BaseSettings]] = {
    "Common": ServiceSettings,
    "Engine": EngineSettings,
    "Frontend": FrontendSettings,
    "Worker": WorkerSettings,
    "Scaling": ScalingSettings,
    "Sizes": ShapeSettings,
    "Arrivals and goodput": ArrivalSettings,
    "Trace": TraceSettings,
}


def command(
    settings: type[S], run: Callable[..., None], without: Collection[str] = ()
) -> Callable[..., None]:
    """A function that Typer reads as having one option for each field.

    `run` gets the settings, and as keywords whatever the command's class has left in `context.obj`.
    """

    def invoke(context: typer.Context, **flags: Any) -> None:
        try:
            given = settings(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            raise StartupError(f"{_flag(name)} ({PREFIX}{name.upper()}): {first['msg']}") from None
        run(given, **context.obj or {})

    parameters = [
        _parameter(settings, name, field)
        for name, field in settings.model_fields.items()
        if name not in without
    ]
    kind = inspect.Parameter.KEYWORD_ONLY
    parameters.append(inspect.Parameter("context", kind, annotation=typer.Context))
    invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    invoke.__annotations__ = {each.name: each.annotation for each in parameters}
    invoke.__doc__ = run.__doc__
    return invoke


def environment(
    settings: ServiceSettings, child: type[ServiceSettings], **own: Any
) -> dict[str, str]:
    """The variables that configure a child. Unlike flags, they keep secrets out of `ps`."""
    values = settings.model_dump(include=set(child.model_fields)) | own
    return {PREFIX + name.upper(): _text(value) for name, value in values.items()}


def _text(value: Any) -> str:
    if value is None:
        return ""
    return ",".join(value) if isinstance(value, list) else str(value)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parameter(settings: type[BaseSettings], name: str, field: FieldInfo) -> inspect.Parameter:
    """Values pass through as text, so that flags and variables are checked by the same rules."""
    kind: Any = str
    kinds = (field.annotation, *get_args(field.annotation))
    metavar = "N" if int in kinds or float in kinds else "TEXT"
    description = " ".join((field.description or "").split())
    if field.annotation is bool:
        kind = bool
    elif get_origin(field.annotation) is list:
        kind = list[str]
    elif get_origin(field.annotation) is Literal:
        description += f" One of: {', '.join(get_args(field.annotation))}."
    if field.default not in (None, [], "") and not field.default_factory and kind is not bool:
        description += f" Default: {field.default}."
    panels = (
        panel
        for panel, base in _PANELS.items()
        if issubclass(settings, base) and name in base.model_fields
    )
    option = typer.Option(
        _flag(name),
        help=description,
        metavar=" " if kind is bool else metavar,
        show_default=False,
        rich_help_panel=next(panels, None),
    )
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
