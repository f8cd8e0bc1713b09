"""The recent sub-requests and the states that each went through, for the page. Pure."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from kvrelay.frontend.dispatch.request import RoomEvent, Subrequest

RECENT = 100
"""How many ended ones are kept. Open ones are all shown, up to as many of one request."""
TROUBLED = 50
"""How many retried or failed ones are also kept, since under load the recent ones soon pass."""
MAX_HISTORY = 64
"""The most states, and the most retries, kept of one sub-request. The oldest go first."""


@dataclass(slots=True, eq=False)
class _Row:
    started_s: float
    subrequest: Subrequest | None
    """None once it has ended, so that no prompt is kept."""
    summary: dict[str, Any] = field(default_factory=dict)
    """Filled in when the sub-request ends."""
    states: deque[tuple[str, float]] = field(default_factory=lambda: deque(maxlen=MAX_HISTORY))
    retries: deque[tuple[str, float]] = field(default_factory=lambda: deque(maxlen=MAX_HISTORY))
    """(state, seconds since the start) and (reason, seconds since the start)."""
    duration_s: float | None = None
    troubled: bool = False


class Timeline:
    def __init__(self) -> None:
        self._open: dict[Subrequest, _Row] = {}
        self._recent: deque[_Row] = deque(maxlen=RECENT)
        self._troubled: deque[_Row] = deque(maxlen=TROUBLED)

    def begin(self, subrequest: Subrequest, now_s: float) -> None:
        self._open[subrequest] = _Row(now_s, subrequest)

    def note(self, event: RoomEvent, now_s: float) -> bool:
        """True if this ends the sub-request. With several rooms, it shows its `latest`."""
        subrequest = event.room.subrequest
        row = self._open.get(subrequest)
        if row is None:
            return False
        at_s = now_s - row.started_s
        if event.state == "retried":
            row.retries.append((event.reason or "", at_s))
        if (event.state == "retried" or subrequest.outcome == "failed") and not row.troubled:
            row.troubled = True
            self._troubled.append(row)
        if subrequest.outcome:
            row.summary, row.subrequest, row.duration_s = _summary(subrequest), None, at_s
            self._recent.append(self._open.pop(subrequest))
            return True
        assert subrequest.latest
        if not row.states or row.states[-1][0] != subrequest.latest.stage:
            row.states.append((subrequest.latest.stage, at_s))
        return False

    def rows(self, now_s: float) -> list[dict[str, Any]]:
        """Open ones first, and among either kind the newest first."""
        rows = dict.fromkeys([*reversed(self._recent), *reversed(self._troubled)])
        listed: Counter[str] = Counter()
        for subrequest, row in self._open.items():
            listed[subrequest.request.id] += 1
            if listed[subrequest.request.id] <= RECENT:
                rows[row] = None
        return [
            {
                **(_summary(row.subrequest) if row.subrequest else row.summary),
                "age_s": now_s - row.started_s,
                "duration_s": now_s - row.started_s if row.duration_s is None else row.duration_s,
                "states": list(row.states),
                "retries": list(row.retries),
            }
            for row in sorted(rows, key=lambda row: (row.subrequest is None, -row.started_s))
        ]


def _summary(subrequest: Subrequest) -> dict[str, Any]:
    record = subrequest.record()
    return {
        "request": subrequest.request.id,
        "prompt_index": subrequest.index,
        "room": record.room,
        "state": record.state,
        "reason": record.reason,
        "prefill": record.prefill,
        "decode": record.decode,
        "prompt_tokens": len(subrequest.prompt.tokens),
        "generated_tokens": sum(map(len, subrequest.accepted)),
    }
