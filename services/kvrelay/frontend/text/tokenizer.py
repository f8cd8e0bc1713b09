"""Has transformers load a checkpoint's tokenizer, so that a text gets the ids that it gives.

AutoTokenizer would import torch, which takes longer than the rest of a frontend's start. So the
class is chosen here. Of those that the served families use, only Llama's has to replace what
tokenizer.json says.
"""

import json
import tempfile
from pathlib import Path

import transformers
from tokenizers import Tokenizer

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.files import read_json, read_text


def load_tokenizer(file: Path) -> tuple[Tokenizer, int | None]:
    """From tokenizer.json and the files beside it: the tokenizer, and the id of its EOS."""
    folder, source = file.parent, read_text(file)
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    for name, value in settings.items():
        if name.endswith("_token") and isinstance(value, dict):
            value.setdefault("__type", "AddedToken")  # Hand-written configs leave this out.
    declared = str(settings.get("tokenizer_class")).removesuffix("Fast")
    is_llama = read_json(folder / "config.json", optional=True).get("model_type") == "llama"
    # Some byte-level checkpoints declare this class too, which would garble them.
    rebuilt = is_llama and declared == "LlamaTokenizer" and '"ByteLevel"' not in source
    kind = transformers.LlamaTokenizer if rebuilt else transformers.TokenizersBackend
    special_tokens = read_json(folder / "special_tokens_map.json", optional=True)
    # It is given copies, since it refuses a byte-order mark in any file that it finds.
    with tempfile.TemporaryDirectory() as copies:
        for name, text in (
            ("tokenizer.json", source),
            ("tokenizer_config.json", json.dumps(settings)),
            ("special_tokens_map.json", json.dumps(special_tokens)),
        ):
            Path(copies, name).write_text(text, encoding="utf-8")
        try:
            loaded = kind.from_pretrained(copies, local_files_only=True, split_special_tokens=False)
        except Exception as error:  # The tokenizers library raises a bare Exception.
            cause = str(error).partition("\n")[0]
            raise StartupError(f"cannot read {file} with its config: {cause}") from error
    tokenizer: Tokenizer = loaded.backend_tokenizer
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer, loaded.eos_token_id
