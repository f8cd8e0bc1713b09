"""The four parts that a step goes through. They are made together, to suit each other."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kvrelay.kernels.sampling import Sampler
from kvrelay.kv.layout import KvCache
from kvrelay.models.decoder import Rows
from kvrelay.runner.batch import Batcher
from kvrelay.runner.picks import PickPlanner


class Stages(NamedTuple):
    batcher: Batcher
    forward: Callable[[Rows, KvCache, Any], Any]
    """As `Decoder.forward`."""
    planner: PickPlanner
    sampler: Sampler
