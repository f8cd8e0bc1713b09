"""Puts each slot's weights into the backend's own form.

The native CPU backend keeps one copy of the packed matrices for all the workers of a host. The
first worker packs them, and the others only map them.
"""

import logging
import math
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from kvrelay.kernels.ops import AnyBackend
from kvrelay.kernels.quantized import Format
from kvrelay.loading.backends import is_native
from kvrelay.loading.fusing import fuse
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
        self._slots: dict[str, list[Parameter]] = defaultdict(list)
        for parameter in weights.table:
            self._slots[parameter.slot].append(parameter)
        self._matrices = {slot: fuse(weights, own) for slot, own in self._slots.items()}
        matrices = [matrix for own in self._matrices.values() for matrix in own]
        self.bytes_needed = sum(
            each.type.bytes(each.outputs, each.inputs)
            if isinstance(each.type, Format)
            else int(each.outputs * each.inputs * backend.weight_bytes(each.type))
            for each in matrices
        )
        """The memory that `pack` will take."""
        if is_native(settings) and not settings.private_weights:
            from kvrelay.kernels.cpu import backend as cpu

            assert isinstance(backend, cpu.NativeBackend)
            self._sharing = backend
            if backend.share_weights(weights.identity, matrices).complete:
                self.bytes_needed = 0

    def pack(self) -> tuple[dict[str, Any], int]:
        """Return the backend's matrices and arrays by slot, and this rank's `Weights.digest`.

        This may wait for another worker, so no rank may wait for its group meanwhile.
        """
        with ExitStack() as stack:
            shared = self._open_shared(stack)
            if shared and shared.complete:
                log.info("Using the weights that another worker on this host has packed")
                return {slot: self._pack(slot) for slot in self._slots}, shared.digest
            packed = {}
            for slot in self._progress(self._slots):
                packed[slot] = self._pack(slot)
                self._weights.hash(self._slots[slot])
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

    def _pack(self, slot: str) -> Any:
        parameters, matrices = self._slots[slot], self._matrices[slot]
        vectors = [self._weights.read(each) for each in parameters if each.form != "matrix"]
        if not matrices:
            return self._backend.upload(torch.cat(vectors).numpy())
        sizes = [matrix.outputs for matrix in matrices]
        biases = torch.split(torch.cat(vectors), sizes) if vectors else [None] * len(sizes)
        first, *others = map(self._backend.pack, matrices, biases)
        return self._backend.join(first, others) if others else first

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
