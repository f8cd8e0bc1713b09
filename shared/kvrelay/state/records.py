"""A request's record: where each sub-request is. It holds no prompt and no answer."""

from typing import Literal

from msgspec import Struct, field

State = Literal["queued", "prefilling", "transferring", "decoding", "done", "failed", "aborted"]
FINAL_STATES: frozenset[State] = frozenset({"done", "failed", "aborted"})


class Departure(Struct, frozen=True):
    """An attempt that was taken from its workers."""

    attempt: int
    state: State
    """The stage that it had reached."""
    reason: str | None
    prefill: str | None
    decode: str | None


class SubrequestRecord(Struct, frozen=True):
    prompt_index: int
    room: str
    """A string, since JavaScript's numbers cannot hold 63 bits."""
    attempt: int
    state: State
    reason: str | None
    prefill: str | None
    decode: str | None
    left: tuple[Departure, ...] = ()
    """The latest ones, oldest first."""
    stage_ms: dict[str, float] = field(default_factory=dict)
    """The time in each stage that it has been through."""


class RequestRecord(Struct, frozen=True):
    id: str
    state: State
    subrequests: tuple[SubrequestRecord, ...]
