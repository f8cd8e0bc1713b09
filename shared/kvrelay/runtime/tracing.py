"""OpenTelemetry spans. Until an endpoint is configured they do nothing, and load no library.

Spans begin and end in different callbacks, so parents are passed by hand and none is "current".
The provider is not the global one either, or FastAPI would trace every probe.
"""

import logging
import os
import threading
from importlib.metadata import version
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.span import NO_SPAN, Attributes, Span

if TYPE_CHECKING:
    from kvrelay.runtime.otlp import Exporter

log = logging.getLogger(__name__)

FLUSH_S = 2.0
"""How long a collector that does not answer may hold up an exit."""

_exporter: "Exporter | None" = None


def configure(kind: str, own_id: str) -> None:
    global _exporter
    if endpoint := _endpoint():
        from kvrelay.runtime.otlp import Exporter

        resource = {
            "service.name": _variable("OTEL_SERVICE_NAME") or f"kvrelay-{kind}",
            "service.instance.id": own_id,
            "service.version": version("kvrelay"),
        }
        _exporter = Exporter(endpoint, resource)


def start(name: str, traceparent: str, attributes: Attributes) -> Span:
    """This process's part of a trace. A traceparent that is empty or invalid begins a new one."""
    return _exporter.start(name, traceparent, attributes) if _exporter else NO_SPAN


def finish() -> None:
    """Send the spans that have ended. Call it last."""
    if _exporter:
        flushing = threading.Thread(target=_exporter.shutdown, daemon=True)
        flushing.start()
        flushing.join(FLUSH_S)
        if flushing.is_alive():
            log.warning("the trace collector did not take the last spans within %g s", FLUSH_S)


def _endpoint() -> str | None:
    if _variable("OTEL_TRACES_EXPORTER").lower() == "none":
        return None
    name, endpoint = _setting("ENDPOINT")
    if not endpoint:
        return None
    if not _is_http_url(endpoint):
        # The value stays out of the message, since a URL can hold a password.
        raise StartupError(f"{name} must be a URL such as http://collector:4318")
    protocol_name, protocol = _setting("PROTOCOL")
    if protocol not in ("", "http/protobuf"):
        raise StartupError(
            f"{protocol_name} is {protocol!r}, and kvrelay sends spans only as http/protobuf "
            "(a collector's port 4318)"
        )
    return endpoint if "TRACES" in name else f"{endpoint.rstrip('/')}/v1/traces"


def _setting(suffix: str) -> tuple[str, str]:
    """The name and value of an exporter's variable. The one for traces alone comes first."""
    own, shared = f"OTEL_EXPORTER_OTLP_TRACES_{suffix}", f"OTEL_EXPORTER_OTLP_{suffix}"
    name = own if _variable(own) else shared
    return name, _variable(name)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _is_http_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
