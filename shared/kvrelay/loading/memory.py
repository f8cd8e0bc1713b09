"""How long a step and how many KV blocks fit beside a model, and the blocks' memory."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from kvrelay.kernels import pages
from kvrelay.kernels.sampling import DEVICE_LOGITS, HOST_LOGITS, LEAST_DEVICE_PICKS
from kvrelay.kv.layout import KvCache, KvLayout
from kvrelay.models.config import ModelConfig
from kvrelay.models.decoder import buffers
from kvrelay.models.table import Shape
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.machine import free_host_bytes
from kvrelay.runtime.settings import EngineSettings

_CONTEXTS_PER_POOL = 4
_STATES_BESIDE = 12
"""Recurrent states beside each context, or beside --kv-blocks: four sequences', and four cached."""
# The default pool leaves room for a second worker, and a tenth of the memory for everything else.
_WORKERS_PER_HOST = 2
_USABLE_SHARE = 0.9
# What a worker holds on a GPU besides its tensors: the CUDA context, compiled kernels, cuBLAS's
# workspace, graphs and UCX's buffers; and NCCL's, if there are several ranks.
_GPU_OVERHEAD_BYTES, _NCCL_BYTES = 3 << 29, 1 << 30
_SAMPLING_BYTES_PER_LOGIT = 16
_LEAST_STEP_TOKENS = 512
"""A shorter step would cost a GPU more speed than its memory is worth."""
_POOL_PER_ACTIVATIONS = 4
"""While a context does not fit, a step's activations get no more than the pool over this."""


@dataclass(frozen=True, slots=True)
class Sizing:
    step_tokens: int
    blocks: int


def fit(
    settings: EngineSettings,
    device: torch.device,
    config: ModelConfig,
    shapes: Mapping[str, Shape],
    weight_bytes: int,
    layout: KvLayout,
    free_gpu_bytes: int | None = None,
    beside_bytes: int = 0,
) -> Sizing:
    """For a rank with these matrices, which have yet to be loaded. May raise StartupError.

    The step is halved for as long as its activations crowd out the KV pool. `free_gpu_bytes` is
    taken in place of what is free now. `beside_bytes` are a draft model's, and count as weights.
    """
    if beside_bytes and free_gpu_bytes is None and device.type == "cuda":
        free_gpu_bytes = torch.cuda.mem_get_info(device)[0] + beside_bytes  # It has them already.
    ranks, rows = settings.tensor_parallel_size, settings.max_num_batched_tokens
    row_bytes = 4 * sum(width for _, width in buffers(config.spec, shapes))
    if ranks > 2:  # A sum in rank order holds every rank's term, which is never as narrow as FP8.
        row_bytes += ranks * config.spec.hidden_size * max(2, layout.dtype.itemsize)
    context_len = config.card.context_len(settings.max_model_len)
    least_rows = min(rows, max(_LEAST_STEP_TOKENS, settings.max_num_seqs))
    while True:
        model_bytes = weight_bytes + beside_bytes + rows * row_bytes + 4 * HOST_LOGITS
        try:
            blocks = _count_blocks(
                settings, device, config, layout, rows, model_bytes, free_gpu_bytes
            )
        except StartupError:
            if rows == least_rows:
                raise
        else:
            enough = settings.kv_blocks or layout.footprint(rows).most_held(context_len) <= blocks
            modest = _POOL_PER_ACTIVATIONS * rows * row_bytes <= blocks * layout.block_bytes
            if enough or modest or rows == least_rows:
                return Sizing(rows, blocks)
        rows = max(least_rows, rows // 2)


def compromises(
    settings: EngineSettings, sizing: Sizing, layout: KvLayout, context_len: int
) -> list[str]:
    """What a worker gets less of than its settings suggest, and which option would change that."""
    found, footprint = [], layout.footprint(sizing.step_tokens)
    if sizing.step_tokens < settings.max_num_batched_tokens:
        found.append(
            f"a step takes {sizing.step_tokens} tokens and not --max-num-batched-tokens "
            f"{settings.max_num_batched_tokens}, to leave memory for the KV pool"
        )
    longest = bisect_right(range(1, context_len + 1), sizing.blocks, key=footprint.most_held)
    if longest < context_len:
        lacking_bytes = (footprint.most_held(context_len) - sizing.blocks) * layout.block_bytes
        if settings.kv_blocks or settings.device == "cpu":
            fix = f"set --kv-blocks {footprint.rows(context_len)}"
        else:
            fix = "raise --gpu-memory-utilization or --tensor-parallel-size"
        found.append(
            f"the KV pool holds {longest} tokens of a context of {context_len}, and no more is "
            f"offered. The rest takes {format_bytes(lacking_bytes)}: {fix}, or else lower "
            "--max-model-len"
        )
    return found


def _count_blocks(
    settings: EngineSettings,
    device: torch.device,
    config: ModelConfig,
    layout: KvLayout,
    step_tokens: int,
    model_bytes: int,
    free_gpu_bytes: int | None,
) -> int:
    # --kv-blocks counts blocks of all layers, so that it holds as many tokens with any model.
    ranks, footprint = settings.tensor_parallel_size, layout.footprint(step_tokens)
    groups, state_blocks = footprint.groups, footprint.state_blocks
    asked = settings.kv_blocks and settings.kv_blocks * groups + _STATES_BESIDE * state_blocks
    least = 2 * groups + 3 * state_blocks
    if device.type == "cpu":
        context_len = config.card.context_len(settings.max_model_len)
        return size_pool(
            asked,
            least=least,
            context_blocks=footprint.rows(context_len) * groups + _STATES_BESIDE * state_blocks,
            block_bytes=ranks * layout.block_bytes,
            model_bytes=ranks * model_bytes,
            free_bytes=free_host_bytes(),
        )
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    headroom_bytes = gpu_headroom_bytes(settings.max_num_seqs, config.spec.vocab_size, ranks)
    return size_gpu_pool(
        asked,
        least=least,
        block_bytes=layout.block_bytes,
        model_bytes=model_bytes + headroom_bytes,
        share=settings.gpu_memory_utilization,
        free_bytes=free_bytes if free_gpu_bytes is None else free_gpu_bytes,
        total_bytes=total_bytes,
    )


def allocate_cache(layout: KvLayout, blocks: int, device: torch.device) -> KvCache:
    shape = (blocks, *layout.block_shape)
    if device.type != "cpu":
        # This returns what loading left behind, and gives the pool an allocation of its own.
        torch.cuda.empty_cache()
        return KvCache(layout, torch.zeros(shape, dtype=layout.dtype, device=device))
    memory = pages.reserve(blocks * layout.block_bytes)
    return KvCache(layout, torch.from_numpy(memory).view(layout.dtype).view(shape))


def size_pool(
    asked: int | None,
    *,
    context_blocks: int,
    block_bytes: int,
    model_bytes: int,
    free_bytes: int,
    least: int = 2,
) -> int:
    """The number of KV blocks, or a StartupError if they and the model cannot both fit."""
    blocks = asked
    if blocks is None:
        alone = int(free_bytes * _USABLE_SHARE - model_bytes) // block_bytes
        shared = int(free_bytes * _USABLE_SHARE / _WORKERS_PER_HOST - model_bytes) // block_bytes
        # If two models do not fit, the other worker has loaded already or runs somewhere else.
        allowed = max(shared, min(context_blocks, alone // _WORKERS_PER_HOST))
        blocks = max(least, min(_CONTEXTS_PER_POOL * context_blocks, allowed))
    if model_bytes + blocks * block_bytes > free_bytes:
        fix = "lower --kv-blocks" if asked and model_bytes < free_bytes else "use a smaller model"
        raise StartupError(
            f"not enough memory: the model needs {format_bytes(model_bytes)} and {blocks} KV "
            f"blocks {format_bytes(blocks * block_bytes)}, but {format_bytes(free_bytes)} is "
            f"available; {fix}"
        )
    return blocks


def gpu_headroom_bytes(max_seqs: int, vocab_size: int, ranks: int) -> int:
    picks = max(max_seqs, LEAST_DEVICE_PICKS)
    sampling = min(picks * vocab_size, DEVICE_LOGITS) * _SAMPLING_BYTES_PER_LOGIT
    return _GPU_OVERHEAD_BYTES + sampling + (_NCCL_BYTES if ranks > 1 else 0)


def size_gpu_pool(
    asked: int | None,
    *,
    block_bytes: int,
    model_bytes: int,
    share: float,
    free_bytes: int,
    total_bytes: int,
    least: int = 2,
) -> int:
    """Like `size_pool`. The default fills this worker's share of the GPU, as far as it is free."""
    share_bytes = int(share * total_bytes)
    allowed_bytes = free_bytes if asked else min(share_bytes, free_bytes)
    blocks = asked or max(least, (allowed_bytes - model_bytes) // block_bytes)
    if model_bytes + blocks * block_bytes <= allowed_bytes:
        return blocks
    least_bytes = model_bytes + least * block_bytes
    if least_bytes > total_bytes:
        fix = "raise --tensor-parallel-size, or use a quantized or smaller model"
    elif least_bytes > free_bytes:
        fix = "raise --tensor-parallel-size, or leave the GPU to this worker (`up --prefill 0`)"
    elif asked:
        fix = "lower --kv-blocks"
    else:
        fix = f"raise --gpu-memory-utilization above {least_bytes / total_bytes:.2f}"
        if 2 * least_bytes > total_bytes:
            fix += ", which leaves no room for a second worker (`up --prefill 0`)"
    limit = "is free" if allowed_bytes == free_bytes else "is this worker's share"
    raise StartupError(
        f"not enough GPU memory: the model and its working space need {format_bytes(model_bytes)} "
        f"and {blocks} KV blocks {format_bytes(blocks * block_bytes)}, but "
        f"{format_bytes(allowed_bytes)} of {format_bytes(total_bytes)} {limit}; {fix}"
    )


def format_bytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
