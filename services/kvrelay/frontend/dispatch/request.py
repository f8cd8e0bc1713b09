"""A request inside the frontend. Pure.

A request has a sub-request for each of its prompts, and a sub-request has `n` choices. A room is
one attempt to run some of those choices on a prefill and a decode worker, or on just one of them.
If all goes well, a sub-request needs one room.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from msgspec.structs import replace

from kvrelay.frontend.dispatch.accounts import Account
from kvrelay.frontend.dispatch.history import History
from kvrelay.frontend.dispatch.prompt import Listener, Prompt
from kvrelay.frontend.dispatch.roster import Worker
from kvrelay.frontend.dispatch.routing import Requirements, Route
from kvrelay.frontend.errors import ApiError
from kvrelay.kv.prefix import Prefix
from kvrelay.protocol import capabilities
from kvrelay.protocol.messages import Delta, PromptResult, Share, Submit
from kvrelay.runtime.tenants import DEFAULT_TENANT, Tenant
from kvrelay.state.records import Departure, RequestRecord, State, SubrequestRecord

_STAGES: tuple[State, ...] = ("queued", "prefilling", "transferring", "decoding")


@dataclass(slots=True, eq=False)
class Request:
    id: str
    listener: Listener
    deadline_s: float
    size: int
    """How many choices it has, over all its prompts."""
    account: Account = field(default_factory=lambda: Account(Tenant(DEFAULT_TENANT)))
    share: Share = field(default_factory=lambda: Share(""))
    """Admission sets both."""
    subrequests: list["Subrequest"] = field(default_factory=list)
    rooms: dict[int, "Room"] = field(default_factory=dict)
    """Its open rooms, by id."""
    placed: int = 0
    """How many of them are on workers."""
    fingerprint: str | None = None
    """That of its workers. It binds later rooms, so that no answer mixes two sets of weights."""
    retried_on: frozenset[str] = frozenset()
    """The workers that last took one of its rooms after a loss."""
    prefill_only: bool = False
    """A prefill worker was lost while it computed one of the prompts, which may be the cause."""
    answered: bool = False
    """Whether the listener has heard of any prompt."""
    trace: str = ""
    """A W3C traceparent, if the request is traced."""
    outcome: State | None = None
    """None until it ends."""
    error: ApiError | None = None

    @classmethod
    def new(
        cls,
        request_id: str,
        prompts: Sequence[Prompt],
        listener: Listener,
        deadline_s: float,
        trace: str = "",
    ) -> Self:
        request = cls(request_id, listener, deadline_s, sum(p.n for p in prompts), trace=trace)
        for index, prompt in enumerate(prompts):
            choices = range(prompt.n)
            subrequest = Subrequest(request, index, prompt, [[] for _ in choices], set(choices))
            request.subrequests.append(subrequest)
            if prompt.resume:
                subrequest.accepted = [list(prompt.resume.generated)]
                subrequest.prompt_done = request.answered = True
                request.fingerprint = prompt.resume.fingerprint
        return request

    def record(self) -> RequestRecord:
        records = tuple(subrequest.record() for subrequest in self.subrequests)
        stages = [record.state for record in records if record.state in _STAGES]
        return RequestRecord(self.id, self.outcome or max(stages, key=_STAGES.index), records)


@dataclass(slots=True, eq=False)
class Subrequest:
    request: Request
    index: int
    prompt: Prompt
    accepted: list[list[int]]
    """Each choice's tokens so far."""
    unfinished: set[int]
    """The choices that have not ended."""
    latest: "Room | None" = None
    """The room that the record shows."""
    prompt_done: bool = False
    """Whether the prompt has been computed, and the listener told."""
    outcome: State | None = None
    reason: str | None = None
    history: History = field(default_factory=History)

    def first_room(self, room_id: int, now_s: float) -> "Room":
        # A batch takes no shortcut: prefill computes it in fewer steps, and if it kills its worker
        # there, no stream is interrupted.
        single = len(self.request.subrequests) == 1 and not self.prompt_done
        generated = tuple(self.accepted[0])
        return Room(room_id, self, set(self.unfinished), generated, now_s, may_shortcut=single)

    def on_room_done(self, room: "Room") -> None:
        """A room has run its choices to their ends, and is closed. The request may be done too."""
        open_rooms = self.request.rooms.values()
        if not self.unfinished:
            self.outcome = "done"
        elif self.latest is room:
            self.latest = next(each for each in open_rooms if each.subrequest is self)
        if not open_rooms:
            self.request.outcome = "done"

    def remember(self, event: "RoomEvent", now_s: float) -> None:
        """Its stage is that of the room which its record shows."""
        room = event.room
        if event.state in ("retried", "rerouted"):
            prefill, decode = (each.id if each else None for each in (room.prefill, room.decode))
            self.history.leave(Departure(room.attempt, room.stage, event.reason, prefill, decode))
        elif room is self.latest and event.state in _STAGES:
            self.history.enter(event.state, now_s)
        elif self.latest:
            self.history.enter(self.outcome or self.latest.stage, now_s)

    def record(self) -> SubrequestRecord:
        room = self.latest
        assert room
        return SubrequestRecord(
            prompt_index=self.index,
            room=str(room.id),
            attempt=room.attempt,
            state=self.outcome or room.stage,
            reason=self.reason,
            prefill=room.prefill.id if room.prefill else None,
            decode=room.decode.id if room.decode else None,
            left=self.history.left,
            stage_ms=self.history.stage_ms,
        )


@dataclass(slots=True, eq=False)
class Room:
    """One attempt at some choices of a sub-request, all of which have the same tokens so far."""

    id: int
    subrequest: Subrequest
    choices: set[int]
    """Those that have not ended."""
    generated: tuple[int, ...]
    """The tokens that earlier rooms delivered, from which this one goes on."""
    waiting_since_s: float
    attempt: int = 1
    losses: int = 0
    """Attempts lost since these choices last made progress."""
    avoid: frozenset[str] = frozenset()
    """The workers that lost the last attempt."""
    may_shortcut: bool = False
    route: Route = field(default_factory=Route)
    """Empty until the room is placed."""
    prefix: Prefix = field(init=False)
    stage: State = "queued"
    gap_since_s: float | None = None
    """Since when a token has been missing although a later one has come."""
    _early: dict[tuple[int, int], Delta] = field(default_factory=dict)
    """Deltas that overtook an earlier one, by (choice, position)."""

    def __post_init__(self) -> None:
        prompt = self.subrequest.prompt
        self.prefix = Prefix(prompt.tokens + self.generated, prompt.cache_salt)

    @property
    def request(self) -> Request:
        return self.subrequest.request

    @property
    def prefill(self) -> Worker | None:
        return self.route.prefill

    @property
    def decode(self) -> Worker | None:
        return self.route.decode

    @property
    def workers(self) -> list[Worker]:
        return [worker for worker in (self.prefill, self.decode) if worker]

    @property
    def is_retry(self) -> bool:
        return self.attempt > 1 or bool(self.generated)

    def needs(self) -> Requirements:
        request, prompt = self.request, self.subrequest.prompt
        return Requirements(
            known_tokens=len(prompt.tokens) + len(self.generated),
            max_new_tokens=prompt.sampling.max_tokens - len(self.generated),
            choices=len(self.choices),
            capabilities=capabilities.needed_for(prompt.sampling),
            resumed=bool(self.generated),
            fingerprint=request.fingerprint if request.answered or request.placed else None,
            avoid=self.avoid,
            home=prompt.home,
            prefer=request.retried_on if self.losses else frozenset(),
            prefix=self.prefix,
            scoring=prompt.sampling.score_prompt and not self.subrequest.prompt_done,
            may_shortcut=self.may_shortcut,
            prefill_only=request.prefill_only and not self.subrequest.prompt_done,
        )

    def to_submit(self) -> Submit:
        prompt, sampling = self.subrequest.prompt, self.subrequest.prompt.sampling
        if self.subrequest.prompt_done:
            sampling = replace(sampling, score_prompt=False)
        return Submit(
            room=self.id,
            prompt=prompt.tokens,
            generated=self.generated,
            choices=tuple(sorted(self.choices)),
            sampling=sampling,
            prefill=self.prefill.info.peer if self.prefill else None,
            decode=self.decode.info.peer if self.decode else None,
            cache_salt=prompt.cache_salt,
            request=f"{self.request.id}-p{self.subrequest.index}",
            trace=self.request.trace,
            retry=self.is_retry,
            shortcut=self.route.shortcut,
            share=self.request.share,
            return_from=self.route.return_from.info.peer if self.route.return_from else None,
            prediction=prompt.prediction,
        )

    def note_answer_cached(self) -> None:
        """Remember that decode has cached the answer too: a chat's next prompt will repeat it."""
        if self.decode and len(self.subrequest.accepted) == 1:
            self.prefix.extend(tuple(self.subrequest.accepted[0][len(self.generated) : -1]))
            self.decode.cache.add(self.prefix)

    def reach(self, stage: State) -> bool:
        """Move forward to a stage. False if the room is there already, or past it."""
        if _STAGES.index(stage) <= _STAGES.index(self.stage):
            return False
        self.stage = stage
        return True

    def accept(self, report: PromptResult | Delta, now_s: float) -> list[int]:
        """Give the listener each token once and in order, however reports repeat or overtake.

        Return the choices that the listener has ended, and that decode is still generating.
        """
        if isinstance(report, Delta):
            # Position 0 counts only in a PromptResult, so that no token precedes its prompt.
            return self._accept_delta(report, now_s) if report.position else []
        subrequest = self.subrequest
        if not subrequest.prompt_done:
            subrequest.prompt_done = self.request.answered = True
            self.request.account.prompt_tokens += len(subrequest.prompt.tokens)
            self.request.listener.on_prompt(subrequest.index, report.cached_tokens, report.scores)
        if subrequest.prompt.sampling.max_tokens == 0:
            subrequest.unfinished.clear()
            self.choices.clear()
        return [choice for first in report.firsts for choice in self._accept_delta(first, now_s)]

    def _accept_delta(self, delta: Delta, now_s: float) -> list[int]:
        subrequest, choice = self.subrequest, delta.choice
        if choice not in self.choices:
            return []
        accepted, listener = subrequest.accepted[choice], subrequest.request.listener
        if delta.position > len(accepted):
            self._early[choice, delta.position] = delta
            if self.gap_since_s is None:
                self.gap_since_s = now_s
        stopped = []
        due = delta if delta.position == len(accepted) else None
        while due:
            accepted.append(due.token.id)
            subrequest.request.account.generated_tokens += 1
            # The first token comes from prefill, so only a later one shows that both workers cope.
            if due.position > len(self.generated):
                self.losses = 0
            if due.was_draft or due.rejected_drafts:
                listener.on_drafts(due.was_draft, due.rejected_drafts)
            stop = listener.on_token(subrequest.index, choice, due.token, due.finish)
            if stop or due.finish:
                self.choices.remove(choice)
                subrequest.unfinished.remove(choice)
                self._early = {key: each for key, each in self._early.items() if key[0] != choice}
                stopped = [] if due.finish else [choice]
            due = self._early.pop((choice, len(accepted)), None) if self._early else None
        if not self._early:
            self.gap_since_s = None
        return stopped


@dataclass(frozen=True, slots=True)
class RoomEvent:
    """A room has been made (`queued`), has reached a stage, or has closed."""

    room: Room
    state: State | Literal["retried", "rerouted"]
    reason: str | None = None
