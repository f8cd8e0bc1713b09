"""Loading through the host's one copy of the packed weights: use it if it exists, or make it."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from kvrelay.kernels.ops import AnyBackend
from kvrelay.loading.backends import is_native
from kvrelay.loading.weights import Weights
from kvrelay.models.decoder import PACKING_VERSION
from kvrelay.runtime.settings import EngineSettings

log = logging.getLogger(__name__)


class Sharing:
    """It does nothing with --private-weights, or for any backend but the native one."""

    def __init__(self, settings: EngineSettings, backend: AnyBackend, weights: Weights) -> None:
        self._weights = weights
        self._native = None
        self.found = False
        """Whether the weights need no more memory."""
        if is_native(settings) and not settings.private_weights:
            from kvrelay.kernels.cpu.backend import NativeBackend

            assert isinstance(backend, NativeBackend)
            self._native = backend
            shapes = [shape for shape in weights.own_shapes.values() if len(shape) == 2]
            identity = f"{PACKING_VERSION} {weights.identity}"
            self.found = backend.share_weights(identity, shapes, weights.dtype).complete

    @contextmanager
    def packing(self) -> Iterator[None]:
        """This may wait for another worker, so no rank may wait for its team within it."""
        with ExitStack() as stack:
            shared = self._native.shared if self._native else None
            try:
                if shared:
                    stack.enter_context(shared.opened())
            except OSError as error:
                log.warning("this worker keeps its own copy of the weights (%s)", error)
                assert self._native
                shared = self._native.shared = None
            if shared and shared.complete:
                log.info("Using the weights that another worker on this host has packed")
                self._weights.skip_matrices(digest=shared.note)
            yield
            if shared and not shared.complete:
                shared.publish(note=self._weights.digest())
