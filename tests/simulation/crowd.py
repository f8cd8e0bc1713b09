"""Runs in which some clients want the whole cluster, and nobody may starve.

There are no faults, so time means something. The answers are checked as in every other run.
"""

from kvrelay.frontend.dispatch.prompt import Prompt
from kvrelay.kv.footprint import Footprint
from kvrelay.protocol.sampling import Sampling
from kvrelay.runtime.tenants import Tenant
from kvrelay.scheduling.scheduler import Limits
from tests.simulation.model import POISON
from tests.simulation.network import Network
from tests.simulation.processes import TICK_S
from tests.simulation.scenario import UNLIMITED, Noise, Request
from tests.simulation.violation import Violation
from tests.simulation.world import World

STEP_S = 0.1
"""The longest that a step takes. The mean is half of it."""
PROMPTLY_S = 20 * STEP_S
"""A greedy answer takes longer, so whoever had to wait for one is late."""
LONG_ANSWER = 50


def simulate_crowd(seed):
    return Crowd(seed).run()


class Crowd(World):
    def __init__(self, seed):
        super().__init__(seed)
        rng, scenario = self.rng, self.scenario
        self._seats = rng.choice((4, 8))
        scenario.weather = "calm"
        scenario.mixed, scenario.noise, scenario.step_s = False, Noise(), STEP_S
        scenario.limits = Limits(self._seats, 16, 8)
        scenario.footprint = Footprint(2, step_tokens=16)
        scenario.num_blocks = {"prefill": 30, "decode": 1000}
        scenario.max_waiting = rng.choice((16, UNLIMITED, UNLIMITED))
        scenario.window_tokens = rng.choice((3000, UNLIMITED, UNLIMITED))
        scenario.disaggregate = rng.choice(("auto", "always", "always", "never"))
        scenario.copy_s = STEP_S / 50
        self.network = Network(self)
        scenario.tenants = Tenant("a", rng.choice((1, 3))), Tenant("b", rng.choice((1, 3)))

    def run(self):
        play = self.rng.choice((self._neighbour, self._neighbour, self._rivals, self._queue))
        if play == self._neighbour and self.rng.random() < 0.5:
            self.scenario.num_blocks["decode"] = 70
        for role in "prefill", "decode", "frontend":
            self._start(role, None)
        self.timeline.run_for(2 * TICK_S)
        self._ask("a", 1, 1, 2, 20)  # This opens the link.
        self._come_to_rest()
        play()
        self.tally[f"crowds: {play.__name__[1:]}"] += 1
        for client in self._clients:
            client.leave()
        self._come_to_rest()
        self._count()
        return +self.tally

    def _neighbour(self):
        """A small request is served at once beside a greedy one, of its own tenant or another."""
        rng = self.rng
        n, length, max_tokens = rng.choice(
            ((1, 6, LONG_ANSWER), (2 * self._seats, 8, LONG_ANSWER), (1, 40, 1))
        )
        self._ask("a", 60, n, max_tokens, length)
        self.timeline.run_for(rng.uniform(0.5, 2.5))
        neighbour = self._ask(rng.choice("ab"), 1, 1, 4, rng.choice((3, 12)))
        self.timeline.run_for(PROMPTLY_S)
        if neighbour.ending is None:
            raise Violation(f"request {neighbour.id} starves beside a greedy one")

    def _rivals(self):
        """Two tenants that both want it all get tokens by their weights, whatever they ask for.

        No answer ends meanwhile: during the next one's handoff its tenant would want nothing.
        """
        rng = self.rng
        first = self._ask("a", 12, rng.choice((2, 3)) * self._seats, LONG_ANSWER, 4)
        self.timeline.run_for(rng.uniform(0, 1))
        second = self._ask("b", 2, 2 * self._seats, LONG_ANSWER, 4)
        self.timeline.run_for(PROMPTLY_S)
        before = len(first.token_times_s), len(second.token_times_s)
        self.timeline.run_for(PROMPTLY_S)
        ours, theirs = (
            (len(client.token_times_s) - earlier) / tenant.weight
            for client, earlier, tenant in zip(
                (first, second), before, self.scenario.tenants, strict=True
            )
        )
        if not abs(ours - theirs) <= 0.1 * max(ours, theirs) > 0:
            raise Violation(f"a tenant starves: for their weights, tokens are {ours} to {theirs}")

    def _queue(self):
        """With more requests than seats, each waits before its first token and not after it."""
        clients = [self._ask("a", 1, 1, LONG_ANSWER, 12) for _ in range(self._seats + 2)]
        self._come_to_rest()
        for client in clients:
            times_s = client.token_times_s
            if max(map(float.__sub__, times_s[1:], times_s)) > TICK_S + 5 * STEP_S:
                raise Violation(f"request {client.id} paused after its answer had begun")

    def _ask(self, tenant, prompts, n, max_tokens, length):
        batch = (
            Prompt(
                tuple(self.rng.choices(range(POISON), k=length)),
                Sampling(max_tokens, seed=self.rng.getrandbits(32)),
                n,
                tenant=tenant,
            )
            for _ in range(prompts)
        )
        self._submit(Request(0, tuple(batch)), excused=())
        return self._clients[-1]
