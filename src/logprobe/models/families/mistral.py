"""Mistral: Llama with a sliding window."""

from logprobe.models.families.llama import Llama


class Mistral(Llama):
    defaults = Llama.defaults | {
        "sliding_window": 4096,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    }

    def window(self, index: int) -> int:
        slides = self.config.get("sliding_window") and self.slides(index, default=True)
        return self.config.size("sliding_window") if slides else 0
