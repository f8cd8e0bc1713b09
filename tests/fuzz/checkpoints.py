"""A checkpoint's configs, index and safetensors header. It loads, or StartupError says why not."""

import contextlib
import json
import shutil

from harness.checkpoints import write_tiny_checkpoint
from kvrelay.loading.loader import load_model
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import EngineSettings
from tests.fuzz.mutate import damaged, mutated
from tests.support.families import VARIANTS
from tests.support.formats import FORMATS, write_format

_SHARD, _INDEX = "shard.safetensors", "model.safetensors.index.json"


@contextlib.contextmanager
def target(folder, *, quick):
    models = [
        write_format(folder / f"format {name}", name)[0]
        for name in (["gptq", "compressed int4"] if quick else FORMATS)
    ]
    for name, (family, config) in () if quick else VARIANTS.items():
        models.append(write_tiny_checkpoint(folder / name, family, **config))
    for model in models:
        shutil.move(model / "model.safetensors", model / _SHARD)
        header, _ = _split((model / _SHARD).read_bytes())
        names = header.keys() - {"__metadata__"}
        index = {"metadata": {}, "weight_map": dict.fromkeys(sorted(names), _SHARD)}
        (model / _INDEX).write_text(json.dumps(index))
        (model / "generation_config.json").write_text('{"eos_token_id": [1, 2], "top_k": 5}')
        _load(model)
    donors = [json.loads((model / "config.json").read_text()) for model in models]
    yield lambda rng: _check(rng, rng.choice(models), [rng.choice(donors)])


def _split(data):
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def _load(model):
    sizes = {"max_model_len": 32, "kv_blocks": 4, "threads": 1}
    load_model(EngineSettings(model=str(model), private_weights=True, **sizes))


def _changed_header(header, rng):
    """The library refuses most damage, so half of it keeps a tensor's size."""
    if rng.randrange(2):
        return mutated(header, rng)
    name = rng.choice(sorted(header.keys() - {"__metadata__"}))
    tensor = header.pop(name)
    shape, dtype = tensor["shape"], tensor["dtype"]
    other_type = {"BF16": "I16", "F16": "U16", "F32": "I32", "I32": "F32"}.get(dtype, "I8")
    changes = [{"shape": shape[::-1]}, {"shape": [1, *shape]}, {"dtype": other_type}, {}]
    change = rng.choice(changes)
    return header | {name if change else name[: rng.randrange(len(name))]: tensor | change}


def _check(rng, model, donors):
    file = model / rng.choice(
        ["config.json"] * 4 + ["generation_config.json", _INDEX, _SHARD, _SHARD]
    )
    original = file.read_bytes()
    if file.name == _SHARD:
        header, tensors = _split(original)
        text = damaged(json.dumps(_changed_header(header, rng)).encode(), rng)
        content = len(text).to_bytes(8, "little") + text + tensors
    else:
        fields = json.loads(original)
        if "quantization_config" in fields and rng.randrange(2):
            fields["quantization_config"] = mutated(fields["quantization_config"], rng)
        else:
            fields = mutated(fields, rng, donors)
        content = damaged(json.dumps(fields).encode(), rng)
    file.write_bytes(content)
    try:
        with contextlib.suppress(StartupError):
            _load(model)
    finally:
        file.write_bytes(original)
