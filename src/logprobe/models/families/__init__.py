"""One short file for each family. The key is the config's `model_type`."""

from logprobe.models.families.base import Family
from logprobe.models.families.bert import Bert, Roberta
from logprobe.models.families.gemma import Gemma2, Gemma3
from logprobe.models.families.gpt2 import GPT2
from logprobe.models.families.gpt_neox import GPTNeoX
from logprobe.models.families.internlm2 import InternLM2
from logprobe.models.families.llama import Llama
from logprobe.models.families.mistral import Mistral
from logprobe.models.families.olmo2 import Olmo2
from logprobe.models.families.phi3 import Phi3
from logprobe.models.families.qwen import Qwen2, Qwen3, Qwen3Moe

FAMILIES: dict[str, type[Family]] = {
    "bert": Bert,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gpt2": GPT2,
    "gpt_neox": GPTNeoX,
    "internlm2": InternLM2,
    "llama": Llama,
    "mistral": Mistral,
    "olmo2": Olmo2,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}
