"""Chooses a room's workers. Pure.

Of the workers that are able to run it, the best have most of its prompt cached and least queued.
"""

from dataclasses import dataclass
from typing import Literal

from kvrelay.frontend.dispatch.prompt import Home
from kvrelay.frontend.dispatch.roster import Roster, Worker
from kvrelay.kv.footprint import fits
from kvrelay.kv.prefix import Prefix
from kvrelay.protocol.capabilities import LOCAL_PREFILL, RETURNS
from kvrelay.protocol.messages import ROLES, RoleName, Shortcut

MISS_WEIGHT = 8
"""An uncached token weighs as much as this many queued ones, since computing it also delays every
prompt behind it, and evicts what another could have reused."""
DECODE_SKEW, DECODE_SLACK = 1.25, 2
"""A decode worker's cache is ignored once it has over SKEW * (the fewest streams) + SLACK."""
SHORT_PIECE_TOKENS = 512
"""The decode worker that has a session's context computes its next piece, if that is no
longer than this or than the context."""
NEARBY_TOKENS = 2048
"""A prefill worker on decode's node is preferred until it costs this many more queued tokens."""

Path = Literal["prefill", "shortcut", "alone"]
"""Who computes the prompt: a prefill worker; decode, to save a handoff; or decode, because the
prefill pool cannot take the room."""


@dataclass(frozen=True, slots=True)
class Requirements:
    """What a room asks of its workers."""

    known_tokens: int
    """The prompt, and what earlier rooms generated."""
    max_new_tokens: int
    choices: int
    capabilities: frozenset[str] = frozenset()
    """What each of its workers must have."""
    resumed: bool = False
    """Whether earlier rooms generated anything."""
    fingerprint: str | None = None
    """The weights that it is bound to, if any."""
    avoid: frozenset[str] = frozenset()
    """Workers to use only if there is no other."""
    home: Home | None = None
    prefer: frozenset[str] = frozenset()
    """Where the request's other lost rooms went. If it kills workers, it kills only these."""
    prefix: Prefix | None = None
    scoring: bool = False
    """The prompt's logprobs are wanted, so every token is computed, cached or not."""
    may_shortcut: bool = True
    prefill_only: bool = False
    """Its prompt waits for a prefill worker, even while that pool is empty."""

    @property
    def roles(self) -> tuple[RoleName, ...]:
        """The pools that it normally uses. Prefill draws the first token, which may be all."""
        return ROLES if self.max_new_tokens > 1 else ("prefill",)

    def fits(self, worker: Worker) -> bool:
        return fits(worker.info, self.known_tokens, self.max_new_tokens, self.choices)

    def is_supported_by(self, worker: Worker) -> bool:
        return self.capabilities <= worker.capabilities

    def can_run_on(self, worker: Worker) -> bool:
        return self.is_supported_by(worker) and self.fits(worker)

    def preference(self, worker: Worker) -> tuple[bool, bool, bool]:
        """What counts before cache and load. Lower is better."""
        at_home = self.home is not None and worker.id in (self.home.prefill, self.home.decode)
        return worker.id in self.avoid, worker.id not in self.prefer, not at_home

    def uncached(self, worker: Worker) -> int:
        """How many tokens a worker would probably compute. It always computes the last."""
        if self.prefix is None or self.scoring:
            return self.known_tokens
        size = worker.info.block_size
        reusable = (self.known_tokens - 1) // size * size
        return self.known_tokens - min(reusable, worker.cache.cached_tokens(self.prefix))

    def useful_hit(self, worker: Worker) -> int:
        """The cached tokens that are worth going there for.

        A common prefix is not. It would draw all of a light load to one worker, and leave the other
        caches empty.
        """
        if self.prefix and worker.cache.is_common(self.prefix):
            return 0
        return self.known_tokens - self.uncached(worker)

    def cost(self, worker: Worker) -> int:
        """What it costs to compute the prompt there, in units of one queued token."""
        return worker.queued_tokens + MISS_WEIGHT * (self.known_tokens - self.useful_hit(worker))


@dataclass(frozen=True, slots=True)
class Route:
    prefill: Worker | None = None
    decode: Worker | None = None
    shortcut: Shortcut | None = None
    return_from: Worker | None = None
    """A decode worker that prefill should ask for cached blocks. It need not be `decode`."""

    @property
    def path(self) -> Path:
        return "prefill" if self.prefill else "shortcut" if self.shortcut else "alone"


def roles_for(roster: Roster, needs: Requirements) -> tuple[RoleName, ...]:
    """The pools that must have a place for a room."""
    return ("decode",) if goes_alone(roster, needs) else needs.roles


def goes_alone(roster: Roster, needs: Requirements) -> bool:
    """Whether decode computes a room's prompt for want of a prefill pool."""
    return roster.does_without_prefill(needs.fingerprint) and not needs.prefill_only


def missing_capabilities(
    roster: Roster, role: RoleName, needs: Requirements, *, alone: bool
) -> str:
    """The names of those that the most capable worker of a pool lacks, for an error message.

    Empty if it lacks none, or the pool is empty. `alone` is for a room with no prefill worker.
    """
    wanted = needs.capabilities | {LOCAL_PREFILL} if alone else needs.capabilities
    lacking = (wanted - worker.capabilities for worker in roster.pool(role))
    return ", ".join(sorted(min(lacking, key=len, default=())))


def choose(roster: Roster, needs: Requirements) -> Route | None:
    """The best workers that can take a room now."""
    if goes_alone(roster, needs):
        able = list(filter(_computes_prompts, _candidates(roster, "decode", needs)))
        decodes = _sort_decodes(able, needs, computing=True)
        return Route(decode=decodes[0]) if decodes else None
    decodes = _sort_decodes(_candidates(roster, "decode", needs), needs, computing=False)
    if decodes and (shortcut := _piece_at_home(decodes[0], needs)):
        return Route(decode=decodes[0], shortcut=shortcut)
    pool = roster.pool("prefill")
    if needs.resumed and pool and not any(map(needs.can_run_on, pool)):
        # No prefill worker can take it, as when the answer has outgrown them. Decode recomputes it.
        decode = next(filter(_computes_prompts, decodes), None)
        return Route(decode=decode) if decode else None
    prefills = sorted(
        _candidates(roster, "prefill", needs),
        key=lambda w: (*needs.preference(w), needs.cost(w), w.last_chosen),
    )
    if "decode" not in needs.roles:
        return _through(prefills[0], None, roster, needs) if prefills else None
    for decode in decodes:
        if partners := [w for w in prefills if w.pairs_with(decode)]:
            prefill = _nearest(partners, decode, needs)
            if roster.disaggregate == "auto" and (
                shortcut := _in_one_step(decode, needs) or _next_turn(decode, prefill, needs)
            ):
                return Route(decode=decode, shortcut=shortcut)
            return _through(prefill, decode, roster, needs)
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
            if route.shortcut:
                worker.shortcuts.add(needs.prefix)


def _candidates(roster: Roster, role: RoleName, needs: Requirements) -> list[Worker]:
    return [
        worker
        for worker in roster.pool(role)
        if worker.available
        and needs.fingerprint in (None, worker.info.fingerprint)
        and needs.can_run_on(worker)
    ]


def _computes_prompts(decode: Worker) -> bool:
    return LOCAL_PREFILL in decode.capabilities


def _sort_decodes(decodes: list[Worker], needs: Requirements, *, computing: bool) -> list[Worker]:
    """Best first. With `computing`, the worker will also compute the prompt."""
    if len(decodes) < 2:
        return decodes
    bound = DECODE_SKEW * min(worker.streams for worker in decodes) + DECODE_SLACK

    def key(worker: Worker) -> tuple[int, ...]:
        cost = needs.cost(worker) if computing else -needs.useful_hit(worker)
        crowded = worker.streams > bound
        return (
            *needs.preference(worker),
            crowded,
            0 if crowded else cost,
            worker.streams,
            worker.last_chosen,
        )

    return sorted(decodes, key=key)


def _through(prefill: Worker, decode: Worker | None, roster: Roster, needs: Requirements) -> Route:
    """The route by this prefill worker, and a decode worker that may have what that one lacks."""
    prefix = needs.prefix
    if prefix is None or needs.scoring or RETURNS not in prefill.capabilities:
        return Route(prefill, decode)
    there = needs.uncached(prefill)
    sources = [
        worker
        for worker in roster.pool("decode")
        if worker.available
        and RETURNS in worker.capabilities
        and worker.id not in needs.avoid
        and worker.pairs_with(prefill)
        and (needs.uncached(worker) < there or worker.cache.is_continued_by(prefix))
    ]
    source = min(sources, key=lambda w: (needs.uncached(w), w is not decode), default=None)
    return Route(prefill, decode, return_from=source)


def _piece_at_home(decode: Worker, needs: Requirements) -> Shortcut | None:
    """A shortcut for a session's short piece, if this worker has the session's context."""
    home = needs.home
    if not (home and home.decode == decode.id and needs.choices == 1 and needs.may_shortcut):
        return None
    added = needs.known_tokens - home.decode_tokens
    if added > max(SHORT_PIECE_TOKENS, home.decode_tokens) or not _computes_prompts(decode):
        return None
    return Shortcut(max(SHORT_PIECE_TOKENS, added) + decode.info.block_size, at_once=False)


def _in_one_step(decode: Worker, needs: Requirements) -> Shortcut | None:
    """A shortcut for a prompt whose uncached part fits into this worker's next step."""
    load = decode.status.load
    short = decode.queued_tokens + needs.uncached(decode) <= load.step_prompt_tokens
    seated = decode.streams + needs.choices <= load.max_running
    if needs.may_shortcut and short and seated and _computes_prompts(decode):
        return Shortcut(load.step_prompt_tokens, at_once=True)
    return None


def _next_turn(decode: Worker, prefill: Worker, needs: Requirements) -> Shortcut | None:
    """A shortcut for a short turn after one that took a shortcut, which prefill would repeat.

    It takes several steps. So beside streams, it must save at least half of the work.
    """
    prefix = needs.prefix
    if not (prefix and needs.may_shortcut and _computes_prompts(decode)):
        return None
    if decode.shortcuts.cached_tokens(prefix) <= prefill.cache.cached_tokens(prefix):
        return None
    here, there = needs.uncached(decode), needs.uncached(prefill)
    saves = 2 * here <= there if decode.streams else here < there
    short = decode.queued_tokens + here <= SHORT_PIECE_TOKENS
    seated = decode.streams + needs.choices <= decode.status.load.max_running
    return Shortcut(SHORT_PIECE_TOKENS, at_once=False) if saves and short and seated else None


def _nearest(prefills: list[Worker], decode: Worker, needs: Requirements) -> Worker:
    """The first of `prefills`, unless one that is nearly as good is on decode's node."""
    best = prefills[0]
    for prefill in prefills if decode.info.node else ():
        near = prefill.info.node == decode.info.node
        as_wanted = needs.preference(prefill) == needs.preference(best)
        if near and as_wanted and needs.cost(prefill) <= needs.cost(best) + NEARBY_TOKENS:
            return prefill
    return best
