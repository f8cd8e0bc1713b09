import enum

import numpy as np
from numpy.typing import NDArray

_Bytes = NDArray[np.uint8]
_Floats = NDArray[np.float32]
_Indices = NDArray[np.int32]

MAX_HEAD_DIM: int

def instruction_sets() -> list[str]: ...
def burn(instruction_set: str, fixed_point: bool, rounds: int, /) -> float: ...
def drain(instruction_set: str, prefetching: bool, memory: NDArray[np.uint8], /) -> float: ...

class WeightType(enum.Enum):
    bfloat16 = 0
    float16 = 1
    float32 = 2
    int16 = 3
    int8 = 4
    fp8 = 5
    fp4 = 6
    int4 = 7

class Grouping:
    def __init__(self, scale_type: WeightType, count: int, size: int, tables: int, /) -> None: ...

class Layout:
    def __init__(
        self, outputs: int, inputs: int, type: WeightType, grouping: Grouping | None
    ) -> None: ...
    def bytes(self) -> int: ...
    def pack_floats(
        self, memory: _Bytes, first_output: int, weights: _Bytes, source: WeightType
    ) -> None: ...
    def pack_codes(
        self, memory: _Bytes, first_output: int, codes: _Bytes, scales: _Bytes, zeros: _Bytes | None
    ) -> None: ...
    def pack_tables(self, memory: _Bytes, first: int, tables: _Indices) -> None: ...

class Matrix:
    def __init__(self, layout: Layout, bias: _Floats | None, memory: _Bytes) -> None: ...
    def join(self, others: list[Matrix], /) -> Matrix: ...

class Paging:
    def __init__(
        self, cache: NDArray[np.uint16], tables: _Indices, sequences: _Indices, positions: _Indices
    ) -> None: ...

class Mixture:
    def __init__(
        self, chosen: int, normalized: bool, first_held: int, held: int, limit: float, /
    ) -> None: ...

class States:
    def __init__(
        self,
        cache: _Floats,
        span_floats: int,
        layer_floats: int,
        layers: int,
        heads: int,
        values: int,
        key_dim: int,
        value_dim: int,
        taps: int,
        bounds: _Indices,
        lines: _Indices,
    ) -> None: ...

class Queue:
    def __init__(self, instruction_set: str, /) -> None: ...
    def embed(self, table: Matrix, ids: _Indices, out: _Floats) -> None: ...
    def linear(self, x: _Floats, matrix: Matrix, out: _Floats) -> None: ...
    def add_rms_norm(
        self, residual: _Floats, delta: _Floats | None, weight: _Floats, eps: float, out: _Floats
    ) -> None: ...
    def scale(self, x: _Floats, factor: float) -> None: ...
    def silu_mul(self, gate_up: _Floats, out: _Floats) -> None: ...
    def gelu_mul(self, gate_up: _Floats, out: _Floats) -> None: ...
    def rotate_and_store(
        self,
        qkv: _Floats,
        cos_sin: _Floats,
        q_norm: _Floats | None,
        k_norm: _Floats | None,
        eps: float,
        paging: Paging,
        layer: int,
        q: _Floats,
    ) -> None: ...
    def attend(
        self,
        q: _Floats,
        paging: Paging,
        layer: int,
        window: int | None,
        scale: float,
        out: _Floats,
        sinks: _Floats | None = None,
    ) -> None: ...
    def keep_rows(self, x: _Floats, rows: _Indices) -> None: ...
    def mix_experts(
        self,
        x: _Floats,
        scores: _Floats,
        gate_up: Matrix,
        down: Matrix,
        mixture: Mixture,
        workspace: _Floats,
        out: _Floats,
    ) -> None: ...
    def add_gated(self, x: _Floats, delta: _Floats, scores: _Floats) -> None: ...
    def delta_net(
        self,
        qkvz: _Floats,
        rates: _Floats,
        conv: _Floats,
        a_log: _Floats,
        step_bias: _Floats,
        norm: _Floats,
        eps: float,
        states: States,
        layer: int,
        out: _Floats,
    ) -> None: ...
    def split_gates(self, gated: _Floats, head_dim: int, qkv: _Floats, gates: _Floats) -> None: ...
    def sigmoid_mul(self, x: _Floats, gates: _Floats) -> None: ...
    def share_cores(self, slots: NDArray[np.int64], own: int, cores: int) -> None: ...
    def run(self, threads: int) -> int: ...
    def clear(self) -> None: ...
