"""The parts, those that measure a target first: when the time is up, the rest are left out."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    module: str
    limit_s: float
    """When one of its checks counts as stuck. The first may have to compile and tune kernels."""
    function: str = "checks"
    """Takes a `Rig`, and returns `Checks`."""


MACHINE = Part("benchmarks.gpu_check.machine", 120)
"""It runs before any other."""
PARTS = {
    "speed": Part("benchmarks.gpu_check.speed", 360),
    "bits": Part("benchmarks.gpu_check.speed", 360, "same_bits_checks"),
    "cluster": Part("benchmarks.gpu_check.cluster", 360),
    "steps": Part("harness.gpu.whole_steps", 240),
    "fp8-speed": Part("benchmarks.gpu_check.speed", 360, "fp8_checks"),
    "peer": Part("benchmarks.gpu_check.peer", 900),
    "engine": Part("benchmarks.gpu_check.engine", 240),
    "fp8": Part("harness.gpu.fp8", 150),
    "kernels": Part("harness.gpu.kernels", 180),
    "tiles": Part("harness.gpu.tiles", 360),
    "sampling": Part("harness.gpu.sampling", 90),
    "handoff": Part("benchmarks.gpu_check.handoff", 120),
    "tier": Part("benchmarks.gpu_check.tier", 120),
    "models": Part("benchmarks.gpu_check.models", 480),
}
