"""The CPU backend: packed weights, fp32 activations, fp16 KV, and the same bits in any batch."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from kvrelay.kernels.chunks import Chunks, Weight, WeightType
from kvrelay.kernels.cpu import _cpu, matrices
from kvrelay.kernels.cpu.cores import slot_of
from kvrelay.kernels.cpu.shared_weights import SharedWeights
from kvrelay.kernels.host_sampler import HostSampler
from kvrelay.kernels.ops import (
    DeltaWeights,
    FixedPoint,
    Floats,
    Mixture,
    Placement,
    Reduce,
    StatePlacement,
)
from kvrelay.kernels.pages import Arena
from kvrelay.kv.layout import KvCache

MAX_HEAD_DIM = _cpu.MAX_HEAD_DIM


def instruction_sets() -> list[str]:
    """Those that this machine runs, fastest first."""
    return _cpu.instruction_sets()


class NativeBackend:
    """Implements `Backend`. Arrays are numpy's, which cross into C++ far faster than tensors."""

    def __init__(
        self,
        threads: int = 1,
        instruction_set: str | None = None,
        fixed_point: FixedPoint | None = None,
    ) -> None:
        """With `fixed_point`, weights and products are integers. int16 takes only bf16 weights."""
        self.device = torch.device("cpu")
        self.kv_dtype = torch.float16
        self.threads = threads
        self.asynchronous = False
        self.instruction_set = instruction_set or instruction_sets()[0]
        self.fixed_point = fixed_point
        self.fp8_activations = False
        self.shared: SharedWeights | None = None
        """Where `pack` puts the weights, or finds them, if not in this process's own memory."""
        self._weights = Arena()
        self._activations = Arena()
        self._queue = queue = _cpu.Queue(self.instruction_set)
        self.embed = queue.embed
        self.linear = queue.linear
        self.add_rms_norm = queue.add_rms_norm
        self.scale = queue.scale
        self.silu_mul = queue.silu_mul
        self.gelu_mul = queue.gelu_mul
        self.rotate_and_store = queue.rotate_and_store
        self.attend = queue.attend
        self.keep_rows = queue.keep_rows
        self.add_gated = queue.add_gated
        self.split_gates = queue.split_gates
        self.sigmoid_mul = queue.sigmoid_mul

    @property
    def description(self) -> str:
        plural = "s" if self.threads > 1 else ""
        kernels = f"native {self.fixed_point} kernels" if self.fixed_point else "native kernels"
        return f"{kernels}, {self.instruction_set}, {self.threads} thread{plural}"

    def share_cores(self, cores: int) -> None:
        """Use fewer than `threads` while other workers on this host need their part of `cores`."""
        if slot := slot_of(os.getpid()):
            self._queue.share_cores(*slot, cores)

    def share_weights(self, identity: str, planned: Iterable[Chunks]) -> SharedWeights:
        """Keep these matrices in one copy with the backends of the same `identity`."""
        sizes = [self.packed_bytes(each.outputs, each.inputs, each.type) for each in planned]
        self.shared = SharedWeights(f"{identity} {self.fixed_point}", sizes)
        return self.shared

    def weight_bytes(self, dtype: torch.dtype) -> float:
        return {"int16": 1.5, "int8": 1, None: dtype.itemsize}[self.fixed_point]

    def packed_bytes(self, outputs: int, inputs: int, kind: WeightType) -> int:
        return matrices.layout_of(outputs, inputs, kind, self.fixed_point).bytes()

    def pack(self, weight: Weight | Chunks, bias: torch.Tensor | None) -> _cpu.Matrix:
        matrix = Chunks.of(weight)
        layout = matrices.layout_of(matrix.outputs, matrix.inputs, matrix.type, self.fixed_point)
        memory = (self.shared or self._weights).take(layout.bytes())
        if not (self.shared and self.shared.complete):
            matrices.fill(layout, memory, matrix)
        biases = None if bias is None else bias.float().contiguous().numpy()
        return _cpu.Matrix(layout, biases, memory)

    def join(self, first: _cpu.Matrix, others: Sequence[_cpu.Matrix]) -> _cpu.Matrix:
        return first.join(list(others))

    def upload(self, values: Floats) -> Floats:
        return values.copy()

    def empty(self, rows: int, width: int) -> Floats:
        return self._activations.take(4 * rows * width).view(np.float32).reshape(rows, width)

    def download(self, x: Floats) -> Floats:
        return x

    def page(self, cache: KvCache, placement: Placement) -> _cpu.Paging:
        halves = cache.tensor.numpy().view(np.uint16)
        return _cpu.Paging(halves, placement.tables, placement.sequences, placement.positions)

    def page_states(self, cache: KvCache, placement: StatePlacement) -> _cpu.States:
        state = cache.layout.state
        assert state
        floats = cache.floats.numpy(), state.span_floats, state.layer_floats
        sizes = len(state.heads), state.values, state.key_dim, state.value_dim, state.taps
        return _cpu.States(*floats, state.layers, *sizes, *placement)

    def delta_net(
        self,
        qkvz: Floats,
        rates: Floats,
        weights: DeltaWeights[Floats],
        states: _cpu.States,
        layer: int,
        convolved: Floats,
        out: Floats,
    ) -> None:
        self._queue.delta_net(qkvz, rates, *weights, states, layer, out)

    def sampler(self, vocab_size: int, max_rows: int, max_seqs: int) -> HostSampler:
        return HostSampler(self, vocab_size, max_rows)

    def survives(self, error: Exception) -> bool:
        return True

    @contextmanager
    def queue(self) -> Iterator[None]:
        try:
            yield
            self._queue.run(self.threads)
        finally:
            self._queue.clear()

    def mix_experts(
        self,
        x: Floats,
        scores: Floats,
        gate_up: _cpu.Matrix,
        down: _cpu.Matrix,
        mixture: Mixture,
        workspace: Floats,
        out: Floats,
    ) -> None:
        held, limit = mixture.held, mixture.limit or 0
        native = _cpu.Mixture(mixture.chosen, mixture.normalized, held.start, len(held), limit)
        self._queue.mix_experts(x, scores, gate_up, down, native, workspace, out)

    def reduce(self, x: Floats, across_ranks: Reduce) -> None:
        self._queue.run(self.threads)
        self._queue.clear()
        across_ranks(torch.from_numpy(x))
