"""Readers that turn a quantized module's tensors into the kernels' one form, `Quantized`."""

import re
from collections.abc import Iterable, Mapping

from kvrelay.loading.formats.awq import Awq
from kvrelay.loading.formats.base import Reader
from kvrelay.loading.formats.fp8 import Fp8
from kvrelay.loading.formats.gptq import Gptq, GptqV2
from kvrelay.loading.formats.mxfp4 import Mxfp4
from kvrelay.loading.formats.pack_quantized import PackQuantized
from kvrelay.loading.tensors import TensorFiles
from kvrelay.models.quantization import Quantization, Storage
from kvrelay.models.table import Parameter

READERS: dict[Storage, type[Reader]] = {
    "fp8": Fp8,
    "mxfp4": Mxfp4,
    "awq": Awq,
    "gptq": Gptq,
    "gptq_v2": GptqV2,
    "pack-quantized": PackQuantized,
}

# Scales for activations and KV. kernels/fp8.py says how those are rounded here.
_UNUSED = re.compile(r"[._](input|output|activation|q|k|v|kv|prob)_(scale|zero_point)$")


def find_readers(
    files: TensorFiles, table: Iterable[Parameter], quantization: Quantization | None
) -> dict[str, Reader]:
    """By name, for the matrices that are stored quantized. May raise StartupError."""
    if quantization is None:
        return {}
    matrices, readers = [parameter for parameter in table if parameter.form == "matrix"], {}
    for storage, reader in READERS.items():
        if schemes := [scheme for scheme in quantization.schemes if scheme.storage == storage]:
            for matrix in matrices:
                if reader.is_stored(files, matrix.name):
                    readers[matrix.name] = reader(files, matrix, schemes)
    return readers


def accounted_for(files: TensorFiles, readers: Mapping[str, Reader]) -> set[str]:
    """The tensors that a checkpoint has because it is quantized."""
    names = {name for reader in readers.values() for name in reader.names}
    return names.union(filter(_UNUSED.search, files.headers))
