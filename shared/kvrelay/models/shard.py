"""One rank's share of a model under tensor parallelism: some heads, and a slice of each MLP."""

from dataclasses import dataclass, replace

from kvrelay.models.config import Architecture
from kvrelay.runtime.errors import StartupError


@dataclass(frozen=True, slots=True)
class Shard:
    rank: int = 0
    size: int = 1

    def part(self, count: int) -> range:
        """This rank's among `count` things. Where ranks outnumber them, neighbours share one."""
        start = self.rank * count // self.size
        return range(start, start + max(1, count // self.size))

    def of(self, model: Architecture) -> Architecture:
        """The smaller model that this rank runs."""
        check_divisible(model, self.size)
        return replace(
            model,
            heads=len(self.part(model.heads)),
            kv_heads=len(self.part(model.kv_heads)),
            intermediate_size=len(self.part(model.intermediate_size)),
        )


WHOLE = Shard()


def check_divisible(model: Architecture, size: int) -> None:
    if problem := _obstacle(model, size):
        sizes = [str(n) for n in range(1, model.heads + 1) if not _obstacle(model, n)]
        raise StartupError(
            f"a tensor-parallel size of {size} {problem}: the sizes that fit are {', '.join(sizes)}"
        )


def _obstacle(model: Architecture, size: int) -> str | None:
    if model.heads % size:
        return f"does not divide the model's num_attention_heads, {model.heads}"
    if model.kv_heads % size and size % model.kv_heads:
        return f"is no divisor or multiple of the model's num_key_value_heads, {model.kv_heads}"
    if model.intermediate_size % size:
        return f"does not divide the model's intermediate_size, {model.intermediate_size}"
    return None
