"""Runs in which requests are conversations, so that decode returns answers' blocks to prefill.

A turn's prompt is the turn before, its answer and a little more. Most come the moment that the
answer ends, and faults come just after, while the return is on its way.
"""

from dataclasses import replace

from msgspec.structs import replace as replace_struct

from kvrelay.protocol.capabilities import RETURNS
from kvrelay.worker.pacing import LEAST_BYTES
from tests.simulation.model import POISON, reference_answer
from tests.simulation.network import Network
from tests.simulation.processes import TICK_S
from tests.simulation.scenario import EVERY_CAPABILITY, UNLIMITED, Fault, Request
from tests.simulation.violation import Violation
from tests.simulation.world import World

LONGEST = 48
"""Tokens of a conversation."""
_STORM = ("kill", "freeze", "partition") * 2 + ("drain", "stall")
_FAULTS = {"drains": ("drain",), "storm": (*_STORM, "reset", "cut", "cut")}


def simulate_turns(seed):
    return Conversations(seed).run()


class Conversations(World):
    def __init__(self, seed):
        super().__init__(seed)
        rng, scenario = self.rng, self.scenario
        scenario.faults, self._faults_end_s = [], 0.0
        scenario.requests = scenario.requests[:3]
        scenario.capabilities["prefill"] = scenario.capabilities["prefill"] or [None]
        self._all_is_cached = roomy = scenario.weather == "calm" and rng.random() < 0.8
        """Whether nothing excuses computing a block of the turn before again."""
        if roomy:
            scenario.mixed, scenario.max_waiting, scenario.counts["frontend"] = False, UNLIMITED, 1
            scenario.limits = replace(scenario.limits, long_rope_after=None)
            # Decode saves no state that it was handed, so a shortcut may repeat a step's tokens.
            if scenario.footprint.state_blocks:
                scenario.disaggregate = "always"
        for pool in scenario.capabilities.values():
            for number in range(len(pool)):
                if not (scenario.mixed and rng.random() < 0.3):
                    pool[number] = EVERY_CAPABILITY | {RETURNS}
        for role, blocks in scenario.num_blocks.items():
            most = scenario.footprint.most_held(LONGEST, 1)
            scenario.num_blocks[role] = (
                40 * most if roomy else max(blocks, most * rng.randint(1, 2))
            )
        if scenario.stormy:
            late_write, until_s = rng.choice((0.2, 0.6)), scenario.noise.until_s + 2
            scenario.noise = replace(scenario.noise, late_write=late_write, until_s=until_s)
            self.network = Network(self)
        if not roomy:  # A slow link cuts a return into several writes.
            scenario.bytes_per_s = rng.choice((None, 4 * LEAST_BYTES, 16 * LEAST_BYTES))
            scenario.always_returns = rng.random() < 0.8

    def _submit(self, request, excused, turns_left=None, due_tokens=0):
        """`due_tokens` is how many of the first prompt's must be cached."""
        before = len(self._clients)
        super()._submit(request, excused)
        if turns_left is None:
            turns_left = self.rng.randint(1, 2) if request in self.scenario.requests else 0
        for client in self._clients[before:]:
            client.after_end = lambda c=client: self._go_on(c, excused, turns_left, due_tokens)

    def _go_on(self, client, excused, turns_left, due_tokens):
        if client.ending != "done":
            return
        if due_tokens and self._all_is_cached:
            self.tally["turns that had to be cached"] += 1
            if (cached := client.cached_tokens[0]) < due_tokens:
                raise Violation(f"request {client.id} found {cached} of {due_tokens} tokens cached")
        rng, scenario, last = self.rng, self.scenario, client.request.prompts[0]
        answer = reference_answer(last, 0, scenario.limits.long_rope_after)
        history = (*last.tokens, *(token.id for token, _ in answer))
        if not turns_left or len(history) + 4 + 12 > LONGEST:
            return
        sampling = replace_struct(
            last.sampling, max_tokens=rng.choice((1, 3, 8, 12)), score_prompt=False
        )
        prompts = tuple(
            replace(
                last, tokens=(*history, *rng.choices(range(POISON), k=count)), sampling=sampling
            )
            for count in rng.sample(range(1, 5), rng.choice((1, 1, 1, 2)))
        )
        prompts = tuple(replace(prompt, n=1) for prompt in prompts)
        leaves_after_s = rng.uniform(0, 0.1) if rng.random() < 0.15 else None
        size = scenario.footprint.block_size
        whole = last.n == 1 and client.request.stop_at is None and len(answer) > 1
        due_tokens = (len(history) - 1) // size * size * whole  # The last is never computed.
        pause_s = rng.choice((0, 0, 0, TICK_S))
        self._starts_due += 1
        turn = Request(0, prompts, leaves_after_s=leaves_after_s)
        self.timeline.after(pause_s, self._take_turn, turn, excused, turns_left - 1, due_tokens)

    def _take_turn(self, *turn):
        self._starts_due -= 1
        self._submit(*turn)
        rng, kinds = self.rng, _FAULTS.get(self.scenario.weather)
        if kinds and rng.random() < 0.5:
            fault = Fault(rng.choice(kinds), rng.uniform(0, 0.12), rng.uniform(0, 3))
            ends_s = self.timeline.now_s + fault.at_s + fault.lasts_s + TICK_S
            self._faults_end_s = max(self._faults_end_s, ends_s)
            self.timeline.after(fault.at_s, self._inject, fault)

    def _inject(self, fault):
        if fault.kind != "cut":
            super()._inject(fault)
            return
        for prefill in self.live("prefill"):
            cut = [prefill.mover.cut(decode) for decode in self.live("decode")]
            self.tally["faults: cut"] += any(cut)

    def _unrest(self):
        return "a fault goes on" if self.timeline.now_s < self._faults_end_s else super()._unrest()
