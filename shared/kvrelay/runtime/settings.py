"""Every option, declared once. A field `a_b` is the flag `--a-b` and the variable `KVRELAY_A_B`."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from kvrelay.runtime.tenants import Tenant, tenants_by_key

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MEMORY_BUDGET_MB = 512

_MULTIPLES = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_DTYPE_ALIASES = {"half": "float16", "float": "float32", "fp8_e4m3": "fp8"}
_DEFAULT_PORT = re.compile(r"^(?:(http://.+):80|(https://.+):443)$")


def _split_at(separator: str) -> BeforeValidator:
    def split(value: str | list[str]) -> list[str]:
        joined = value if isinstance(value, str) else separator.join(value)
        return [item.strip() for item in joined.split(separator) if item.strip()]

    return BeforeValidator(split)


def _by_device(cpu: int, gpu: int) -> Callable[[dict[str, Any]], int]:
    return lambda given: cpu if given.get("device") == "cpu" else gpu


Several = Annotated[list[str], NoDecode, _split_at(",")]
Lines = Annotated[list[str], NoDecode, _split_at("\n"), PlainSerializer(lambda v: "\n".join(v))]
"""Several values that may hold commas. A variable has one on each line."""
Port = Annotated[int, Field(ge=0, le=65535)]


class ServiceSettings(BaseSettings):
    """What every service has."""

    model_config = SettingsConfigDict(
        env_prefix="KVRELAY_",
        env_ignore_empty=True,
        frozen=True,
        str_strip_whitespace=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    model: str = DEFAULT_MODEL
    """A Hugging Face model name, or a folder with config.json and safetensors."""
    revision: str | None = None
    """The model's branch, tag or commit."""
    max_model_len: int | None = Field(None, ge=2)
    """The longest prompt plus answer, in tokens, such as 4096 or 32k. Default: the model's."""
    host: str = "127.0.0.1"
    """The address to listen on."""
    redis_url: str | None = Field(None, repr=False)
    """The cluster's Redis: redis://[[user]:password@]host:port/db, or rediss:// for TLS."""
    cluster_secret: str | None = Field(None, min_length=16, repr=False)
    """Authenticates and encrypts control messages. Give every service the same one."""
    allow_insecure: bool = False
    """Listen beyond loopback without a cluster secret."""
    heartbeat_timeout_s: float = Field(1.5, ge=0.5)
    """A peer that is silent for this long counts as lost."""
    drain_timeout_s: float = Field(120, ge=0)
    """After SIGTERM, how long to go on with running requests."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to log."""
    log_format: Literal["text", "json"] = "text"
    """json writes one object per line, with the request and room where there is one."""

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _read_length(cls, value: object) -> object:
        text = str(value).strip()
        if short := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", text):
            return int(Decimal(short[1]) * _MULTIPLES[short[2]])
        return None if text in ("auto", "-1") else value


class ServingSettings(ServiceSettings):
    """What frontends and workers have, and the operator does not."""

    memory_budget_mb: int = Field(DEFAULT_MEMORY_BUDGET_MB, ge=64)
    """What requests hold in a process: a frontend's bodies and answers, a worker's grammars."""

    @property
    def memory_budget_bytes(self) -> int:
        return self.memory_budget_mb * 2**20


class FrontendSettings(ServingSettings):
    port: Port = 8000
    """The HTTP port."""
    served_model_name: Lines = []
    """The model's name in the API. Repeat it for aliases. Default: the value of --model."""
    allowed_origins: Several = []
    """An origin whose web pages may call the API, or * for all. Repeat it, or use commas."""
    chat_template: str | None = None
    """A Jinja file to use in place of the model's chat template."""
    quote_control_tokens: bool = False
    """Keep a control token that a chat message spells, such as <|im_end|>, as plain text."""
    generation_config: bool = False
    """Take sampling defaults from the model's generation_config.json."""
    api_key: Several = Field([], repr=False)
    """A key that clients must send. Repeat it, or separate several with commas."""
    tenant: Several = Field([], repr=False)
    """A key with a name, a weight or limits, as 'name=a key=K weight=2'. Repeat it for more."""
    admin_key: Several = Field([], repr=False)
    """A key for the routes that list or change the cluster."""
    worker_address: Several = []
    """A worker's control address (tcp://host:port), for a cluster without Redis."""
    disaggregate: Literal["auto", "always", "never"] = "auto"
    """Whether prompts go through prefill. auto skips it for short ones, and while it is empty."""
    max_attempts: int = Field(3, ge=1)
    """How many times in a row a sub-request may be tried without progress."""
    max_pending: int = Field(2048, ge=1)
    """The most choices (prompts times n) that a frontend shares out. The excess gets 429."""
    pool_wait_s: float = Field(60, ge=0)
    """How long a request waits while a pool has no worker that can take it."""
    request_timeout_s: float = Field(3600, gt=0)
    """The deadline of each request."""
    session_ttl_s: int = Field(3600, ge=1)
    """How long a session outlives its last use."""
    response_ttl_s: int = Field(86400, ge=1)
    """How long a stored response is kept once it has ended."""
    response_store_mb: int = Field(128, ge=0)
    """The most that all stored responses take. The oldest make room. 0 stores none."""

    @property
    def model_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.served_model_name)) or (self.model,)

    @property
    def tenants(self) -> dict[str, Tenant]:
        """By key, for every key that clients may send."""
        return tenants_by_key(self.tenant, self.api_key)

    @field_validator("tenant")
    @classmethod
    def _check_tenants(cls, entries: list[str]) -> list[str]:
        tenants_by_key(entries)
        return entries

    @field_validator("allowed_origins")
    @classmethod
    def _as_browsers_send_them(cls, origins: list[str]) -> list[str]:
        for origin in origins:
            if not re.fullmatch(r"\*|null|[\w+.-]+://[^/*\s]+/?", origin):
                raise ValueError(f"{origin!r} is not * or an origin such as https://example.com")
        return [_DEFAULT_PORT.sub(r"\1\2", each.lower().removesuffix("/")) for each in origins]


class EngineSettings(ServingSettings):
    """What `up` passes on to its workers."""

    device: str = Field("cpu", pattern=r"^(cpu|cuda(:\d+)?)$")
    """cpu, cuda or cuda:N."""
    backend: Literal["auto", "native", "triton", "torch"] = "auto"
    """The kernels. auto is native on the CPU, and triton on CUDA."""
    deterministic: bool = False
    """On a GPU, give the same bits in any batch, at some cost in speed. Native kernels do."""
    enforce_eager: bool = False
    """Use no CUDA graphs."""
    kernel_tuning: Literal["auto", "off"] = "auto"
    """On a GPU, search for faster kernels at the first start. off keeps the first release's."""
    load_format: Literal["safetensors", "dummy"] = "safetensors"
    """dummy makes random weights from config.json alone, for benchmarks."""
    tensor_parallel_size: int = Field(1, ge=1)
    """How many processes, each with a GPU of its own on CUDA, share one worker's model."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The type to which weights are converted at load. auto follows the checkpoint."""
    quantization: Literal["none", "int8", "fp8"] = "none"
    """Round the weights to a byte each as they load. int8 is for the native CPU backend alone."""
    fp8_activations: Literal["auto", "on", "off"] = "auto"
    """Round to FP8 what FP8 weights multiply, as tensor cores need. auto: where a GPU has those."""
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """fp8 halves the KV pool's blocks and each handoff. The native CPU backend refuses it."""
    exact_weights: bool = False
    """On the CPU, multiply bfloat16 weights in fp32 and not in 16-bit fixed point. It is slower."""
    private_weights: bool = False
    """Keep a copy of the packed weights in each CPU worker, in place of one for the whole host."""
    threads: int | None = Field(None, ge=1)
    """The most compute threads per worker. Default: every core. Busy workers on a host share."""
    block_size: int = Field(16, ge=1, le=1024)
    """Tokens per KV block."""
    kv_blocks: int | None = Field(None, ge=2)
    """KV blocks per worker. Default: four full contexts on the CPU, and what fits on a GPU."""
    host_cache_gb: float = Field(0, ge=0, le=1e6)
    """Host memory in which each worker keeps evicted KV blocks, in GB over all of its ranks."""
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1)
    """The share of a GPU's memory for the model and the KV pool."""
    refuse_tcp: bool = False
    """Pair with no worker that KV blocks could reach only over TCP."""
    return_kv: Literal["auto", "always", "never"] = "auto"
    """Whether prefill takes a last answer's KV from decode. auto does if computing it is slower."""
    max_num_seqs: int = Field(default_factory=_by_device(64, 512), ge=1)
    """The most sequences that a worker runs at once. Default: 64, or 512 on a GPU."""
    max_num_batched_tokens: int = Field(default_factory=_by_device(256, 8192), ge=1)
    """The most tokens in one step; longer prompts go in chunks. Default: 256, or 8192 on a GPU."""
    decode_prompt_tokens: int = Field(default_factory=_by_device(32, 512), ge=1)
    """The most prompt tokens and drafts beside streams in a step. Default: 32, or 512 on a GPU."""
    speculation: Literal["auto", "always", "off"] = "auto"
    """Check guessed tokens: where that is faster, always (for tests), or never. Same answers."""
    draft_model: str | None = None
    """A small model with the same vocabulary, which guesses tokens on decode workers."""
    max_waiting: int = Field(2048, ge=1)
    """The most sub-requests that wait on one worker."""
    step_timeout_s: float = Field(120, gt=0)
    """A worker whose step takes longer is stuck: it fails its health check and loses its work."""

    @property
    def host_cache_bytes(self) -> int:
        return round(self.host_cache_gb * 1e9)

    @field_validator("dtype", "kv_cache_dtype", mode="before")
    @classmethod
    def _read_dtype(cls, value: object) -> object:
        return _DTYPE_ALIASES.get(str(value).strip(), value)


class WorkerSettings(EngineSettings):
    port: Port = 0
    """The HTTP port of /health, /ready and /metrics. 0 takes a free one."""
    control_port: Port = 0
    """The ZeroMQ port. 0 takes a free one."""
    advertise_host: str | None = None
    """The address at which other services reach this one. Default: --host, or this machine's."""
    node: str = ""
    """The machine's name. Frontends prefer a pair of workers on one."""


class UpSettings(FrontendSettings, EngineSettings):
    prefill: int = Field(1, ge=0)
    """How many prefill workers to run. With 0, decode workers compute the prompts."""
    decode: int = Field(1, ge=1)
    """How many decode workers to run."""
    prefill_tensor_parallel_size: int | None = Field(None, ge=1)
    """--tensor-parallel-size for the prefill pool alone."""
    decode_tensor_parallel_size: int | None = Field(None, ge=1)
    """--tensor-parallel-size for the decode pool alone."""
    frontends: int = Field(1, ge=1)
    """How many frontends to run. Frontend k listens on port + k."""
