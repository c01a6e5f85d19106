"""The `python` blocks of the README and docs/. A page's blocks run in order, as one program."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import pinflow
from support import ROOT, TORCH_DEVICE, ramp, run_python

BLOCKS = json.loads(run_python(ROOT / "scripts/doc_blocks.py", "python").stdout)
torch = pytest.importorskip("torch")


def given_to_the_reference() -> dict[str, Any]:
    h5py = pytest.importorskip("h5py")
    volume = ramp(4, 512, 512)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    pinflow.save("model.safetensors", model.state_dict(), sync=False)
    for path in ("frames.h5", "scan.h5::entry/data/data", "scan.zarr", "scan.tif"):
        pinflow.save(path, pinflow.upload(volume), sync=False)
    with h5py.File("set.h5", "w") as file:
        file["images"] = ramp(600, 8, 8)
    return {
        "pinflow": pinflow,
        "torch": torch,
        "volume": volume % 1000,
        "next_volume": volume,
        "frame": volume[0],
        "tensor": torch.zeros(volume.shape, device=TORCH_DEVICE),
        "h5": h5py.File("set.h5"),
        "labels": np.arange(600),
        "model": model,
        "process": pinflow.upload,
        "train": lambda *batch: [pinflow.download(array) for array in batch],
    }


def given_a_model_folder() -> dict[str, Any]:
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    transformers.LlamaForCausalLM(config).save_pretrained("model-folder")
    words = tokenizers.models.WordLevel({str(number): number for number in range(50)}, "3")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words),
        model_input_names=["input_ids", "attention_mask"],
    )
    tokenizer.save_pretrained("model-folder")
    return {}


#: For a page, a function that makes the files and gives the names that the page does not define.
GIVEN = {
    "docs/python.md": given_to_the_reference,
    "docs/run-a-large-model.md": given_a_model_folder,
}


@pytest.mark.parametrize("page", sorted({block["page"] for block in BLOCKS}))
def test_the_page_runs(page: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    names = GIVEN.get(page, dict)()
    for block in BLOCKS:
        if block["page"] == page:
            # The empty lines give a traceback the page's line numbers.
            exec(compile("\n" * block["line"] + block["code"], ROOT / page, "exec"), names)
