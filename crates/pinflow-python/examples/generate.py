"""Text from a transformers model: loaded straight to the GPU, or offloaded if it does not fit.

python generate.py HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is" [--offload]
"""

import argparse
import os
from typing import Any

import transformers
from huggingface_hub import snapshot_download

import pinflow


def resident(folder: str) -> Any:
    """The model, over weights that pinflow has read straight to the device."""
    state = pinflow.load(folder, framework="torch")
    device = next(iter(state.values())).device
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    # Without device_map, which needs accelerate, transformers would move the weights to the CPU.
    device_map = None if device.type == "cpu" else device
    return kind.from_pretrained(None, config=config, state_dict=state, device_map=device_map)


def offloaded(folder: str) -> Any:
    """The model, with its weights left in host memory."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    pinflow.offload(model)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("prompt")
    parser.add_argument("--offload", action="store_true")
    options = parser.parse_args()
    folder = options.model
    if not os.path.isdir(folder):
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    model = offloaded(folder) if options.offload else resident(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(options.prompt, return_tensors="pt").to(model.device)
    print(tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0]))


if __name__ == "__main__":
    main()
