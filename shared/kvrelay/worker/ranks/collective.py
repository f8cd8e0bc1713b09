"""The ranks' process group: NCCL between GPUs, and gloo on the CPU."""

import itertools
import os
import time
from datetime import timedelta
from typing import NoReturn

import torch
from torch import distributed

from kvrelay.loading.backends import find_device
from kvrelay.loading.loader import RankGroup
from kvrelay.models.table import Shard
from kvrelay.runtime.errors import first_line
from kvrelay.runtime.settings import EngineSettings
from kvrelay.worker.ranks.wire import RankError

# Rank 0 judges whether a rank is dead or hung, so torch need never give up by itself.
_PATIENCE = timedelta(days=1)
_CAUSE_WAIT_S = 2.0


def join_group(settings: EngineSettings, rank: int, store_descriptor: int) -> RankGroup:
    """Wait for the other ranks, which meet through one file in memory."""
    size, device = settings.tensor_parallel_size, find_device(settings, rank)
    # Neither library authenticates, and all ranks are on one host.
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    path = f"/proc/self/fd/{store_descriptor}"
    store = distributed.FileStore(path, size)  # type: ignore[attr-defined]
    store.set_timeout(_PATIENCE)
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=_PATIENCE,
        device_id=device if on_gpu else None,
    )
    rounds = itertools.count()

    def gather(number: int) -> list[int]:
        prefix = f"gather/{next(rounds)}"
        store.set(f"{prefix}/{rank}", str(number))
        return [int(store.get(f"{prefix}/{other}")) for other in range(size)]

    # An all-reduce adds in an order that depends on an element's place in the batch, which changes
    # the rounding unless there are only two terms.
    ordered = size > 2 and (settings.deterministic or not on_gpu)

    def reduce(tensor: torch.Tensor) -> None:
        try:
            if ordered:
                _sum_in_rank_order(tensor, size)
            else:
                distributed.all_reduce(tensor)
        except RuntimeError as error:
            raise_unreachable(error)

    return RankGroup(Shard(rank, size), reduce, gather)


def raise_unreachable(error: Exception) -> NoReturn:
    """Another rank has most likely died. Wait, so that its death is reported as the cause."""
    time.sleep(_CAUSE_WAIT_S)
    cause = first_line(error)
    raise RankError(f"the ranks cannot reach each other: {cause}") from error


def _sum_in_rank_order(tensor: torch.Tensor, size: int) -> None:
    terms = list(tensor.new_empty((size, *tensor.shape)))
    distributed.all_gather(terms, tensor)
    torch.add(terms[0], terms[1], out=tensor)
    for term in terms[2:]:
        tensor += term
