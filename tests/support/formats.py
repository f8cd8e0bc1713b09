"""For each quantized format, and each option that changes how it is read: a tiny checkpoint."""

import re

import torch

from harness import quantized as q
from harness.checkpoints import write_tiny_checkpoint
from tests.support.families import VARIANTS

# Two ranks cut the MLP within a group of 128, and the last block of 128 is a partial one.
SIZES = {"hidden_size": 128, "intermediate_size": 320, "head_dim": 64}
LLAMA = "llama", SIZES | {"attention_bias": True}
PHI3 = "phi3", {"hidden_size": 128, "intermediate_size": 160}
MIXTRAL = "mixtral", {"num_local_experts": 4, "intermediate_size": 72}
QWEN3_MOE = (
    "qwen3_moe",
    SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
)
GRANITE_MOE = "granitemoe", {"num_local_experts": 4, "attention_multiplier": 0.125}
GPT_OSS = (
    "gpt_oss",
    {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96},
)

# One module stays in bf16, between the two with which it is fused.
MOST = r"(?!.*0\.self_attn\.k_proj).*(_proj|\.w\d|_linear)\.weight"
FP8_BLOCKS = q.fp8(
    {"quant_method": "fp8", "weight_block_size": [128, 128]}, "_scale_inv", (128, 128)
)


def compressed_fp8(block, **weights):
    config = q.compressed_tensors("float-quantized", "float", 8, **weights)
    return q.fp8(config, "_scale", block, torch.bfloat16)


FORMATS = {
    "fp8 blocks": (LLAMA, FP8_BLOCKS, MOST),
    "fp8 tensor": (LLAMA, q.fp8({"quant_method": "fp8"}, "_scale", (None, None)), MOST),
    "fp8 experts": (QWEN3_MOE, FP8_BLOCKS, MOST),
    "fp8 hybrid": (VARIANTS["qwen3.5 experts"], FP8_BLOCKS, f"{MOST}|.*in_proj_(qkv|z)"),
    "fp8 stacked experts": (GRANITE_MOE, compressed_fp8((1, None), strategy="channel"), MOST),
    "compressed fp8 tensor": (LLAMA, compressed_fp8((None, None), strategy="tensor"), MOST),
    "compressed fp8 channel": (PHI3, compressed_fp8((1, None), strategy="channel"), MOST),
    "compressed fp8 block": (
        LLAMA,
        compressed_fp8((32, 64), strategy="block", block_structure=[32, 64]),
        MOST,
    ),
    "mxfp4": (GPT_OSS, q.mxfp4(), r".*experts\.\w+_proj$"),
    "awq": (LLAMA, q.awq(64), MOST),
    "awq fused": (PHI3, q.awq(32), MOST),
    "awq experts but one": (MIXTRAL, q.awq(8), r"(?!.*0\.block_sparse_moe\.experts\.2)" + MOST),
    "gptq": (LLAMA, q.gptq(128, sym=True), f"{MOST}|lm_head"),
    "gptq desc_act": (LLAMA, q.gptq(32, desc_act=True), MOST),
    "gptq v2 channel": (LLAMA, q.gptq(-1, layout="gptq_v2"), MOST),
    "gptq desc_act experts": (MIXTRAL, q.gptq(16, desc_act=True), MOST),
    "compressed int4": (LLAMA, q.pack_quantized(64, symmetric=True), f"{MOST}|.*embed"),
    "compressed int4 zero points": (LLAMA, q.pack_quantized(32, symmetric=False), MOST),
    "compressed int4 actorder": (LLAMA, q.pack_quantized(64, symmetric=True, scattered=True), MOST),
}


def write_format(folder, name):
    """Returns the quantized checkpoint, and one with the same weights in fp32."""
    (family, config), writer, chosen = FORMATS[name]
    plain = write_tiny_checkpoint(folder / "plain", family, **config)
    return q.write_quantized(plain, folder / "model", writer, re.compile(chosen).match), plain
