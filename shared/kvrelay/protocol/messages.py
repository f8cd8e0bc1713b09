"""Every control message. Any message may be lost, repeated, delayed or overtaken.

When all goes well, a room (one attempt at a prompt) takes these:

    frontend -> both workers   Submit
    prefill <-> decode         Offer, Grant, the writes, Seal, Close, Settle
    workers -> frontend        Output with Started, PromptResult, and a Delta for each later token

Releases must understand each other during an upgrade. A tagged message is an array that starts with
its class's name, so add fields only at its end, with a default. Other structs are maps by field
name, unless they say `array_like`. An older reader silently drops what it does not know: see
capabilities.py.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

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
    """Asks a worker for its `Status`."""

    sent_s: float
    """By the frontend's clock. The status echoes it, which tells how fresh that status is."""
    routes: bool = False
    """The sender is a frontend, and so wants `Status.other_frontends` filled in."""


class Shortcut(Struct, frozen=True, array_like=True):
    """Asks decode to compute a prompt itself, to save a handoff, or to decline if these fail."""

    most_uncached: Count
    """The most prompt tokens that may be missing from its cache."""
    at_once: bool
    """The whole prompt must also fit into the next step."""


class Share(Struct, frozen=True, array_like=True):
    """Whose work a room is: see scheduling/shares.py."""

    request: str
    """Equal for all the rooms of one request."""
    tenant: str = ""
    """A name, and never a key."""
    weight: Annotated[float, Meta(ge=0.001, le=1000)] = 1.0
    priority: int = 0
    """Among the tenant's own requests, the lowest goes first."""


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
    """It has queued before, and now goes ahead of new rooms."""
    shortcut: Shortcut | None = None
    share: Share | None = None
    """None from an older frontend. The room then counts as a request of its own."""
    return_from: Peer | None = None
    """A decode worker that may have more of the prompt cached than prefill has."""
    prediction: tuple[Count, ...] = ()
    """What the client expects the answer to be. A source of drafts, which a worker may ignore."""


class Abort(_Tagged, frozen=True):
    room: RoomId
    choice: Count | None = None
    """None aborts the whole room."""


class Drain(_Tagged, frozen=True):
    """An operator wants this worker to drain and exit, as after SIGTERM."""


# From a worker to a frontend.


class Started(_Tagged, frozen=True):
    """The room's prompt has left the queue, and is being computed."""

    room: RoomId
    computed: bool = False
    """Prefill has finished it, and keeps its first tokens until decode has a seat for it."""


class Delta(_Tagged, frozen=True, gc=False):
    """One generated token. Position 0 is a choice's first."""

    room: RoomId
    choice: Count
    position: Count
    token: Token
    finish: Finish | None
    rejected_drafts: Count = 0
    """How many the step that drew it threw away. Only a step's last token counts them."""
    was_draft: bool = False


class PromptResult(_Tagged, frozen=True, tag="Opening"):
    """What computing the prompt gave. Prefill reports it, and decode repeats it from the seal."""

    room: RoomId
    cached_tokens: Count
    scores: tuple[Token, ...]
    """The logprobs of the prompt's own tokens, if they were asked for."""
    firsts: tuple[Delta, ...]
    """The first token of each choice."""


NO_TOKEN_LEFT = "every token is forbidden"
"""A Failure's reason if the request's own rules contradict each other. Frontends compare it."""


class Failure(_Tagged, frozen=True):
    room: RoomId
    kind: Literal["error", "lost", "declined"]
    """An error is the request's own, and final. A loss costs an attempt; a decline costs none."""
    reason: str
    unreachable: str = ""
    """With a decline, the room's other worker if the link to it has broken for good."""


Report = Started | Delta | PromptResult | Failure


class Output(_Tagged, frozen=True):
    """All that a worker has to tell one frontend at this moment."""

    reports: tuple[Report, ...]


class WorkerInfo(Struct, frozen=True):
    """What never changes while a worker runs."""

    peer: Peer
    role: RoleName
    pid: int
    fingerprint: str
    """Only workers with equal fingerprints may exchange blocks or continue each other's work."""
    tokenizer: str
    """A digest of its tokenizer, which must be the frontend's."""
    vocab_size: Count
    context_len: Count
    block_size: Annotated[int, Meta(ge=1)]
    block_bytes: int
    num_blocks: Count
    node: str = ""
    """The machine that it runs on, if it was told."""
    capabilities: frozenset[str] | None = None
    """None from a worker that is too old to list them. Read it with `capabilities.of_worker`."""
    model: str | None = None
    """Its --model. None from a worker that is too old to say."""
    revision: str | None = None
    """The commit that it loaded, if the model came from the hub."""
    # These say how many blocks a sequence takes: see kv/footprint.py.
    windows: Annotated[tuple[Count | None, ...], Meta(min_length=1)] = (None,)
    state_blocks: Count = 0
    step_tokens: Count = 0
    host_blocks: Count = 0
    """How many more blocks its host tier can cache."""


class Blocks(Struct, frozen=True):
    """A worker's KV blocks. Each is held, cached, quarantined, or else empty."""

    total: int
    held: int
    cached: int
    quarantined: int


class HostCache(Struct, frozen=True):
    """A worker's host tier, in blocks. Each slot is held by a copy, cached, or else empty."""

    total: int = 0
    held: int = 0
    cached: int = 0
    stored: int = 0
    loaded: int = 0
    """These two count the blocks that have gone there, and come back, since the worker started."""


class Work(Struct):
    """What a worker has done since it started. Differences give its load and its speed."""

    rooms: int = 0
    prompt_tokens: int = 0
    """Those of admitted sequences, cached or not. Decode counts only prompts that it computes."""
    cached_tokens: int = 0
    computed_tokens: int = 0
    """Tokens that went through the model, in prompts and in answers."""
    generated_tokens: int = 0
    context_tokens: int = 0
    """Summed over all chunks: the length of the sequence at the chunk's end."""
    steps: int = 0
    busy_s: float = 0.0
    accepted_drafts: int = 0
    rejected_drafts: int = 0
    """Both are among `computed_tokens`."""
    drafting_s: float = 0.0
    """An estimate of the part of `busy_s` that went into drafts. More load would displace it."""


class Link(Struct, frozen=True):
    """The NIXL connection to one peer, over which KV blocks move."""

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
    """The most prompt tokens in a step that also advances answers."""
    max_waiting: int = 2048
    """With this many rooms waiting, it is full."""
    host_cache: HostCache = HostCache()


class OtherFrontends(Struct, frozen=True):
    """What other frontends have asked of a worker."""

    rooms: int = 0
    prompt_tokens: int = 0
    """Those of their prompt tokens that are still to be computed."""
    prefixes: tuple[tuple[int, ...], ...] = ()
    """The prefix hashes of their prompts since the last heartbeat: see kv/prefix.py."""


class Status(_Tagged, frozen=True):
    """A worker's heartbeat. Comparing `rooms` with its own table shows a frontend what was lost."""

    ping_s: float
    """The `sent_s` of the ping that this answers."""
    info: WorkerInfo
    state: WorkerState
    load: Load
    rooms: tuple[RoomId, ...]
    """Its open rooms that came from the pinging frontend."""
    other_frontends: OtherFrontends = OtherFrontends()


# Between workers: see handoff.py.


class Greeting(_Tagged, frozen=True):
    """The heartbeat between workers."""

    fingerprint: str
    agent: bytes
    """What the other side's mover needs in order to connect."""


class Severed(_Tagged, frozen=True):
    """Our link has broken for good although both of us are alive, so one of us must restart."""


class Offer(_Tagged, frozen=True):
    """Prefill has begun the room, and asks for blocks to write into."""

    room: RoomId


class Grant(_Tagged, frozen=True):
    """Decode has reserved blocks for the room."""

    room: RoomId
    skip: Count
    """Decode needs nothing of this many leading rows of the prompt's table."""
    blocks: tuple[Count, ...]
    """Where the rest go, in the table's order, and then the recurrent state if there is one."""


class Seal(_Tagged, frozen=True):
    """The prompt is computed, and all of its writes have been started."""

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


# A return is a handoff of cached blocks from decode to prefill. It bears its prompt's room.


class ReturnAsk(_Tagged, frozen=True):
    """Prefill lacks these rows of a prompt's table, from row `start` on."""

    room: RoomId
    start: Count
    keys: tuple[bytes, ...]
    """Their cache keys, which cover the salt and all the tokens before them."""
    most_blocks: Count


class ReturnOffer(_Tagged, frozen=True):
    """Decode has those rows up to row `end`."""

    room: RoomId
    end: Count


class ReturnGrant(_Tagged, frozen=True):
    room: RoomId
    blocks: tuple[Count | None, ...]
    """Where each of the offer's blocks goes: see kv/stretch.py. None if prefill has it."""


class ReturnSeal(_Tagged, frozen=True):
    room: RoomId
    writes: Count


class ReturnClose(_Tagged, frozen=True):
    room: RoomId


class ReturnSettle(_Tagged, frozen=True):
    room: RoomId
    writes: Count


Handoff = Offer | Grant | Seal | Close | Settle
Return = ReturnAsk | ReturnOffer | ReturnGrant | ReturnSeal | ReturnClose | ReturnSettle
Message = Ping | Submit | Abort | Drain | Output | Status | Greeting | Severed | Handoff | Return
