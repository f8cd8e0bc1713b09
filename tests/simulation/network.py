"""The control path. It always reorders; in a storm it also drops, repeats and delays."""

LATENCY_S = 0.02
LONGEST_DELAY_S = 2.5


class Network:
    def __init__(self, world):
        self._world = world
        self._timeline = world.timeline
        self._noise = world.scenario.noise
        self._random = world.rng.random
        self._heals_s = {}
        self.routes = {}
        """Each live process: a worker by its address, and a frontend by its id."""

    def partition(self, one, other, duration_s):
        for pair in (one.host, other.host), (other.host, one.host):
            self._heals_s[pair] = max(self._heals_s.get(pair, 0), self._timeline.now_s + duration_s)

    def cut_for_s(self, one, other):
        """How much longer two processes cannot reach each other. 0 if they can."""
        if not self._heals_s:
            return 0
        return max(0, self._heals_s.get((one.host, other.host), 0) - self._timeline.now_s)

    def send(self, sender, to, message):
        noise, random, delay_s = self._noise, self._random, 0.0
        if self._timeline.now_s < noise.until_s:
            if random() < noise.drop:
                self._world.tally["messages dropped"] += 1
                return
            if random() < noise.repeat:
                self._world.tally["messages repeated"] += 1
                self._timeline.after(self._long_delay_s(), self._arrive, sender, to, message)
            if random() < noise.delay:
                self._world.tally["messages delayed"] += 1
                delay_s = self._long_delay_s()
        self._timeline.after(delay_s + random() * LATENCY_S, self._arrive, sender, to, message)

    def _long_delay_s(self):
        return self._random() ** 3 * LONGEST_DELAY_S

    def _arrive(self, sender, to, message):
        recipient = self.routes.get(to.address or to.id)
        if recipient is None or to.id not in ("", recipient.id):
            return
        cut_s = self.cut_for_s(sender, recipient)
        if not cut_s:
            recipient.handle(recipient.on_message, sender.peer, message)
        elif self._random() < 0.5:  # TCP delivers some of it once the partition heals.
            delay_s = cut_s + self._random() * LATENCY_S
            self._timeline.after(delay_s, self._arrive, sender, to, message)
