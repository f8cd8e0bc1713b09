"""A request's record: where each sub-request is. It holds no prompt and no answer."""

from typing import Literal

from msgspec import Struct

State = Literal["queued", "prefilling", "transferring", "decoding", "done", "failed", "aborted"]
FINAL_STATES: frozenset[State] = frozenset({"done", "failed", "aborted"})


class SubrequestRecord(Struct, frozen=True):
    prompt_index: int
    room: str
    """A string, since JavaScript's numbers cannot hold 63 bits."""
    attempt: int
    state: State
    reason: str | None
    prefill: str | None
    decode: str | None


class RequestRecord(Struct, frozen=True):
    id: str
    state: State
    subrequests: tuple[SubrequestRecord, ...]
