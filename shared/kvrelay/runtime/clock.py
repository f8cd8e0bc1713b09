"""The time by which peers are judged."""

import math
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
        self._latest_s = math.inf

    def beat(self) -> float:
        """The time of a heartbeat. If the next is late, the clock waits for it.

        A process that is too busy to ping its peers, or to read them, has not found them silent.
        """
        now_s = self.now_s()
        self._latest_s = now_s + 2 * HEARTBEAT_S
        return now_s

    def now_s(self) -> float:
        read_s = time.monotonic()
        self._now_s += min(read_s - self._read_s, 2 * HEARTBEAT_S)
        self._now_s, self._read_s = min(self._now_s, self._latest_s), read_s
        return self._now_s
