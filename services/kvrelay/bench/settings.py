"""The options of `kvrelay bench`. Every command imports this, so it imports nothing else here."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from pydantic_settings import BaseSettings, NoDecode

from kvrelay.runtime.settings import ServiceSettings, Several

WORKLOAD_NAMES = (
    *("single", "long", "chat", "mixed", "poisson", "prefix", "trace", "goodput"),
    *("prose", "code", "edit", "agent"),
)

Repeated = Annotated[
    list[str], NoDecode, BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
]
"""Unlike `Several`, its items may hold commas."""


class ShapeSettings(BaseSettings):
    model_config = ServiceSettings.model_config

    clients: int | None = Field(None, ge=1)
    """How many streams run at once. Default: 16 in chat, 8 in mixed, 4 in prefix, 1 on text."""
    requests_per_client: int = Field(2, ge=1)
    """How many requests each client of chat sends."""
    requests: int | None = Field(None, ge=1)
    """How many requests to send. Default: 3 in single and long, 3 long prompts in mixed, 32 in
    prefix, 40 in poisson and in each trial of goodput, all of a trace, one for each client of
    prose, code and edit, and 8 turns of agent."""
    prompt_tokens: int | None = Field(None, ge=1)
    """The length of ordinary prompts, in place of each workload's own."""
    output_tokens: int | None = Field(None, ge=1)
    """The length of ordinary answers, in place of each workload's own."""
    long_tokens: int = Field(1536, ge=1)
    """The length of long prompts."""
    prefix_groups: int = Field(4, ge=1)
    """How many different prefixes the prefix workload has."""
    prefix_tokens: int = Field(1024, ge=1)
    """The length of each shared prefix."""
    vocab_size: int = Field(40000, ge=2)
    """Prompts are random token ids below this. Lower it for a smaller vocabulary."""


class ArrivalSettings(ShapeSettings):
    rate: float = Field(0.5, gt=0)
    """Requests per second in poisson, and the first rate that goodput tries."""
    long_share: float = Field(0.1, ge=0, le=1)
    """The share of long prompts in poisson and goodput."""
    pattern: int = Field(0, ge=0)
    """Chooses the arrival times and the places of long prompts, which are otherwise fixed."""
    ttft_target_s: float = Field(5, gt=0)
    """A request misses if its first token takes longer."""
    pause_target_ms: float = Field(250, gt=0)
    """A request misses if its stream ever pauses for longer."""
    resolution: float = Field(0.1, ge=0.001, le=1)
    """The goodput search ends when a failing rate is within this share of a passing one."""
    max_trials: int = Field(8, ge=1)
    """The most rates that one goodput search tries."""
    goodput_repeats: int | None = Field(None, ge=1)
    """Search for goodput in only this many of the repeats."""


class TraceSettings(ShapeSettings):
    trace: str | None = None
    """A trace in Mooncake's format, as JSON lines."""
    speedup: float = Field(1, gt=0)
    """Replay the trace this many times faster. Below 1 is slower."""
    length_scale: float = Field(1, gt=0, le=16)
    """Multiply the trace's prompt and answer lengths by this, to fit a small context."""
    trace_block_tokens: int = Field(512, ge=1)
    """How many tokens each of the trace's hash ids stands for."""


class MeasureSettings(TraceSettings, ArrivalSettings):
    """How one server is measured."""

    workload: Several = []
    """single, long, chat, mixed, poisson, prefix, trace or goodput; or on real text, prose, code,
    edit or agent. Repeat it, or use commas. --trace adds trace. Default: the first four."""
    repeats: int = Field(1, ge=1)
    """How often to run each workload. Figures are medians."""
    seed: int | None = None
    """Send the same prompts as another invocation with this seed. A cache may then know them."""
    model: str | None = None
    """The model to ask for. Default: the first that /v1/models lists."""
    api_key: Several = Field([], repr=False)
    """Sent to every server as a bearer token. Of several, the first is used."""
    timeout_s: float = Field(600, gt=0)
    """A request that takes longer has failed."""


class BenchSettings(MeasureSettings):
    url: Several = []
    """A server, with or without /v1. Repeat it to compare several. Default: http://127.0.0.1:8000,
    or none with --load."""
    label: Repeated = []
    """A name for each --url, in the same order. Default: its host and port."""
    load: Repeated = []
    """A file that --output wrote, to show beside what is measured. Repeat it for several."""
    output: str | None = None
    """Write the results to this file as JSON, after every measurement."""
    plot: str | None = None
    """Draw the results into this .png, .svg or .pdf file."""
    format: Literal["table", "json"] = "table"
    """What to print."""
