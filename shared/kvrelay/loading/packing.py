"""Puts each slot's weights into the backend's own form.

The native CPU backend keeps one copy of the packed matrices for all the workers of a host. The
first worker packs them, and the others only map them.
"""

import logging
import math
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from kvrelay.kernels.ops import AnyBackend
from kvrelay.loading.backends import is_native
from kvrelay.loading.weights import Weights
from kvrelay.models.table import Parameter
from kvrelay.runtime.settings import EngineSettings

if TYPE_CHECKING:
    from kvrelay.kernels.cpu.backend import NativeBackend
    from kvrelay.kernels.cpu.shared_weights import SharedWeights

log = logging.getLogger(__name__)

_LOG_INTERVAL_S = 2.0


class Packer:
    def __init__(self, settings: EngineSettings, backend: AnyBackend, weights: Weights) -> None:
        self._label = f"Loading {settings.model}"
        self._backend = backend
        self._weights = weights
        self._sharing: NativeBackend | None = None
        count = sum(math.prod(parameter.shape(weights.shard)) for parameter in weights.table)
        self.bytes_needed = int(count * backend.weight_bytes(weights.dtype))
        """The memory that `pack` will take."""
        if is_native(settings) and not settings.private_weights:
            from kvrelay.kernels.cpu import backend as cpu

            assert isinstance(backend, cpu.NativeBackend)
            self._sharing, shapes = backend, list(weights.shapes.values())
            if backend.share_weights(weights.identity, shapes, weights.dtype).complete:
                self.bytes_needed = 0

    def pack(self) -> tuple[dict[str, Any], int]:
        """Return the backend's matrices and arrays by slot, and this rank's `Weights.digest`.

        This may wait for another worker, so no rank may wait for its group meanwhile.
        """
        slots: dict[str, list[Parameter]] = defaultdict(list)
        for parameter in self._weights.table:
            slots[parameter.slot].append(parameter)
        with ExitStack() as stack:
            shared = self._open_shared(stack)
            if shared and shared.complete:
                log.info("Using the weights that another worker on this host has packed")
                packed = {slot: self._pack(own, found=True) for slot, own in slots.items()}
                return packed, shared.digest
            packed = {slot: self._pack(slots[slot], found=False) for slot in self._progress(slots)}
            if shared:
                shared.publish(self._weights.digest())
            return packed, self._weights.digest()

    def _open_shared(self, stack: ExitStack) -> "SharedWeights | None":
        if not (self._sharing and self._sharing.shared):
            return None
        try:
            stack.enter_context(self._sharing.shared.opened())
        except OSError as error:
            log.warning("this worker keeps its own copy of the weights (%s)", error)
            self._sharing.shared = None
        return self._sharing.shared

    def _pack(self, parameters: Sequence[Parameter], *, found: bool) -> Any:
        """One slot. If its matrix was `found` packed, the backend needs only a shape and a type."""
        weights = self._weights

        def fused(form: str) -> torch.Tensor:
            tensors = [weights.read(each) for each in parameters if each.form == form]
            return torch.cat(tensors) if len(tensors) > 1 else tensors[0]

        forms = {parameter.form for parameter in parameters}
        if "matrix" not in forms:
            return self._backend.upload(fused(parameters[0].form).numpy())
        shape = weights.shapes[parameters[0].slot]
        matrix = torch.empty((), dtype=weights.dtype).expand(shape) if found else fused("matrix")
        return self._backend.pack(matrix, fused("bias") if "bias" in forms else None)

    def _progress(self, slots: dict[str, list[Parameter]]) -> Iterator[str]:
        """Yield the slots. A terminal gets a bar meanwhile, and a log a line now and then."""
        sizes = {slot: sum(math.prod(each.shape()) for each in own) for slot, own in slots.items()}
        total = sum(sizes.values())
        if self._weights.shard.rank:
            yield from slots
        elif sys.stderr.isatty():
            with Progress(console=Console(stderr=True), transient=True) as bar:
                task = bar.add_task(escape(self._label), total=total)
                for slot, size in sizes.items():
                    yield slot
                    bar.advance(task, size)
        else:
            done, reported_s = 0, time.monotonic()
            for slot, size in sizes.items():
                yield slot
                done += size
                if done == total or time.monotonic() - reported_s >= _LOG_INTERVAL_S:
                    reported_s = time.monotonic()
                    log.info("%s: %d%%", self._label, 100 * done // total)
