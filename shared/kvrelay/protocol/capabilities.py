"""What a worker can do beyond plain generation, by name.

A worker drops the fields of a message that it does not know, and would answer as if they had not
been sent. So each worker lists its capabilities, and a room goes only to workers that have those
it needs. A name that a frontend does not know is kept, and never asked for.
"""

from kvrelay.protocol.messages import RoleName, Status
from kvrelay.protocol.sampling import CAPABILITY_FIELDS, Sampling

LOCAL_PREFILL = "local_prefill"
"""A decode worker computes a prompt itself, and forks it into its choices."""
GRAMMAR = "grammar"
"""The worker follows `Sampling.grammar`. With some tokenizers it cannot."""
DRAIN = "drain"
"""The worker obeys `Drain`."""
RETURNS = "returns"
"""A prefill worker asks for cached blocks, and a decode worker returns them."""

_DEFAULTS = Sampling(max_tokens=0)


def offered_by(role: RoleName) -> frozenset[str]:
    """All that a worker of this release can do, if its model allows."""
    own = [LOCAL_PREFILL] if role == "decode" else []
    return frozenset([*CAPABILITY_FIELDS, DRAIN, RETURNS, *own])


def needed_for(sampling: Sampling) -> frozenset[str]:
    """What every worker of a room must have."""
    return frozenset(
        name for name in CAPABILITY_FIELDS if getattr(sampling, name) != getattr(_DEFAULTS, name)
    )


def of_worker(status: Status) -> frozenset[str]:
    """What a worker lists or, if it is too old to list any, what such workers can do."""
    if status.info.capabilities is not None:
        return status.info.capabilities
    # This must never grow. Decode learnt to fork a prompt when it began to state that budget.
    local_prefill = status.info.role == "decode" and status.load.step_prompt_tokens
    return frozenset([GRAMMAR, LOCAL_PREFILL] if local_prefill else [GRAMMAR])
