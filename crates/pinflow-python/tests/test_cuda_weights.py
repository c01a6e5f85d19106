"""offload and background transfers, where only a GPU shows what they do."""

import copy

import numpy as np
import pytest

import pinflow
from on_gpu import idle_device, stall, torch  # noqa: F401

LAYER = 2048 * 2048 * 4


def twins(layers=24):
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(layers)))
    return model.requires_grad_(False), copy.deepcopy(model).cuda()


def test_a_model_runs_in_a_third_of_its_size_beside_a_slow_stream():
    model, twin = twins()
    x = torch.randn(4, 2048, device="cuda")
    expected = twin(x)
    del twin
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 24 * LAYER // 3
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        handle = pinflow.offload(model)
        for layer in model[::3]:
            layer.register_forward_pre_hook(lambda *_: stall(5))
        assert all(torch.equal(model(x), expected) for _ in range(3))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert handle.report.route == "direct" and handle.report.bytes_staged < LAYER
    handle.remove()
    assert not any(p.is_pinned() for p in model.parameters())


def test_passes_in_changing_streams_are_right():
    model, twin = twins(8)
    pinflow.offload(model, keep=2 * LAYER)
    model[0].register_forward_pre_hook(lambda *_: stall(20))
    x, results = torch.randn(4, 2048, device="cuda"), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(), torch.cuda.Stream(), None] * 2:
        with torch.cuda.stream(stream):
            results.append(model(x))
    torch.cuda.synchronize()
    assert all(torch.equal(result, twin(x)) for result in results)


def test_a_model_on_the_gpu_leaves_it_and_comes_back():
    _, model = twins(8)
    x = torch.randn(4, 2048, device="cuda")
    with torch.no_grad():
        expected, before = model(x), torch.cuda.memory_allocated()
        handle = pinflow.offload(model)
        assert torch.cuda.memory_allocated() <= before - 8 * LAYER
        assert torch.equal(model(x), expected)
        with pytest.raises(RuntimeError, match=r"remove\(\)"):
            model.cpu()
        handle.remove()
        assert torch.equal(model(x), expected) and type(model[0].weight) is torch.nn.Parameter


def test_a_graph_capture_is_refused():
    model, twin = twins(2)
    pinflow.offload(model)
    x = torch.randn(4, 2048, device="cuda")
    with (
        pytest.raises(RuntimeError, match="cannot capture"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        model(x + 1)
    assert torch.equal(model(x), twin(x))


def test_background_transfers_follow_the_stream_and_do_not_wait_for_it():
    x, pinned = torch.zeros(1 << 22, device="cuda"), torch.zeros(1 << 22).pin_memory()
    out = torch.zeros_like(x)
    pinflow.start_download(x).wait(), pinflow.start_upload(pinned, framework="torch").wait()
    stall(300)
    pinned.copy_(x.fill_(1), non_blocking=True)
    before = out.clone()
    down, up = pinflow.start_download(x), pinflow.start_upload(pinned, framework="torch")
    into = pinflow.start_upload(np.full(1 << 22, 3, "f4"), out=out)
    x.fill_(2)
    assert not (down.done() or up.done() or into.done())
    assert (down.wait() == 1).all() and (up.wait() == 1).all() and (into.wait() == 3).all()
    assert not before.any()
