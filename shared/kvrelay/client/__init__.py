"""A client for what the `openai` package lacks: sessions, and inspecting and aborting requests."""

from kvrelay.client._async import AsyncClient, AsyncSession
from kvrelay.client._errors import (
    Aborted,
    ApiError,
    ConnectionFailed,
    InvalidRequest,
    KvrelayError,
    NotFound,
    Overloaded,
    Unauthorized,
)
from kvrelay.client._sync import Client, Session
from kvrelay.client._values import (
    Chunk,
    Completion,
    Departure,
    Logprobs,
    Options,
    Piece,
    RequestRecord,
    SessionOptions,
    Subrequest,
    Usage,
)

__all__ = [
    "Aborted",
    "ApiError",
    "AsyncClient",
    "AsyncSession",
    "Chunk",
    "Client",
    "Completion",
    "ConnectionFailed",
    "Departure",
    "InvalidRequest",
    "KvrelayError",
    "Logprobs",
    "NotFound",
    "Options",
    "Overloaded",
    "Piece",
    "RequestRecord",
    "Session",
    "SessionOptions",
    "Subrequest",
    "Unauthorized",
    "Usage",
]
