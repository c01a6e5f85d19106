"""The Llama-shaped bfloat16 model whose weights are saved, loaded and offloaded."""

from dataclasses import dataclass
from typing import Any

import torch

from context import Settings
from tensors import DEVICE

HEADS = 32
KEY_VALUE_HEADS = 8


@dataclass
class ModelShape:
    layers: int
    vocabulary: int
    hidden: int
    intermediate: int

    @staticmethod
    def of(settings: Settings) -> "ModelShape":
        if settings.is_full_size:
            return ModelShape(16, 65536, 4096, 14336)
        return ModelShape(4, 8192, 1024, 3584) if settings.has_gpu else ModelShape(4, 512, 256, 896)

    def build(self) -> Any:
        """The model on the device, with random weights."""
        from transformers import LlamaConfig, LlamaModel

        config = LlamaConfig(
            num_hidden_layers=self.layers,
            vocab_size=self.vocabulary,
            hidden_size=self.hidden,
            intermediate_size=self.intermediate,
            num_attention_heads=HEADS,
            num_key_value_heads=KEY_VALUE_HEADS,
            use_cache=False,
        )
        torch.set_default_dtype(torch.bfloat16)
        with torch.device(DEVICE):
            return LlamaModel(config).eval()

    def random_tensors(self) -> dict[str, Any]:
        """Tensors of the model's sizes on the device, without the time to import transformers."""
        key_value = self.hidden // HEADS * KEY_VALUE_HEADS
        layer = [self.hidden, key_value, key_value, self.hidden, *[self.intermediate] * 3, 1, 1]
        heights = [self.vocabulary, *layer * self.layers, 1]
        return {
            f"{index:03}": torch.randn(height, self.hidden, device=DEVICE, dtype=torch.bfloat16)
            for index, height in enumerate(heights)
        }
