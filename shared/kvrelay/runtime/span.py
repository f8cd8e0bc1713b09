"""What the services need of a span."""

from collections.abc import Mapping

Attributes = Mapping[str, str | int | float | None]
"""Each name gets the prefix `kvrelay.`, and None is left out."""


class Span:
    """One that records nothing."""

    traceparent = ""
    trace_id: str | None = None
    """None unless the span is recorded."""

    def child(self, name: str, attributes: Attributes | None = None) -> "Span":
        return self

    def event(self, name: str) -> None:
        pass

    def end(self, attributes: Attributes | None = None, error: str | None = None) -> None:
        pass


NO_SPAN = Span()
