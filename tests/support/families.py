"""For each family, and each option that changes its arithmetic: a config of a tiny model."""

from typing import Any

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e3,
    "factor": 32.0,
    "original_max_position_embeddings": 64,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e3,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.4, 1.7, 2.0],
    "long_factor": [1.5, 3.0, 6.0, 11.0, 20.0, 32.0],
}
WINDOW = {"use_sliding_window": True, "sliding_window": 21}
GEMMA3 = {
    "head_dim": 32,
    "query_pre_attn_scalar": 48,
    "sliding_window": 21,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e3, "factor": 8.0},
    },
}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 21}
DELTA_NET = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 8,
}
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {}),
    "llama3 scaling": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 5e4}}),
    "llama biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
    "llama tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama odd sizes": ("llama", {"head_dim": 10, "vocab_size": 331, "intermediate_size": 601}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral window": ("mistral", {"sliding_window": 21}),
    "qwen2": ("qwen2", {"sliding_window": 21}),
    "qwen2 window": ("qwen2", WINDOW | {"max_window_layers": 1}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3 window and biases": (
        "qwen3",
        WINDOW | {"layer_types": ["sliding_attention", "full_attention"], "attention_bias": True},
    ),
    "qwen3 yarn": ("qwen3", {"rope_parameters": YARN}),
    "llama yarn with every option": (
        "llama",
        {
            "rope_parameters": YARN
            | {
                "beta_fast": 4,
                "beta_slow": 0.5,
                "truncate": False,
                "mscale": 2.0,
                "mscale_all_dim": 0.7,
            }
        },
    ),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 12.0,
            "attention_multiplier": 0.125,
            "residual_multiplier": 1.7,
            "logits_scaling": 0.8,
            "attention_bias": True,
        },
    ),
    "qwen3.5": ("qwen3_5_text", DELTA_NET),
    "qwen3.5 one head, last layer recurrent": (
        "qwen3_5_text",
        DELTA_NET
        | {
            "num_hidden_layers": 2,
            "layer_types": ["full_attention", "linear_attention"],
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 1,
            "linear_value_head_dim": 83,
            "linear_conv_kernel_dim": 3,
            "attention_bias": True,
        },
    ),
    "qwen3.5 experts": (
        "qwen3_5_moe_text",
        DELTA_NET
        | {
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 32,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 48,
        },
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "tie_word_embeddings": True}),
    "smollm3 window": ("smollm3", WINDOW | {"no_rope_layers": [0, 1]}),
    "gemma3": ("gemma3_text", GEMMA3 | {"tie_word_embeddings": True}),
    "gemma3 wide heads": ("gemma3_text", GEMMA3 | {"head_dim": 256, "query_pre_attn_scalar": 256}),
    "gpt_oss": (
        "gpt_oss",
        {
            "head_dim": 16,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "intermediate_size": 32,
            "sliding_window": 21,
            "swiglu_limit": 1.5,
            "rope_parameters": YARN | {"truncate": False},
        },
    ),
    "granitemoe": (
        "granitemoe",
        {
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
            "attention_multiplier": 0.125,
            "residual_multiplier": 1.7,
        },
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 21}),
    "qwen3_moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe with a dense layer": ("qwen3_moe", QWEN_EXPERTS | {"mlp_only_layers": [1]}),
    "phi3": ("phi3", {"sliding_window": 21}),
    "phi3 longrope": (
        "phi3",
        {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64},
    ),
}
UNLIKE_LLAMA = ["qwen3_moe", "gemma3", "gpt_oss", "qwen3.5 one head, last layer recurrent"]
"""A variant for each kind of layer that Llama lacks."""
