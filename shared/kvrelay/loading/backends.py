"""Which device and which kernels the settings ask for, and whether this machine has them."""

import os
from functools import partial

import torch

from kvrelay.kernels.fp8 import FP8, has_tensor_cores
from kvrelay.kernels.ops import AnyBackend, FixedPoint
from kvrelay.kernels.reference import TorchBackend
from kvrelay.models.config import ModelConfig
from kvrelay.models.spec import ModelSpec
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.machine import usable_cores
from kvrelay.runtime.settings import EngineSettings


def is_native(settings: EngineSettings) -> bool:
    return settings.device == "cpu" and settings.backend in ("auto", "native")


def find_device(settings: EngineSettings, rank: int = 0) -> torch.device:
    if settings.deterministic and settings.backend == "torch":
        raise StartupError(
            "--deterministic rules out --backend torch, whose bits depend on the batch: "
            "use --backend auto"
        )
    if settings.quantization == "int8" and not is_native(settings):
        raise StartupError(
            "--quantization int8 needs the native kernels: "
            "use --device cpu and --backend auto, or else --quantization fp8"
        )
    if settings.kv_cache_dtype == "fp8" and is_native(settings):
        raise StartupError(
            "the native CPU kernels keep KV in float16: leave out --kv-cache-dtype fp8, "
            "or use --device cuda or --backend torch"
        )
    if settings.fp8_activations == "on" and is_native(settings):
        raise StartupError(
            "the native CPU kernels multiply FP8 weights in fp32: leave out --fp8-activations on, "
            "or use --device cuda or --backend torch"
        )
    if settings.quantization != "none" and settings.exact_weights:
        raise StartupError(f"--exact-weights rules out --quantization {settings.quantization}")
    if settings.device == "cpu":
        return torch.device("cpu")
    if settings.backend == "native":
        raise StartupError("--backend native runs only on the CPU: with CUDA, use --backend triton")
    if not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else "this build of torch lacks it"
        raise StartupError(f"--device {settings.device} needs CUDA, but {cause}")
    first, gpus = _first_gpu(settings), torch.cuda.device_count()
    if first >= gpus:
        raise StartupError(f"--device {settings.device} does not exist: CUDA sees {gpus} GPUs")
    if (last := first + settings.tensor_parallel_size - 1) >= gpus:
        raise StartupError(
            f"--device {settings.device} with a tensor-parallel size of "
            f"{settings.tensor_parallel_size} needs GPUs {first} to {last}, but CUDA sees {gpus}"
        )
    return torch.device("cuda", first + rank)


def _first_gpu(settings: EngineSettings) -> int:
    return int(settings.device.partition(":")[2] or 0)


def rounds_activations(settings: EngineSettings) -> bool:
    """Whether FP8 weights multiply FP8 activations. It changes answers, so no timing has a say."""
    if settings.fp8_activations != "auto":
        return settings.fp8_activations == "on"
    if settings.device == "cpu" or settings.backend == "torch":
        return False
    gpus = range(_first_gpu(settings), _first_gpu(settings) + settings.tensor_parallel_size)
    return all(has_tensor_cores(torch.device("cuda", gpu)) for gpu in gpus)


def choose_dtype(settings: EngineSettings, config: ModelConfig) -> torch.dtype | None:
    """The type in which to read matrices. None leaves it to the checkpoint."""
    asked: torch.dtype | None = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    # Elsewhere, activations have the type of the weights.
    fp32_activations = settings.device == "cpu" and settings.backend != "triton"
    if fp32_activations or not config.overflows_float16:
        return asked
    if asked == torch.float16:
        raise StartupError("this model's activations overflow float16: use --dtype bfloat16")
    return asked or (torch.float32 if config.dtype == "float32" else torch.bfloat16)


def make_backend(
    settings: EngineSettings, device: torch.device, spec: ModelSpec, dtype: torch.dtype
) -> AnyBackend:
    threads = settings.threads or usable_cores()
    if is_native(settings):
        return _native_backend(settings, spec.attention[0].head_dim, dtype, threads)
    kv_dtype = FP8 if settings.kv_cache_dtype == "fp8" else None
    if settings.backend != "torch":
        return _triton_backend(settings, device, dtype, kv_dtype)
    reference = partial(TorchBackend, device, fp8_activations=rounds_activations(settings))
    if device.type == "cuda":
        return reference(dtype, kv_dtype or dtype)
    threads = max(1, threads // settings.tensor_parallel_size)
    return reference(torch.float32, kv_dtype or torch.float16, threads)


def _triton_backend(
    settings: EngineSettings, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype | None
) -> AnyBackend:
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise StartupError("--backend triton needs --device cuda, or TRITON_INTERPRET=1")
    try:
        from kvrelay.kernels.triton import TritonBackend
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] != "triton":
            raise
        raise StartupError(
            "Triton is not installed: install the gpu extra, or use --backend torch"
        ) from error
    try:
        backend: AnyBackend = TritonBackend(
            device,
            dtype,
            settings.deterministic,
            kv_dtype=kv_dtype,
            fp8_activations=rounds_activations(settings),
        )
    except ValueError as error:
        raise StartupError(str(error)) from error
    return backend


def _native_backend(
    settings: EngineSettings, head_dim: int, dtype: torch.dtype, threads: int
) -> AnyBackend:
    # Imported here, so that the other backends run from a checkout that was never compiled.
    from kvrelay.kernels.cpu import backend as native

    if head_dim > native.MAX_HEAD_DIM:
        raise StartupError(
            f"the model's head_dim {head_dim} is above the native kernels' "
            f"{native.MAX_HEAD_DIM}: use --backend torch"
        )
    asked, supported = os.environ.get("KVRELAY_CPU_ISA"), native.instruction_sets()
    if asked and asked not in supported:
        raise StartupError(f"KVRELAY_CPU_ISA is {asked}, but this CPU runs {', '.join(supported)}")
    backend = native.NativeBackend(threads, asked, _fixed_point(settings, dtype))
    backend.share_cores(usable_cores())
    return backend


def _fixed_point(settings: EngineSettings, dtype: torch.dtype) -> FixedPoint | None:
    if settings.quantization == "int8":
        return "int8"
    return "int16" if dtype == torch.bfloat16 and not settings.exact_weights else None
