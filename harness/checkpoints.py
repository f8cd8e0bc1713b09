"""Tiny random checkpoints, written by transformers, that load and run in milliseconds."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
EOS_TOKEN_ID = SPECIAL_TOKENS.index("<|im_end|>")
VOCAB_SIZE = 320

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_CORPUS = (
    "The user asks the assistant a question, and the assistant writes an answer. "
    "One worker reads the prompt while another worker streams tokens to the client. "
    "Hello world! Once upon a time there was a quick brown fox that jumped over the lazy dog. "
    "Café, naïve, 日本語, 🙂"
)


def write_tiny_checkpoint(
    folder: Path,
    architecture: str = "llama",
    *,
    seed: int = 0,
    nan_token: int | None = None,
    **config: Any,
) -> Path:
    """Write a bf16 model, its tokenizer and a ChatML template into `folder`, and return it.

    `config` overrides fields of the transformers config. A prompt that holds `nan_token` gets
    NaN logits from there on; so does an answer that happens to draw it.
    """
    # Imported here so that a test which only needs the constants above starts quickly.
    import torch
    import transformers

    fields: dict[str, Any] = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 112,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
        "bos_token_id": SPECIAL_TOKENS.index("<|im_start|>"),
        "pad_token_id": None,
        "eos_token_id": EOS_TOKEN_ID,
    }
    if architecture == "qwen3":
        fields["head_dim"] = 32
    model_config = transformers.AutoConfig.for_model(architecture, **(fields | config))
    model = transformers.AutoModelForCausalLM.from_config(model_config)

    # The usual initialisation leaves attention uniform and its output negligible, so that a model
    # with the wrong KV would still write the right text. Here every layer outweighs its input.
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if "norm" in name:
                # A norm that starts at 0 multiplies by 1 + its weights.
                parameter.copy_((1.2 if parameter.any() else 0.2) + 0.2 * noise)
            elif name.endswith("sinks"):
                parameter.copy_(2 + noise)
            elif name.endswith("A_log"):
                parameter.copy_(noise - 3)  # So that a state remembers tens of tokens.
            elif name.endswith("bias"):
                parameter.copy_(0.3 * noise)
            else:
                parameter.copy_(1.3 * noise / parameter.shape[-1] ** 0.5)
        if nan_token is not None:
            assert not model_config.tie_word_embeddings, "a tied head would make every logit NaN"
            model.get_input_embeddings().weight[nan_token] = torch.nan

    transformers.logging.disable_progress_bar()
    model.to(torch.bfloat16).save_pretrained(folder)
    _write_tokenizer(Path(folder), min(VOCAB_SIZE, model_config.vocab_size))
    return Path(folder)


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": _CHATML,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
