"""The time by which peers are judged."""

import time

HEARTBEAT_S = 0.2


class AwakeClock:
    """Monotonic seconds, less the spells in which this process was frozen or starved.

    A process that wakes from such a spell would otherwise find every peer silent, and give up
    work that is sound. The clock must be read at least once a heartbeat.
    """

    def __init__(self) -> None:
        self._read_s = time.monotonic()
        self._now_s = 0.0

    def now_s(self) -> float:
        read_s = time.monotonic()
        self._now_s += min(read_s - self._read_s, 2 * HEARTBEAT_S)
        self._read_s = read_s
        return self._now_s
