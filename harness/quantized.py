"""Tiny checkpoints in each quantized format, beside the fp32 weights that they stand for.

The writers share no code with the readers that they test. They round each weight to the nearest.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

Written = tuple[dict[str, Tensor], Tensor]
"""The stored tensors by name, and the weights that they mean."""


@dataclass(frozen=True, slots=True)
class Writer:
    config: dict[str, Any]
    """The `quantization_config`."""
    write: Callable[[str, Tensor], Written]
    """Takes a matrix's name and weights."""


def write_quantized(
    plain: Path, folder: Path, writer: Writer, chosen: Callable[[str], object]
) -> Path:
    """Write `plain` to `folder` with the `chosen` matrices quantized, and then store in `plain`
    what they have become.
    """
    shutil.copytree(plain, folder)
    stored, meant = {}, {}
    for name, tensor in load_file(plain / "model.safetensors").items():
        quantized = tensor.ndim > 1 and chosen(name)
        own, weights = writer.write(name, tensor.float()) if quantized else ({name: tensor}, tensor)
        stored |= {key: value.contiguous() for key, value in own.items()}
        meant[name] = weights.float().contiguous()
    save_file(stored, folder / "model.safetensors")
    save_file(meant, plain / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": writer.config}))
    return folder


def words(nibbles: Tensor, order: tuple[int, ...] = tuple(range(8))) -> Tensor:
    """Eight of the last axis in each int32. `order` says which goes where, from the lowest bits."""
    eights = functional.pad(nibbles.long(), (0, -nibbles.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (eights[..., order] << 4 * torch.arange(8)).sum(-1).int()


def fp8(
    config: dict[str, Any],
    ending: str,
    block: tuple[int | None, int | None],
    dtype: torch.dtype = torch.float32,
) -> Writer:
    """In `block`, None is a whole axis."""

    def write(name: str, weights: Tensor) -> Written:
        height, width = (
            size or whole for size, whole in zip(block, weights.shape[-2:], strict=True)
        )
        peaks = functional.max_pool2d(weights.abs()[None], (height, width), ceil_mode=True)[0]
        # Unequal, so that a weight with its neighbour's scale is far off.
        scales = (peaks / 448 * (1 + 3 * torch.rand(peaks.shape, generator=_seeded()))).to(dtype)
        each = scales.float().repeat_interleave(height, -2).repeat_interleave(width, -1)
        each = each[..., : weights.shape[-2], : weights.shape[-1]]
        codes = (weights / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored = {name: codes, name + ending: scales}
        if block == (None, None):
            stored[name + ending] = scales.view(())
            stored[name.replace(".weight", ".input_scale")] = torch.tensor(0.1)
        return stored, codes.float() * each

    return Writer(config, write)


def mxfp4() -> Writer:
    def write(name: str, weights: Tensor) -> Written:
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        values, blocks = torch.cat((sizes, -sizes)), weights.mT.unflatten(-1, (-1, 32))
        powers = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
        codes = ((blocks / powers.exp2())[..., None] - values).abs().argmin(-1)
        stored = {
            f"{name}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(),
            f"{name}_scales": (powers[..., 0] + 127).byte(),
        }
        return stored, (values[codes] * powers.exp2()).flatten(-2).mT

    return Writer({"quant_method": "mxfp4"}, write)


class _Integers:
    """A matrix as codes, and scales and zero points of [outputs, groups]."""

    def __init__(
        self, weights: Tensor, size: int, dtype: torch.dtype, symmetric: bool, seed: int | None
    ) -> None:
        """With a `seed`, the groups are scattered."""
        inputs = weights.shape[1]
        order = (
            torch.arange(inputs)
            if seed is None
            else torch.randperm(inputs, generator=_seeded(seed))
        )
        self.group_of = (order // (size if size > 0 else inputs)).int()
        groups = [weights[:, self.group_of == group] for group in self.group_of.unique()]
        peaks = torch.stack([group.abs().amax(1) for group in groups], 1)
        self.scales = (peaks / 7).to(dtype)
        self.zeros = torch.randint(5, 12, peaks.shape, generator=_seeded())
        self.zeros[1, 0], self.zeros[2, 0] = 0, 15
        if symmetric:
            self.zeros.fill_(8)
        scales, zeros = self.scales.float()[:, self.group_of], self.zeros[:, self.group_of]
        self.codes = (weights / scales + zeros).round().clamp(0, 15)
        self.meant = (self.codes - zeros) * scales


def awq(size: int) -> Writer:
    def write(name: str, weights: Tensor) -> Written:
        matrix, module = (
            _Integers(weights, size, torch.float16, False, None),
            name[: -len(".weight")],
        )
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        stored = {
            f"{module}.qweight": words(matrix.codes.T, order),
            f"{module}.qzeros": words(matrix.zeros.T, order),
            f"{module}.scales": matrix.scales.T,
        }
        return stored, matrix.meant

    return Writer({"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM"}, write)


def gptq(size: int, *, desc_act: bool = False, sym: bool = False, layout: str = "gptq") -> Writer:
    def write(name: str, weights: Tensor) -> Written:
        seed = _order_seed(name) if desc_act else None
        matrix, module = _Integers(weights, size, torch.float16, sym, seed), name[: -len(".weight")]
        stored = {
            f"{module}.qweight": words(matrix.codes).T,
            f"{module}.qzeros": words(matrix.zeros.T) - (0x11111111 if layout == "gptq" else 0),
            f"{module}.scales": matrix.scales.T,
            f"{module}.g_idx": matrix.group_of,
        }
        return stored, matrix.meant

    config = {"quant_method": "gptq", "bits": 4, "group_size": size, "checkpoint_format": layout}
    return Writer(config | {"desc_act": desc_act, "sym": sym}, write)


def pack_quantized(size: int, *, symmetric: bool, scattered: bool = False) -> Writer:
    def write(name: str, weights: Tensor) -> Written:
        seed = _order_seed(name) if scattered else None
        matrix = _Integers(weights, size, torch.bfloat16, symmetric, seed)
        stored = {
            f"{name}_packed": words(matrix.codes),
            f"{name}_scale": matrix.scales,
            f"{name}_shape": torch.tensor(weights.shape),
        }
        if not symmetric:
            stored[f"{name}_zero_point"] = words(matrix.zeros.T).T
        if scattered:
            stored[f"{name}_g_idx"] = matrix.group_of
        return stored, matrix.meant

    groups = {"strategy": "group", "group_size": size} if size > 0 else {"strategy": "channel"}
    config = compressed_tensors("pack-quantized", "int", 4, symmetric=symmetric, **groups)
    return Writer(config, write)


def compressed_tensors(layout: str, numbers: str, bits: int, **weights: Any) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": {"type": numbers, "num_bits": bits, **weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


def _order_seed(name: str) -> int:
    """Each expert has an order of its own, and so has `v_proj`, though it is fused with others."""
    return sum(int(part) for part in name.split(".") if part.isdigit()) + 100 * ("v_proj" in name)


def _seeded(seed: int = 0) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
