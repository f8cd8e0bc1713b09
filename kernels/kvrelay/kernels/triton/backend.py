"""The op interface on Triton kernels and cuBLAS."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from kvrelay.kernels import torch_delta_net
from kvrelay.kernels.chunks import Chunks, Weight
from kvrelay.kernels.ops import FixedPoint, Floats, Indices, Placement, Reduce, StatePlacement
from kvrelay.kernels.quantized import Quantized
from kvrelay.kernels.sampling import LEAST_DEVICE_PICKS
from kvrelay.kernels.torch_matrix import TorchMatrix
from kvrelay.kernels.triton import (
    attention,
    attention_tuning,
    experts,
    matmul,
    paging,
    product_tuning,
    rowwise,
)
from kvrelay.kernels.triton.delta_net import TritonStates, delta_net
from kvrelay.kernels.triton.fp8_products import Fp8Products
from kvrelay.kernels.triton.paging import Plan, TritonPaging
from kvrelay.kernels.triton.sampler import TritonSampler
from kvrelay.kernels.triton.stream import Stream
from kvrelay.kernels.triton.trials import tuner_for
from kvrelay.kernels.tuner import Untuned
from kvrelay.kv.layout import KvCache


class TritonBackend:
    """Implements `Backend`. Weights and activations have `dtype`, as the cache does by default.

    No op waits for the device, and none checks an index: a bad one would end the process. Indices
    may be tensors on the device, and then the ops can be captured in a graph.
    """

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        deterministic: bool = False,
        *,
        kv_dtype: torch.dtype | None = None,
        fp8_activations: bool = False,
    ) -> None:
        """Raises ValueError for a GPU that is too old."""
        if device.type == "cuda" and (version := torch.cuda.get_device_capability(device)) < (8, 0):
            raise ValueError(
                f"the Triton kernels need compute capability 8.0, but {device} has "
                f"{version[0]}.{version[1]}: use --backend torch"
            )
        # Triton 3.9 warns that it will stop fusing multiplications and additions unless asked to.
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
        self.device = device
        self.dtype, self.kv_dtype = dtype, kv_dtype or dtype
        self.threads = 1
        self.asynchronous = True
        self.fixed_point: FixedPoint | None = None
        self.fp8_activations = fp8_activations
        self.fp8_products = Fp8Products(device, dtype, deterministic)
        self.stream = Stream(device)
        self.hopper = device.type == "cuda" and version[0] == 9
        self.tuner = tuner_for(device)
        # Until `tune`, these are the first release's kernels and tiles.
        self.attention_kernels = attention.Kernels(deterministic)
        self.product_tiles: matmul.Tiles = {}
        self._deterministic = deterministic
        self.add_rms_norm = rowwise.add_rms_norm
        self.silu_mul = rowwise.silu_mul
        self.gelu_mul = rowwise.gelu_mul
        self.rotate_and_store = rowwise.rotate_and_store
        self.delta_net = delta_net
        self.split_gates = torch_delta_net.split_gates
        self.sigmoid_mul = torch_delta_net.sigmoid_mul
        self.mix_experts = partial(experts.mix_experts, self.fp8_products.grouped_linear)

    @property
    def description(self) -> str:
        return (
            f"{'deterministic ' if self._deterministic else ''}triton kernels, {self.stream.name}"
        )

    def tune(self, probe: attention_tuning.Probe, matrices: Sequence[TorchMatrix]) -> None:
        """Choose the kernels for a model's attention and for the matrices of its `linear` ops, and
        build them. This comes before any plan or graph is made. It may raise StartupError.
        """
        # The interpreter has no time to gain and nothing to build: only the order of sums matters.
        searches = not isinstance(self.tuner, Untuned)
        with self.stream.current():
            if searches or self._deterministic:
                self.attention_kernels = attention_tuning.tune(
                    self.tuner, probe, self._deterministic, self.hopper
                )
            if not searches:
                return
            probe.compile(self.attention_kernels)
            parts = [part for matrix in matrices for part in (matrix, *matrix.joined)]
            self.product_tiles = product_tuning.tune(
                self.tuner, filter(self._is_tiled, parts), self.dtype, self.hopper
            )
            product_tuning.compile(self.product_tiles, matrices, self.dtype)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        return self.dtype.itemsize

    def pack(self, weight: Weight | Chunks, bias: Tensor | None) -> TorchMatrix:
        return TorchMatrix.pack(weight, bias, self.device, self.dtype, self.fp8_activations)

    def join(self, first: TorchMatrix, others: Sequence[TorchMatrix]) -> TorchMatrix:
        return first.join(others)

    def prepare_fp8(self, matrix: TorchMatrix, stacked: int = 0) -> None:
        """Choose the kernels for its FP8 parts. It stacks so many experts, or none.

        This may raise StartupError.
        """
        with self.stream.current():
            width = sum(part.weight.shape[0] for part in (matrix, *matrix.joined))
            for part, columns in matrix.parts(self.empty(1, width)):
                if part.fp8_inputs:
                    self.fp8_products.prepare(part, stacked, self.tuner)
                    if not stacked:
                        self.fp8_products.compile(part, columns)

    def upload(self, values: Floats) -> Tensor:
        return torch.tensor(values, device=self.device)

    def empty(self, rows: int, width: int) -> Tensor:
        return torch.zeros(rows, width, dtype=self.dtype, device=self.device)

    def download(self, x: Tensor) -> Floats:
        return x.float().cpu().numpy()

    def plan(self, cache: KvCache, placement: Placement, padded_rows: int | None = None) -> Plan:
        """The host's half of `page`. A padded plan's shapes depend on `padded_rows` alone."""
        rows, layout = padded_rows or len(placement.positions), cache.layout
        cutting = self.attention_kernels.cutting(rows, len(layout.heads), self.stream.processors)
        return paging.plan(placement, layout.block_size, cutting, padded_rows)

    def page(self, cache: KvCache, placement: Placement) -> TritonPaging:
        with self.stream.current():
            return TritonPaging(cache, *self.stream.send(self.plan(cache, placement)))

    def page_states(self, cache: KvCache, placement: StatePlacement) -> TritonStates:
        with self.stream.current():
            return TritonStates(cache, *self.stream.send(placement))

    def sampler(self, vocab_size: int, max_rows: int, max_seqs: int) -> TritonSampler:
        max_seqs = max(max_seqs, min(max_rows, LEAST_DEVICE_PICKS))
        return TritonSampler(self.stream, self.device, self.dtype, vocab_size, max_seqs)

    def survives(self, error: Exception) -> bool:
        """A fault of the GPU is not always raised as one, and fails every later call."""
        return isinstance(error, torch.OutOfMemoryError)

    def queue(self) -> AbstractContextManager[object]:
        return self.stream.current()

    def embed(self, table: TorchMatrix, ids: Indices | Tensor, out: Tensor) -> None:
        torch.index_select(table.floats(out.dtype), 0, self._index(ids), out=out)

    def linear(self, x: Tensor, matrix: TorchMatrix, out: Tensor) -> None:
        for part, columns in matrix.parts(out):
            if part.fp8_inputs:
                self.fp8_products.linear(x, part, columns)
            elif self._is_tiled(part):
                tile = matmul.tile_for(self.product_tiles, part.weight, len(x))
                matmul.linear(x, part.weight, part.bias, columns, tile)
            else:
                part.multiply(x, columns)

    def scale(self, x: Tensor, factor: float) -> None:
        x *= factor

    def attend(
        self,
        q: Tensor,
        paging: TritonPaging,
        layer: int,
        window: int | None,
        scale: float,
        out: Tensor,
        sinks: Tensor | None = None,
    ) -> None:
        attention.attend(q, paging, layer, window, scale, out, self.attention_kernels, sinks)

    def add_gated(self, x: Tensor, delta: Tensor, scores: Tensor) -> None:
        x.addcmul_(delta, scores.sigmoid())

    def keep_rows(self, x: Tensor, rows: Indices | Tensor) -> None:
        x[: len(rows)] = x.index_select(0, self._index(rows))

    def reduce(self, x: Tensor, across_ranks: Reduce) -> None:
        across_ranks(x)

    def _is_tiled(self, matrix: TorchMatrix) -> bool:
        """Whether `matmul` multiplies it, and not cuBLAS or `fp8_products`."""
        tiled = self._deterministic or isinstance(matrix.weight, Quantized)
        return tiled and not matrix.fp8_inputs

    def _index(self, indices: Indices | Tensor) -> Tensor:
        return indices if isinstance(indices, Tensor) else self.stream.send([indices])[0]
