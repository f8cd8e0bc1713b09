"""Simulated time: a queue of calls, run in order."""

from heapq import heappop, heappush


class Timeline:
    def __init__(self):
        self.now_s = 0.0
        self.scheduled = 0
        self._queue = []

    def after(self, delay_s, call, *args):
        self.scheduled += 1
        heappush(self._queue, (self.now_s + delay_s, self.scheduled, call, args))

    def run_for(self, duration_s):
        queue, end_s = self._queue, self.now_s + duration_s
        while queue and queue[0][0] <= end_s:
            self.now_s, _, call, args = heappop(queue)
            call(*args)
        self.now_s = end_s
