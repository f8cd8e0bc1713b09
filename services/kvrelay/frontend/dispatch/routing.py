"""Which workers a room is given: by what they have cached, and by what they have queued. Pure."""

from dataclasses import dataclass
from typing import Literal

from kvrelay.frontend.dispatch.prompt import Home
from kvrelay.frontend.dispatch.roster import Roster, Worker
from kvrelay.kv.pool import fits
from kvrelay.kv.prefix import Prefix
from kvrelay.protocol.messages import ROLES, RoleName, Shortcut

MISS_WEIGHT = 8
"""A token to compute counts as this many queued ones. It also delays every prompt behind it, and
evicts what another could have reused."""
DECODE_SKEW, DECODE_SLACK = 1.25, 2
"""A decode worker's cache counts up to this many times the least load, plus this many choices."""
SHORT_PIECE_TOKENS = 512
"""Decode itself computes a session's piece that adds at most this, or as much as it holds."""
NEARBY_TOKENS = 2048
"""A prefill worker on decode's node is preferred until it costs this much more."""

Path = Literal["prefill", "shortcut", "alone"]
"""Through the prefill pool; past it, to save a handoff; or past it, as it cannot take the room."""


@dataclass(frozen=True, slots=True)
class Requirements:
    """What a room asks of its workers."""

    known_tokens: int
    max_new_tokens: int
    choices: int
    resumed: bool = False
    fingerprint: str | None = None
    avoid: frozenset[str] = frozenset()
    home: Home | None = None
    prefer: frozenset[str] = frozenset()
    """Where the request's other lost rooms went. If it kills workers, it kills only these."""
    prefix: Prefix | None = None
    scoring: bool = False
    """Then every token is computed, cached or not."""
    may_shortcut: bool = True

    @property
    def roles(self) -> tuple[RoleName, ...]:
        return ROLES if self.max_new_tokens > 1 else ("prefill",)

    def fits(self, worker: Worker) -> bool:
        return fits(worker.info, self.known_tokens, self.max_new_tokens, self.choices)

    def preference(self, worker: Worker) -> tuple[bool, bool, bool]:
        """What counts before cache and load. Lower is better."""
        at_home = self.home is not None and worker.id in (self.home.prefill, self.home.decode)
        return worker.id in self.avoid, worker.id not in self.prefer, not at_home

    def uncached(self, worker: Worker) -> int:
        """The tokens that a worker would probably have to compute. The last is always one."""
        if self.prefix is None or self.scoring:
            return self.known_tokens
        size = worker.info.block_size
        reusable = (self.known_tokens - 1) // size * size
        return self.known_tokens - min(reusable, worker.cache.cached_tokens(self.prefix))

    def hit(self, worker: Worker) -> int:
        """The cached tokens that are worth going there for.

        A common prefix is not. It would draw all of a light load to one worker, and leave the other
        caches empty.
        """
        if self.prefix and worker.cache.is_common(self.prefix):
            return 0
        return self.known_tokens - self.uncached(worker)

    def cost(self, worker: Worker) -> int:
        """Of computing the prompt there, in queued tokens."""
        return worker.queued_tokens + MISS_WEIGHT * (self.known_tokens - self.hit(worker))


@dataclass(frozen=True, slots=True)
class Route:
    prefill: Worker | None = None
    decode: Worker | None = None
    shortcut: Shortcut | None = None

    @property
    def path(self) -> Path:
        return "prefill" if self.prefill else "shortcut" if self.shortcut else "alone"


def roles_for(roster: Roster, needs: Requirements) -> tuple[RoleName, ...]:
    """The pools that must have a place for a room."""
    return ("decode",) if roster.does_without_prefill(needs.fingerprint) else needs.roles


def choose(roster: Roster, needs: Requirements) -> Route | None:
    """The best workers that can take a room now."""
    if roster.does_without_prefill(needs.fingerprint):
        # An older worker states no budget, and cannot fork a prompt of its own.
        able = [w for w in _candidates(roster, "decode", needs) if w.status.load.step_prompt_tokens]
        decodes = _sort_decodes(able, needs, computing=True)
        return Route(decode=decodes[0]) if decodes else None
    decodes = _sort_decodes(_candidates(roster, "decode", needs), needs, computing=False)
    if decodes and (shortcut := _piece_at_home(decodes[0], needs)):
        return Route(decode=decodes[0], shortcut=shortcut)
    pool = roster.pool("prefill")
    if needs.resumed and pool and not any(map(needs.fits, pool)):
        # The answer has outgrown the prefill pool, so decode recomputes it.
        return Route(decode=decodes[0]) if decodes else None
    prefills = sorted(
        _candidates(roster, "prefill", needs),
        key=lambda w: (*needs.preference(w), needs.cost(w), w.last_chosen),
    )
    if "decode" not in needs.roles:
        return Route(prefills[0]) if prefills else None
    for decode in decodes:
        if alike := [w for w in prefills if w.pairs_with(decode)]:
            if roster.disaggregate == "auto" and (shortcut := _in_one_step(decode, needs)):
                return Route(decode=decode, shortcut=shortcut)
            return Route(_nearest(alike, decode, needs), decode)
    return None


def assign(roster: Roster, route: Route, needs: Requirements, room: int, now_s: float) -> None:
    """Charge a room to its workers, and note that they will have its prompt."""
    for worker in filter(None, (route.prefill, route.decode)):
        roster.note_chosen(worker)
        worker.confirmed_s[room] = now_s
        if worker is route.decode:
            worker.choices.charge(room, needs.choices)
        if worker is (route.prefill or route.decode):
            worker.prompt_tokens.charge(room, needs.uncached(worker))
        if needs.prefix:
            worker.cache.add(needs.prefix)


def _candidates(roster: Roster, role: RoleName, needs: Requirements) -> list[Worker]:
    return [
        worker
        for worker in roster.pool(role)
        if worker.available
        and needs.fingerprint in (None, worker.info.fingerprint)
        and needs.fits(worker)
    ]


def _sort_decodes(decodes: list[Worker], needs: Requirements, *, computing: bool) -> list[Worker]:
    if len(decodes) < 2:
        return decodes
    bound = DECODE_SKEW * min(worker.streams for worker in decodes) + DECODE_SLACK

    def key(worker: Worker) -> tuple[int, ...]:
        cost = needs.cost(worker) if computing else -needs.hit(worker)
        crowded = worker.streams > bound
        return (
            *needs.preference(worker),
            crowded,
            0 if crowded else cost,
            worker.streams,
            worker.last_chosen,
        )

    return sorted(decodes, key=key)


def _piece_at_home(decode: Worker, needs: Requirements) -> Shortcut | None:
    home = needs.home
    if not (home and home.decode == decode.id and needs.choices == 1 and needs.may_shortcut):
        return None
    added = needs.known_tokens - home.decode_tokens
    if added > max(SHORT_PIECE_TOKENS, home.decode_tokens):
        return None
    return Shortcut(max(SHORT_PIECE_TOKENS, added) + decode.info.block_size, at_once=False)


def _in_one_step(decode: Worker, needs: Requirements) -> Shortcut | None:
    load = decode.status.load
    short = decode.queued_tokens + needs.uncached(decode) <= load.step_prompt_tokens
    seated = decode.streams + needs.choices <= load.max_running
    if needs.may_shortcut and short and seated:
        return Shortcut(load.step_prompt_tokens, at_once=True)
    return None


def _nearest(prefills: list[Worker], decode: Worker, needs: Requirements) -> Worker:
    """The first, unless one that is nearly as good spares the blocks a trip between nodes."""
    best = prefills[0]
    for prefill in prefills if decode.info.node else ():
        near = prefill.info.node == decode.info.node and needs.preference(
            prefill
        ) == needs.preference(best)
        if near and needs.cost(prefill) <= needs.cost(best) + NEARBY_TOKENS:
            return prefill
    return best
