"""What a seed decides before the run: the cluster, the requests and the faults."""

from dataclasses import dataclass, replace

from msgspec import structs

from kvrelay.frontend.dispatch.prompt import Prompt
from kvrelay.kv.footprint import Footprint
from kvrelay.protocol.capabilities import GRAMMAR, LOCAL_PREFILL
from kvrelay.protocol.sampling import Sampling
from kvrelay.runtime.tenants import Tenant
from kvrelay.scheduling.scheduler import Limits
from tests.simulation.drafts import predict
from tests.simulation.model import POISON, VOCAB_SIZE, reference_answer

UNLIMITED = 1_000_000

EVERY_CAPABILITY = frozenset({GRAMMAR, LOCAL_PREFILL})
_CAPABLE = (EVERY_CAPABILITY, None)
"""What a worker lists. One of the last release lists nothing, and can do all of it."""
_LIMITED = (frozenset({GRAMMAR}), frozenset({LOCAL_PREFILL}), frozenset())

_FAULTS = ("kill",) * 4 + ("freeze", "partition") * 3 + ("drain", "stall")
_FAULTS_BY_WEATHER = {
    "calm": (),
    "drains": ("drain",),
    # Attempts are unlimited, so no fault may reach a client.
    "storm": (*_FAULTS, "reset"),
    "storm with few attempts": _FAULTS,
}


@dataclass(frozen=True)
class Request:
    at_s: float
    prompts: tuple[Prompt, ...]
    stop_at: int | None = None
    """The listener ends a choice at this token, as it would at a stop string."""
    leaves_after_s: float | None = None
    has_home: bool = False
    """It names workers, as a session's piece does."""


@dataclass(frozen=True)
class Fault:
    kind: str
    at_s: float
    lasts_s: float


@dataclass(frozen=True)
class Noise:
    """The chance of each mishap, for one message or write."""

    drop: float = 0.0
    repeat: float = 0.0
    delay: float = 0.0
    late_write: float = 0.0
    until_s: float = 0.0


class Scenario:
    def __init__(self, rng):
        self.weather = rng.choices(list(_FAULTS_BY_WEATHER), (2, 2, 5, 2))[0]
        self.stormy = self.weather.startswith("storm")
        self.counts = {
            "prefill": rng.choice((1, 1, 1, 2, 2, 3)),
            "decode": rng.choice((1, 1, 1, 2, 2, 3)),
            "frontend": rng.choice((1, 1, 1, 2)),
        }
        self.disaggregate = rng.choice(("auto", "auto", "always"))
        if self.disaggregate == "auto" and rng.random() < 0.15:
            self.counts["prefill"] = 0
        self.mixed = rng.random() < 0.3
        """Whether some workers may lack a capability. The first of each pool never does."""
        self.capabilities = {
            role: [
                rng.choice(_LIMITED if self.mixed and number else _CAPABLE)
                for number in range(self.counts[role])
            ]
            for role in ("prefill", "decode")
        }
        size, step_tokens = rng.choice((1, 2, 2, 3, 4)), rng.choice((2, 4, 8, 32))
        windows = [rng.randint(1, 6) for _ in range(rng.choice((0, 0, 0, 1, 2)))]
        state_blocks = rng.choice((0, 0, 0, 1, 2))
        if windows and rng.random() < 0.6:  # Only with small steps does a prompt outrun its blocks.
            size, step_tokens = 1, 2
        self.footprint = Footprint(size, (None, *windows), state_blocks, step_tokens)
        self.num_blocks = {
            role: self.footprint.most_held(rng.randint(*tokens) // size * size + 1, forks)
            for role, tokens, forks in (("prefill", (8, 28), 0), ("decode", (12, 36), 1))
        }
        self.num_blocks["decode"] += rng.choice((0, 4)) * state_blocks
        long_rope_after = rng.randint(2, 16) if rng.random() < 0.15 else None
        seqs, prompt_tokens = rng.choice((1, 2, 4, 8)), rng.randint(2, step_tokens)
        drafts = rng.choice(("off", "lookup", "lookup", "model"))
        self.limits = Limits(seqs, step_tokens, prompt_tokens, long_rope_after, seqs == 2, drafts)
        self.step_s = rng.choice((0.005, 0.02, 0.05))
        self.max_attempts = UNLIMITED if self.weather == "storm" else rng.randint(1, 3)
        self.max_waiting = rng.choice((2, UNLIMITED, UNLIMITED, UNLIMITED))

        self.tenants = tuple(
            Tenant(name, rng.choice((1, 1, 3))) for name in "abc"[: rng.randint(1, 3)]
        )
        self.window_tokens = rng.choice((1, 600, UNLIMITED))

        self._stems = [_tokens(rng, 12) for _ in range(2)]
        span_s = rng.choice((0.1, 0.5, 1.5))
        self.requests = [self._request(rng, span_s) for _ in range(rng.randint(1, 5))]
        kinds = _FAULTS_BY_WEATHER[self.weather]
        self.faults = [self._fault(rng, kinds) for _ in range(rng.randint(1, 3) if kinds else 0)]
        self.noise = Noise()
        if self.stormy:
            chances = (rng.choice((0, 0.03, 0.15)) for _ in range(3))
            self.noise = Noise(*chances, rng.choice((0, 0.2, 0.6)), span_s + rng.uniform(0.3, 1.5))

        self.always_returns = False
        self.bytes_per_s = None
        """The rate that movers report."""
        self.host_blocks = dict.fromkeys(self.num_blocks, 0)
        self.copy_s = rng.choice((0.001, 0.02, 0.06))
        """The longest that a copy to or from the host tier takes for one of its blocks."""
        if rng.random() < 0.35:
            for role, blocks in self.num_blocks.items():
                self.host_blocks[role] = rng.choice((0, 2, blocks // 2, 3 * blocks, 3 * blocks))
            self.repeat_requests(rng, 1)

    def repeat_requests(self, rng, count):
        """Some come again when others may have evicted their blocks, and some twice at once."""
        for request in rng.choices(self.requests, k=count):
            at_s = request.at_s + rng.uniform(0, rng.choice((0.2, 1.5)))
            for _ in range(rng.choice((1, 1, 2))):
                leaves_after_s = rng.uniform(0, 0.05) if rng.random() < 0.25 else None
                self.requests.append(replace(request, at_s=at_s, leaves_after_s=leaves_after_s))

    def _request(self, rng, span_s):
        owner = {"tenant": rng.choice(self.tenants).name, "priority": rng.choice((0, 0, 0, -1, 1))}
        prompts = (self._prompt(rng) for _ in range(rng.choice((1, 1, 1, 2, 3))))
        return Request(
            at_s=rng.uniform(0, span_s),
            prompts=tuple(replace(prompt, **owner) for prompt in prompts),
            stop_at=rng.randrange(POISON) if rng.random() < 0.25 else None,
            leaves_after_s=rng.uniform(0, 0.4) if rng.random() < 0.2 else None,
            has_home=rng.random() < 0.15,
        )

    def _prompt(self, rng):
        """A prompt that fits, often only just."""
        while True:
            stem = rng.choice(self._stems)[: rng.randint(0, 12)]
            tokens = stem + _tokens(rng, rng.randint(0 if stem else 1, 4))
            if rng.random() < 0.03:
                cut = rng.randint(0, len(tokens))
                tokens = (*tokens[:cut], POISON, *tokens[cut:])
            salt, n = rng.choice((0, 0, 0, 1)), rng.choice((1, 1, 1, 2, 3))
            sampling = Sampling(
                max_tokens=rng.choice((0, 1, 2, 3, 5, 8, 12)),
                seed=rng.getrandbits(32),
                top_k=salt,
                presence_penalty=rng.choice((0, 1, 1)),  # With it, steps carry the whole answer.
                stop_token_ids=_tokens(rng, rng.choice((0, 0, 1, 3))),
                score_prompt=rng.random() < 0.15,
                grammar=rng.choice(("", "", "any")),  # It forbids no token.
            )
            if all(
                self.footprint.blocks_needed(role, len(tokens), sampling.max_tokens, n) <= blocks
                for role, blocks in self.num_blocks.items()
            ):
                return self._predicted(rng, Prompt(tokens, sampling, n, "salt" * salt))

    def _predicted(self, rng, prompt):
        """Half of the prompts come with a prediction. It goes on past a stop."""
        if rng.random() < 0.5:
            return prompt
        endless = replace(prompt, sampling=structs.replace(prompt.sampling, stop_token_ids=()))
        answer = [
            token.id for token, _ in reference_answer(endless, 0, self.limits.long_rope_after)
        ]
        return replace(prompt, prediction=predict(rng, answer, VOCAB_SIZE))

    def _fault(self, rng, kinds):
        """Faults come soon after a request, when there is something to break."""
        at_s = rng.choice(self.requests).at_s + rng.uniform(0, rng.choice((0.15, 0.6)))
        return Fault(rng.choice(kinds), at_s, rng.uniform(0, rng.choice((0.5, 2.5, 4))))


def _tokens(rng, count):
    return tuple(rng.choices(range(POISON), k=count))
