"""The options of `kvrelay operator`, and those that `kvrelay up` shares with it."""

from pydantic import Field

from kvrelay.operator.policy import Bounds, ScalingPolicy, Sizes
from kvrelay.protocol.messages import ROLES
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import Port, ServiceSettings
from kvrelay.state.pools import Mode

DEFAULT_MOST = 16


class ScalingSettings(ServiceSettings):
    autoscale: bool = False
    """Size both pools for the targets, from their measured load and speed."""
    dry_run: bool = False
    """Log what --autoscale would do, and resize nothing."""
    ttft_target_s: float = Field(2.0, gt=0)
    """The time to first token that prefill is sized for."""
    token_gap_target_s: float = Field(0.05, gt=0)
    """The time between tokens that decode is sized for."""
    min_prefill: int | None = Field(None, ge=0)
    """The fewest prefill workers. Default: 0, or 1 with the planner."""
    max_prefill: int | None = Field(None, ge=1)
    """The most prefill workers. Default: 16; with `up --autoscale` on the CPU, half the cores."""
    min_decode: int = Field(1, ge=1)
    """The fewest decode workers."""
    max_decode: int | None = Field(None, ge=1)
    """The most decode workers. Default: as for --max-prefill."""
    gpu_budget: int | None = Field(None, ge=1)
    """The most GPUs for both pools together. Default: no limit."""
    startup_s: float = Field(120, ge=0)
    """How long a new worker takes to be ready. The planner looks this far ahead."""
    interval_s: float = Field(10, ge=0.1)
    """How often the planner decides."""

    @property
    def mode(self) -> Mode:
        return "dry-run" if self.dry_run else "autoscale" if self.autoscale else "manual"

    @property
    def least(self) -> Sizes:
        planned = self.mode != "manual"
        if planned and self.min_prefill == 0:
            raise StartupError("--min-prefill 0 leaves the planner no prefill worker to measure")
        return {"prefill": self.min_prefill or int(planned), "decode": self.min_decode}

    def policy(self, gpus: Sizes, default_most: Sizes) -> ScalingPolicy:
        """`gpus` are those of one worker."""
        least = self.least
        given = {"prefill": self.max_prefill, "decode": self.max_decode}
        bounds = {}
        for role in ROLES:
            most = given[role] or max(default_most[role], least[role])
            if most < least[role]:
                raise StartupError(f"--min-{role} {least[role]} is above --max-{role} {most}")
            bounds[role] = Bounds(least[role], most, gpus[role])
        policy = ScalingPolicy(
            ttft_target_s=self.ttft_target_s,
            token_gap_target_s=self.token_gap_target_s,
            bounds=bounds,
            gpu_budget=self.gpu_budget,
            startup_s=self.startup_s,
            interval_s=self.interval_s,
        )
        if not policy.affords(least):
            raise StartupError(
                f"--min-prefill and --min-decode take {policy.gpus(least)} GPUs, "
                f"and --gpu-budget is {self.gpu_budget}"
            )
        return policy


class OperatorSettings(ScalingSettings):
    port: Port = 0
    """The HTTP port of /health, /ready and /metrics. 0 takes a free one."""
    namespace: str | None = None
    """The Deployments' namespace. Default: the pod's own, or that of kubectl's context."""
    prefill_deployment: str | None = None
    """The name of the prefill pool's Deployment."""
    decode_deployment: str | None = None
    """The name of the decode pool's Deployment."""
    prefill_gpus: int = Field(1, ge=0)
    """What one prefill worker takes from --gpu-budget."""
    decode_gpus: int = Field(1, ge=0)
    """What one decode worker takes from --gpu-budget."""
