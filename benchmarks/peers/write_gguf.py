"""Writes a checkpoint of SmolLM2, or of Granite with experts, as GGUF. It needs only `gguf`.

python write_gguf.py MODEL_FOLDER F16|Q8_0 OUT.gguf
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np


def read_bf16(path):
    """Yields each tensor as float32. numpy has no bfloat16, so safetensors could not load them."""
    data = np.memmap(path, mode="r")
    start = 8 + int(data[:8].view("<u8")[0])
    for name, entry in json.loads(bytes(data[8:start])).items():
        if name != "__metadata__":
            if entry["dtype"] != "BF16":
                sys.exit(f"{name} is {entry['dtype']}, and only BF16 is read")
            bits = data[start:][slice(*entry["data_offsets"])].view("<u2").astype("<u4") << 16
            yield name, np.asarray(bits).view("<f4").reshape(entry["shape"])


def split_experts(tensors):
    """Granite stores each expert's gate and up as one matrix, and llama.cpp as two."""
    for name, tensor in tensors:
        if "input_linear" in name:
            gate, up = np.split(tensor, 2, axis=1)
            yield f"blk.{name.split('.')[2]}.ffn_gate_exps.weight", gate
            yield f"blk.{name.split('.')[2]}.ffn_up_exps.weight", up
        else:
            yield name, tensor


def describe_granite(writer, config):
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


def write(folder, kind, out):
    config = json.loads((folder / "config.json").read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(out, config["model_type"])
    if granite := config["model_type"] == "granitemoe":
        describe_granite(writer, config)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.name}"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    vocab |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    special = {token["id"] for token in tokenizer["added_tokens"]}
    types = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact" if granite else "smollm")
    writer.add_token_list(sorted(vocab, key=vocab.get))
    writer.add_token_types(
        [types.CONTROL if i in special else types.NORMAL for i in range(len(vocab))]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    architecture = gguf.MODEL_ARCH.GRANITE_MOE if granite else gguf.MODEL_ARCH.LLAMA
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, tensor in split_experts(read_bf16(folder / "model.safetensors")):
        # llama.cpp rotates neighbouring pairs, where the checkpoint pairs a head's two halves.
        if count := heads.get(name.split(".")[-2]):
            halves = tensor.reshape(count, 2, -1, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        stored = kind if tensor.ndim > 1 and "router" not in name else gguf.GGMLQuantizationType.F32
        name = names.get_name(name, try_suffixes=(".weight",))
        writer.add_tensor(name, gguf.quants.quantize(tensor, stored), raw_dtype=stored)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[2].upper() not in ("F16", "Q8_0"):
        sys.exit(__doc__)
    write(Path(sys.argv[1]), gguf.GGMLQuantizationType[sys.argv[2].upper()], sys.argv[3])
