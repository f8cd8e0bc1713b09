"""How many blocks a room needs. Frontends and workers must agree on this."""

from kvrelay.protocol.messages import RoleName, WorkerInfo


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def blocks_to_fork(tokens: int, choices: int, block_size: int) -> int:
    """The full blocks, which are shared, and one for each choice to go on in."""
    return tokens // block_size + choices


def blocks_needed(role: RoleName, known: int, to_come: int, choices: int, block_size: int) -> int:
    """The smallest pool that can finish a room. Preemption lets its choices take turns."""
    if role == "prefill" or to_come <= 1:
        return blocks_for(known, block_size)
    longest = blocks_for(known + to_come - 1, block_size)  # The last token is never computed.
    return max(longest, blocks_to_fork(known, choices, block_size))


def fits(worker: WorkerInfo, known: int, to_come: int, choices: int) -> bool:
    needed = blocks_needed(worker.role, known, to_come, choices, worker.block_size)
    return needed <= worker.num_blocks and known + to_come <= worker.context_len
