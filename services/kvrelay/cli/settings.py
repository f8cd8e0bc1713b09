"""The options of `kvrelay up`: those of every service that it runs."""

from pydantic import Field

from kvrelay.operator.settings import ScalingSettings
from kvrelay.runtime.settings import UpSettings


class LocalSettings(ScalingSettings, UpSettings):
    startup_s: float = Field(20, ge=0)
    """How long a new worker takes to be ready. The planner looks this far ahead."""
    interval_s: float = Field(3, ge=0.1)
    """How often the planner decides."""
