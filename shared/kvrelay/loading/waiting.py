"""A worker that replaces another waits for the GPU memory that the other held.

A KV pool cannot grow, so one that is sized a moment too early stays small for the worker's life.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

import torch

from kvrelay.loading.memory import Sizing, format_bytes
from kvrelay.runtime.errors import StartupError

log = logging.getLogger(__name__)

PATIENCE_S = 15.0
_POLL_S = 0.1
_CONTEXT_BYTES = 3 << 29
"""The most that this process and the driver are taken to hold of an otherwise empty GPU."""


def fit_when_free(fit: Callable[[int | None], Sizing], device: torch.device) -> Sizing:
    """`fit` sizes a worker as if it had this many free bytes, or with None, those that it has."""
    if device.type != "cuda":
        return fit(None)
    total_bytes = torch.cuda.mem_get_info(device)[1]
    try:
        alone = fit(total_bytes - _CONTEXT_BYTES)
    except StartupError:
        return fit(None)  # No wait would help.

    def has_enough() -> bool:
        with suppress(StartupError):
            sizing = fit(None)
            # A shorter step leaves room for more blocks, so the step is compared first.
            return (sizing.step_tokens, sizing.blocks) >= (alone.step_tokens, alone.blocks)
        return False

    def in_use() -> str:
        used_bytes = total_bytes - torch.cuda.mem_get_info(device)[0]
        return f"{format_bytes(used_bytes)} of {format_bytes(total_bytes)} on {device} is in use"

    if not has_enough():
        log.info("%s: waiting up to %g s for memory to be freed", in_use(), PATIENCE_S)
    deadline_s = time.monotonic() + PATIENCE_S
    while not has_enough():
        if time.monotonic() >= deadline_s:
            sizing = fit(None)
            log.warning(
                "taking %d KV blocks in place of %d, since %s after %g s: by another process, or "
                "by a dead worker whose pool a live one still maps. Free it and restart this "
                "worker, or lower --gpu-memory-utilization to what is left",
                *(sizing.blocks, alone.blocks, in_use(), PATIENCE_S),
            )
            return sizing
        time.sleep(_POLL_S)
    return fit(None)
