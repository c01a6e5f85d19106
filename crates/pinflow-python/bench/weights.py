"""Loading, saving and offloading a Llama-shaped bfloat16 model, beside the usual tools.

It needs a CUDA GPU, transformers and safetensors, and measures accelerate if that is installed.
"""

import argparse
import importlib.util
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaModel

import pinflow

TOKENS = (16, 8192)


def seconds(job: Callable[[], object], runs: int = 1) -> float:
    """The quickest of some runs."""
    times = []
    for _ in range(runs):
        torch.cuda.synchronize()
        start = time.perf_counter()
        job()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def llama(layers: int) -> Any:
    sizes = {"vocab_size": 65536, "hidden_size": 4096, "intermediate_size": 14336}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(**sizes, **heads, num_hidden_layers=layers, use_cache=False)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        return LlamaModel(config).eval()


def link_rate() -> float:
    pinned = torch.ones(1 << 30, dtype=torch.uint8, pin_memory=True)
    return float(pinned.nbytes) / seconds(lambda: pinned.cuda(non_blocking=True), 3)


def files(state: dict[str, Any], folder: Path, link: float) -> None:
    path = folder / "model.safetensors"
    small = {str(index): torch.ones(128 << 10, device="cuda") for index in range(6000)}

    def show(name: str, tensors: dict[str, Any], job: Callable[[], object], runs: int = 1) -> None:
        rate = sum(tensor.nbytes for tensor in tensors.values()) / seconds(job, runs)
        print(f"{name:44} {rate / 1e9:5.1f} GB/s, {rate / link:.2f} L", flush=True)

    for name, save in (
        ("save, safetensors", lambda: save_file(state, path)),
        ("save, pinflow, not synced", lambda: pinflow.save(path, state, sync=False)),
        ("save, pinflow", lambda: pinflow.save(path, state)),
    ):
        path.unlink(missing_ok=True)
        show(name, state, save)
    for what, tensors in (("the model", state), ("6,000 small tensors", small)):
        if tensors is small:
            pinflow.save(path, small, sync=False)
        show(f"load {what}, safetensors", tensors, lambda: load_file(path, "cuda:0"))
        show(f"load {what}, pinflow", tensors, lambda: pinflow.load(path, framework="torch"), 3)


def passes(model: Any, link: float) -> None:
    size = sum(parameter.nbytes for parameter in model.parameters())
    inputs = [torch.randint(65536, (1, count), device="cuda") for count in TOKENS]
    expected = [model(ids)[0] for ids in inputs]
    print(f"{size / 1e9:.2f} GB, which the link moves in {size / link * 1e3:.0f} ms")

    def show(name: str, set_up: Callable[[], Any]) -> Any:
        handles, host = [], resident_bytes()
        line = f"{name:24} set-up {seconds(lambda: handles.append(set_up())):4.2f} s"
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        for ids, result in zip(inputs, expected, strict=True):
            if not torch.equal(model(ids)[0], result):
                raise SystemExit(f"{name} gives other results")
            if ids is inputs[0]:
                line += f", {(torch.cuda.max_memory_allocated() - before) / 1e9:.2f} GB more GPU"
            # In a row, so that no pass begins with weights that were fetched during a pause.
            mean = seconds(lambda ids=ids: [model(ids) for _ in range(6)]) / 6  # type: ignore[misc]
            line += f", {ids.numel()} tokens {mean * 1e3:4.0f} ms"
        print(f"{line}, {(resident_bytes() - host) / 1e9:.2f} GB more RAM", flush=True)
        return handles[0]

    show("resident", lambda: None)
    model.cpu()
    show("pinflow", lambda: pinflow.offload(model)).remove()
    show("pinflow, half kept", lambda: pinflow.offload(model, keep=size // 2)).remove()
    pinflow.set_pinned_budget("256MiB")
    show("pinflow, staged", lambda: pinflow.offload(model)).remove()
    if importlib.util.find_spec("accelerate"):
        import accelerate

        show("accelerate", lambda: accelerate.cpu_offload(model, execution_device="cuda:0"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--folder", help="where the files go")
    parser.add_argument("--only", choices=["files", "passes"])
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    model, link = llama(options.layers), link_rate()
    print(f"{torch.cuda.get_device_name()}, L = {link / 1e9:.1f} GB/s")
    if options.only != "passes":
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            files(model.state_dict(), Path(folder), link)
    if options.only != "files":
        passes(model, link)


if __name__ == "__main__":
    main()
