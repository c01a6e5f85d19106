"""The two ways of examples/generate.py, against transformers' own loading."""

import runpy

import pytest

from support import DEVICE, ROOT, TORCH_DEVICE

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def assert_both_generate_as_transformers_does(folder, ids):
    recipes = runpy.run_path(ROOT / "crates/pinflow-python/examples/generate.py")
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}

    def logits(model):
        return model.generate(ids.to(model.device), do_sample=False, **options).logits

    expected = logits(transformers.AutoModelForCausalLM.from_pretrained(folder).to(TORCH_DEVICE))
    for recipe in ("resident", "offloaded"):
        torch.testing.assert_close(logits(recipes[recipe](str(folder))), expected, rtol=0, atol=0)


def test_a_sharded_model_with_tied_weights(tmp_path):
    sizes = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=True)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_both_generate_as_transformers_does(tmp_path, torch.randint(300, (1, 7)))


@pytest.mark.skipif(DEVICE != "host", reason="it downloads a model, and is run on host")
def test_a_real_model():
    from huggingface_hub import hf_hub_download

    files = [hf_hub_download(REAL_MODEL, name) for name in ("config.json", "model.safetensors")]
    folder = files[0].removesuffix("config.json")
    assert_both_generate_as_transformers_does(folder, torch.tensor([[504, 3575, 282, 4649, 314]]))
