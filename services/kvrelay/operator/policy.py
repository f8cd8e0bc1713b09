"""What the pools are sized for, and the limits on their sizes. Pure."""

from dataclasses import dataclass

from kvrelay.protocol.messages import RoleName

Sizes = dict[RoleName, int]


@dataclass(frozen=True, slots=True)
class Bounds:
    least: int
    most: int
    gpus: int
    """What one worker takes from the budget."""


@dataclass(frozen=True, slots=True)
class ScalingPolicy:
    ttft_target_s: float
    token_gap_target_s: float
    bounds: dict[RoleName, Bounds]
    gpu_budget: int | None
    startup_s: float
    interval_s: float

    @property
    def window_s(self) -> float:
        """Load is averaged over this long. A shorter burst is over before a worker could start."""
        return max(self.startup_s, 3 * self.interval_s)

    @property
    def patience_s(self) -> float:
        """How long a worker must have been spare before it goes. Getting it back takes a start."""
        return 3 * self.window_s

    def gpus(self, sizes: Sizes) -> int:
        return sum(size * self.bounds[role].gpus for role, size in sizes.items())

    def affords(self, sizes: Sizes) -> bool:
        return self.gpu_budget is None or self.gpus(sizes) <= self.gpu_budget

    def objection(self, sizes: Sizes, changes: Sizes) -> str | None:
        """Why `changes` may not be made to pools of these sizes, or None if they may."""
        for role, size in changes.items():
            bounds = self.bounds[role]
            if size < bounds.least:
                return f"{size} is below --min-{role}, which is {bounds.least}"
            if size > bounds.most:
                return f"{size} is above --max-{role}, which is {bounds.most}"
        after = sizes | changes
        if not self.affords(after) and self.gpus(after) > self.gpus(sizes):
            return f"that takes {self.gpus(after)} GPUs, and --gpu-budget is {self.gpu_budget}"
        return None
