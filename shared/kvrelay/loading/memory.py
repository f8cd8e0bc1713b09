"""How many KV blocks fit beside a model, and their memory."""

from collections.abc import Mapping

import torch

from kvrelay.kernels import pages
from kvrelay.kernels.sampling import DEVICE_LOGITS, HOST_LOGITS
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


def count_blocks(
    settings: EngineSettings,
    device: torch.device,
    config: ModelConfig,
    shapes: Mapping[str, Shape],
    weight_bytes: int,
    layout: KvLayout,
) -> int:
    """For a rank with these matrices, which have yet to be loaded. May raise StartupError."""
    ranks, rows = settings.tensor_parallel_size, settings.max_num_batched_tokens
    activations = rows * sum(width for _, width in buffers(config.spec, shapes))
    model_bytes = weight_bytes + 4 * (activations + HOST_LOGITS)
    if ranks > 2:  # A sum in rank order holds every rank's term.
        model_bytes += ranks * rows * config.spec.hidden_size * layout.dtype.itemsize
    # --kv-blocks counts blocks of all layers, so that it holds as many tokens with any model.
    footprint = layout.footprint(rows)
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
        free_bytes=free_bytes,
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
    sampling = min(max_seqs * vocab_size, DEVICE_LOGITS) * _SAMPLING_BYTES_PER_LOGIT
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
    if model_bytes + least * block_bytes > free_bytes:
        fix = "raise --tensor-parallel-size, lower --max-num-batched-tokens, or use a smaller model"
    else:
        fix = "lower --kv-blocks" if asked else "raise --gpu-memory-utilization"
    limit = "is free" if allowed_bytes == free_bytes else "is this worker's share"
    raise StartupError(
        f"not enough GPU memory: the model and its working space need {format_bytes(model_bytes)} "
        f"and {blocks} KV blocks {format_bytes(blocks * block_bytes)}, but "
        f"{format_bytes(allowed_bytes)} of {format_bytes(total_bytes)} {limit}; {fix}"
    )


def format_bytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
