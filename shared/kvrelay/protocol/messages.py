"""Every control message. Any of them may be lost, repeated, delayed or overtaken."""

from typing import Annotated, Literal

from msgspec import DecodeError, Meta, Struct, field, msgpack

from kvrelay.protocol.sampling import Count, Finish, Sampling, Token

PROTOCOL_VERSION = 1

RoomId = Annotated[int, Meta(ge=0, le=2**63 - 1)]
RoleName = Literal["prefill", "decode"]
ROLES: tuple[RoleName, ...] = ("prefill", "decode")
WorkerState = Literal["ready", "full", "draining", "stuck"]


def takes_work(state: str) -> bool:
    """Whether a worker counts as part of its pool. A full one takes more as its queue shortens."""
    return state in ("ready", "full")


class Peer(Struct, frozen=True, array_like=True, cache_hash=True):
    """One start of one process. A restart at the same address is another peer."""

    id: str
    address: str = ""
    """Empty for a frontend, which is answered over the connection that it opened."""


class _Tagged(Struct, frozen=True, array_like=True, tag=True):
    pass


# From a frontend to a worker.


class Ping(_Tagged, frozen=True):
    sent_s: float
    """By the frontend's clock. The status echoes it, which tells how fresh that status is."""
    routes: bool = False
    """The sender places rooms, and so wants to hear of the other frontends'."""


class Shortcut(Struct, frozen=True, array_like=True):
    """The terms on which decode computes a prompt that prefill could. Else it declines the room."""

    most_uncached: Count
    at_once: bool
    """The whole prompt must also fit into the next step."""


class Submit(_Tagged, frozen=True):
    """Opens a room. Both of its workers get the same message."""

    room: RoomId
    prompt: Annotated[tuple[Count, ...], Meta(min_length=1)]
    generated: tuple[Count, ...]
    """What earlier attempts delivered. Not empty only in a room with one choice."""
    choices: Annotated[tuple[Count, ...], Meta(min_length=1)]
    sampling: Sampling
    prefill: Peer | None
    """None when decode computes the prompt itself."""
    decode: Peer | None
    """None when the first token is also the last."""
    cache_salt: str = ""
    request: str = ""
    """The sub-request's id, for logs."""
    trace: str = ""
    """A W3C traceparent, if the request is traced."""
    retry: bool = False
    """It has waited its turn before, and now goes ahead of new rooms."""
    shortcut: Shortcut | None = None


class Abort(_Tagged, frozen=True):
    room: RoomId
    choice: Count | None = None
    """None aborts the whole room."""


# From a worker to a frontend.


class Started(_Tagged, frozen=True):
    room: RoomId


class Delta(_Tagged, frozen=True, gc=False):
    room: RoomId
    choice: Count
    position: Count
    token: Token
    finish: Finish | None


class PromptResult(_Tagged, frozen=True, tag="Opening"):
    """What computing the prompt gave. Prefill sends it, and decode again from the seal."""

    room: RoomId
    cached_tokens: Count
    scores: tuple[Token, ...]
    firsts: tuple[Delta, ...]


class Failure(_Tagged, frozen=True):
    room: RoomId
    kind: Literal["error", "lost", "declined"]
    """An error is the request's own, and final. A loss costs an attempt; a decline costs none."""
    reason: str
    unreachable: str = ""
    """With a decline, the room's other worker if the data path to it has broken for good."""


Report = Started | Delta | PromptResult | Failure


class Output(_Tagged, frozen=True):
    reports: tuple[Report, ...]


class WorkerInfo(Struct, frozen=True):
    peer: Peer
    role: RoleName
    pid: int
    fingerprint: str
    """Only workers with equal fingerprints may exchange blocks or continue each other's work."""
    tokenizer: str
    vocab_size: Count
    context_len: Count
    block_size: Annotated[int, Meta(ge=1)]
    block_bytes: int
    num_blocks: Count
    node: str = ""
    """The machine that it runs on, if it was told."""
    capabilities: frozenset[str] | None = None
    """None from a worker that is too old to list them. Read it with `capabilities.of_worker`."""


class Blocks(Struct, frozen=True):
    """The last three are disjoint, and the rest of the total is empty."""

    total: int
    held: int
    cached: int
    quarantined: int


class Work(Struct):
    """What a worker has done since it started. Differences give its load and its speed."""

    rooms: int = 0
    prompt_tokens: int = 0
    """Of the sequences admitted, cached or not. On decode these are recomputed or local ones."""
    cached_tokens: int = 0
    computed_tokens: int = 0
    """Rows of all steps."""
    generated_tokens: int = 0
    context_tokens: int = 0
    """Summed over all chunks: the length of the sequence at the chunk's end."""
    steps: int = 0
    busy_s: float = 0.0


class Link(Struct, frozen=True):
    """A data path to one peer."""

    peer_id: str
    transport: str
    bytes_per_s: float | None = None
    """As measured. None until something has been written."""


class Load(Struct, frozen=True):
    running: int
    waiting: int
    kv_bytes_sent: int
    kv_bytes_received: int
    blocks: Blocks
    queued_tokens: int = 0
    """Known tokens of the scheduler's sequences that are still to be computed."""
    work: Work = field(default_factory=Work)
    links: tuple[Link, ...] = ()
    max_running: int = 0
    """The most sequences that it runs at once."""
    step_prompt_tokens: int = 0
    """The most prompt tokens that a step carries beside streams."""


class OtherFrontends(Struct, frozen=True):
    """What other frontends have asked of a worker."""

    rooms: int = 0
    prompt_tokens: int = 0
    """Still to be computed."""
    prefixes: tuple[tuple[int, ...], ...] = ()
    """The marks of their prompts since the last heartbeat: see scheduling/prefix.py."""


class Status(_Tagged, frozen=True):
    """A worker's heartbeat. Comparing `rooms` with its own table shows a frontend what was lost."""

    ping_s: float
    info: WorkerInfo
    state: WorkerState
    load: Load
    rooms: tuple[RoomId, ...]
    other_frontends: OtherFrontends = OtherFrontends()


# Between workers: see handoff.py.


class Greeting(_Tagged, frozen=True):
    """The heartbeat between workers."""

    fingerprint: str
    agent: bytes
    """What the other side's mover needs in order to connect."""


class Severed(_Tagged, frozen=True):
    """The data path between us has broken for good. Only a live peer can ever read this."""


class Offer(_Tagged, frozen=True):
    room: RoomId


class Grant(_Tagged, frozen=True):
    room: RoomId
    skip: Count
    """Decode already has this many of the leading blocks."""
    blocks: tuple[Count, ...]
    """Where the rest go."""


class Seal(_Tagged, frozen=True):
    room: RoomId
    writes: Count
    prompt_result: PromptResult


class Close(_Tagged, frozen=True):
    """Decode wants nothing more from this room, whether it has everything or has given up."""

    room: RoomId


class Settle(_Tagged, frozen=True):
    """This many writes were started, and no more will be."""

    room: RoomId
    writes: Count


Handoff = Offer | Grant | Seal | Close | Settle
Message = Ping | Submit | Abort | Output | Status | Greeting | Severed | Handoff


# Messages as bytes: typed MessagePack, checked as it is read.


class BadMessageError(ValueError):
    """The bytes are not a message of this protocol for this process."""


class _Envelope(Struct, frozen=True, array_like=True):
    version: int
    sender: Peer
    recipient: str
    """An instance id, or empty when the sender knows only an address."""
    message: Message


_encoder = msgpack.Encoder()
_decoder = msgpack.Decoder(_Envelope)


def encode(sender: Peer, recipient: str, message: Message) -> bytes:
    return _encoder.encode(_Envelope(PROTOCOL_VERSION, sender, recipient, message))


def decode(data: bytes, own_id: str) -> tuple[Peer, Message]:
    """Return the sender and its message, or raise BadMessageError."""
    try:
        envelope = _decoder.decode(data)
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadMessageError("malformed") from error
    if envelope.version != PROTOCOL_VERSION:
        raise BadMessageError("version")
    if envelope.recipient not in ("", own_id):
        raise BadMessageError("foreign")
    return envelope.sender, envelope.message
