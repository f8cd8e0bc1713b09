"""What a sub-request's record says of its past: the time in each stage, and the workers it left."""

from dataclasses import dataclass, field

from kvrelay.state.records import FINAL_STATES, Departure, State

KEPT_DEPARTURES = 16


@dataclass(slots=True)
class History:
    stage_ms: dict[str, float] = field(default_factory=dict)
    """Summed over attempts. The time since the last change of stage is not in it yet."""
    left: tuple[Departure, ...] = ()
    _stage: State | None = None
    _since_s: float = 0.0

    def enter(self, state: State, now_s: float) -> None:
        if self._stage is not None:
            spent_ms = self.stage_ms.get(self._stage, 0.0) + 1000 * (now_s - self._since_s)
            self.stage_ms = self.stage_ms | {self._stage: round(spent_ms, 1)}
        self._stage, self._since_s = None if state in FINAL_STATES else state, now_s

    def leave(self, departure: Departure) -> None:
        self.left = (*self.left, departure)[-KEPT_DEPARTURES:]
