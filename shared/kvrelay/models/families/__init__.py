"""The model families, by the `model_type` of their config.json. `base` says how to write one."""

from kvrelay.models.families.base import Family
from kvrelay.models.families.gemma3 import Gemma3
from kvrelay.models.families.gpt_oss import GptOss
from kvrelay.models.families.granite import Granite
from kvrelay.models.families.granitemoe import GraniteMoe
from kvrelay.models.families.llama import Llama
from kvrelay.models.families.mistral import Mistral
from kvrelay.models.families.mixtral import Mixtral
from kvrelay.models.families.phi3 import Phi3
from kvrelay.models.families.qwen2 import Qwen2
from kvrelay.models.families.qwen3 import Qwen3
from kvrelay.models.families.qwen3_5 import Qwen35, Qwen35Moe
from kvrelay.models.families.qwen3_moe import Qwen3Moe
from kvrelay.models.families.smollm3 import SmolLm3
from kvrelay.models.wrappers import Wrapper

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "granite": Granite,
    "smollm3": SmolLm3,
    "phi3": Phi3,
    "granitemoe": GraniteMoe,
    "mixtral": Mixtral,
    "qwen3_moe": Qwen3Moe,
    "gemma3_text": Gemma3,
    "gpt_oss": GptOss,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
}
WRAPPERS: dict[str, Wrapper] = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", "gemma3_text"),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
}
