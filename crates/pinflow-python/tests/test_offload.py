"""offload. Each model is compared, bit for bit, with its twin that lies on the device."""

import copy
import gc
import io
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

import pinflow
from support import TORCH_DEVICE, assert_holds, run_script

torch = pytest.importorskip("torch")
nn = torch.nn

WIDTH = 256
LAYER = WIDTH * WIDTH * 4


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def stack(layers=16):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))


@pytest.fixture(params=[False, True], ids=["plain", "packed"])
def pack(request):
    return request.param


def twins(make=stack, **options):
    """The offloaded model, its resident twin, and the handle."""
    torch.manual_seed(0)
    model = make().eval()
    twin = copy.deepcopy(model).to(TORCH_DEVICE)
    return model, twin, pinflow.offload(model, **options)


def packed_weights(model):
    return sum(p._backing.unit.packed is not None for p in model.parameters())


def inputs(*shape):
    return torch.randn(shape or (4, WIDTH), device=TORCH_DEVICE)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_device=False)


def layers_fetched(handle, run, passes=8):
    """The average of some passes, after the order has been learnt."""
    for _ in range(3):
        run()
    before = handle.report.bytes_read
    for _ in range(passes):
        run()
    return (handle.report.bytes_read - before) / passes / LAYER


@pytest.mark.parametrize(("keep", "layers"), [(0, 16), (8 * LAYER, 8), ("1GiB", 0)])
def test_a_pass_fetches_each_weight_that_is_not_kept_once(keep, layers, pack):
    model, twin, handle = twins(keep=keep, pack=pack)
    x = inputs()
    assert packed_weights(model) == layers * pack
    assert layers_fetched(handle, lambda: assert_same(model(x), twin(x))) == layers
    assert {p.device for p in model.parameters()} == {x.device}


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = stack()

    def forward(self, x, order):
        for index in order:
            x = self.layers[index](x)
        return x


def test_an_order_of_its_own_is_learnt_and_a_changing_one_stays_right():
    model, twin, handle = twins(Routed)
    x, order = inputs(), [9, 3, 14, 0, 7, 12, 3, 5, 1, 15, 2]
    assert layers_fetched(handle, lambda: model(x, order)) == len(order)
    for _ in range(20):
        order = torch.randint(16, (12,)).tolist()
        assert_same(model(x, order), twin(x, order))
    with pytest.raises(IndexError):
        model(x, [1, 2, 99])
    assert_same(model(x, order), twin(x, order))


def test_the_forecast_stops_at_a_choice_and_crosses_the_end_of_a_pass():
    from itertools import islice

    from pinflow._offload.planning import Forecast, kept

    forecast = Forecast("abcxyz")
    for item in "acxbacybaczbacxb":
        forecast.observe(item)
    assert "".join(islice(forecast.upcoming(), 9)) == "ac"
    assert kept([100] * 12, 400) == {2, 5, 8, 11}


class Mixed(nn.Module):
    """Ties, views, odd strides, buffers, and layers whose weights their parent uses."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 32), nn.Linear(32, 50)
        self.head.weight = self.embed.weight
        self.attention = nn.MultiheadAttention(32, 4, batch_first=True)
        self.conv = nn.Conv2d(9, 9, 3, padding=1).to(memory_format=torch.channels_last)
        self.norm, self.gru = nn.BatchNorm2d(9), nn.GRU(32, 32, batch_first=True)
        flat = torch.randn(3000)
        self.first = nn.Parameter(flat[4:1028].view(32, 32).T)
        self.overlapping = nn.Parameter(flat[1000:1064:2])
        self.phase = nn.Parameter(torch.randn(32, 32, dtype=torch.complex64))
        self.register_buffer("scale", torch.tensor(0.5))
        self.register_buffer("nothing", torch.empty(0, 32))

    def forward(self, ids):
        rows = self.embed.weight[:9]
        x = self.embed(ids) * self.scale + rows + self.overlapping + self.nothing.sum(0)
        x = self.attention(x, x, x)[0] @ self.first
        x = (x.to(torch.complex64) @ self.phase.mH + self.phase.conj().imag[0]).real
        x = self.norm(self.conv(x.reshape(-1, 9, 4, 8))).reshape(-1, 9, 32)
        x = self.gru(x)[0] + torch.einsum("ij->ji", self.first).reshape(-1)[:32]
        return self.head(x), rows


@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_any_use_of_a_weight_is_right(mode, pack, monkeypatch):
    monkeypatch.setattr("pinflow._offload.units._WORTH_PACKING", 1)
    model, twin, _ = twins(Mixed, pack=pack)
    batches = torch.randint(50, (3, 2, 9), device=TORCH_DEVICE)
    with mode():
        assert_same([model(ids) for ids in batches], [twin(ids) for ids in batches])
    assert model.head.weight is model.embed.weight
    assert model.conv.weight.stride() == twin.conv.weight.stride()


def test_autocast_is_right_and_keeps_no_casts(pack):
    model, twin, handle = twins(pack=pack)
    x = inputs()
    with torch.autocast(x.device.type, torch.bfloat16):
        expected = twin(x)
        assert layers_fetched(handle, lambda: assert_same(model(x), expected)) >= 15
    assert torch.is_autocast_cache_enabled()


def swap_data(model, w):
    old, model[0].weight.data = model[0].weight.data, w.clone()
    model[1].weight.data = old


EDITS = {
    "in place": lambda m, w: m[0].weight.mul_(w),
    "through .data": lambda m, w: m[0].weight.data.add_(w),
    "through a view": lambda m, w: m[0].weight.T[3:9].copy_(w[:6]),
    "by index": lambda m, w: m[0].weight.__setitem__(w > 0, 1),
    "as out=": lambda m, w: torch.add(w, m[5].weight, out=m[0].weight),
    "of several": lambda m, w: torch._foreach_mul_(list(m.parameters()), 1.5),
    "of .data": swap_data,
    "of the state": lambda m, w: m.state_dict()["0.weight"].neg_(),
    "of the state's .data": lambda m, w: m.state_dict()["0.weight"].data.neg_(),
    "loading": lambda m, w: m.load_state_dict({"0.weight": w.cpu()}, strict=False),
    "assigning": lambda m, w: m.load_state_dict({"0.weight": w.clone()}, False, assign=True),
    "a new parameter": lambda m, w: setattr(m[0], "weight", nn.Parameter(w.clone())),
    "a tied parameter": lambda m, w: setattr(m[0], "weight", nn.Parameter(m[1].weight.T)),
    "a new layer": lambda m, w: m.insert(2, nn.PReLU(WIDTH, device=w.device)),
    "a new type": lambda m, w: m.double(),
}


@pytest.mark.parametrize("keep", [0, "1GiB"])
@pytest.mark.parametrize("edit", EDITS)
def test_a_change_takes_effect_and_outlasts_remove(edit, keep, pack):
    model, twin, handle = twins(keep=keep, pack=pack)
    x, w = inputs(), inputs(WIDTH, WIDTH)
    model(x), model(x)
    EDITS[edit](model, w), EDITS[edit](twin, w)
    x = x.to(twin[0].weight.dtype)
    for _ in range(2):
        assert_same(model(x), twin(x))
    handle.remove()
    assert_same(model.state_dict(), twin.state_dict())
    assert {(type(p), p.device.type) for p in model.parameters()} == {(nn.Parameter, "cpu")}


VIEWS = {
    "NumPy's": lambda tensor: tensor.detach().numpy(),
    "DLPack's": lambda tensor: np.from_dlpack(tensor.detach()),
    ".data": lambda tensor: tensor.data,
}


@pytest.mark.parametrize("keep", [0, "1GiB"])
@pytest.mark.parametrize("taken", ["before", "from the state"])
@pytest.mark.parametrize("kind", VIEWS)
def test_an_edit_through_a_kept_view_takes_effect(kind, taken, keep, pack):
    model, x = stack(4), inputs()
    twin = copy.deepcopy(model).to(TORCH_DEVICE)
    view = VIEWS[kind](model[0].weight) if taken == "before" else None
    handle = pinflow.offload(model, keep=keep, pack=pack)
    model(x), model(x)
    view = VIEWS[kind](model.state_dict()["0.weight"]) if view is None else view
    assert layers_fetched(handle, lambda: model(x)) == (0 if keep else 4)
    for call in (lambda m: m(x), lambda m: m[0](x), lambda m: m[0](x), lambda m: m(x)):
        view[7] += 1
        twin[0].weight[7] += 1
        assert_same(call(model), call(twin))
    hooks = [
        each[0].register_forward_pre_hook(lambda *_, edited=edited: edited.__setitem__(9, 1))
        for each, edited in ((model, view), (twin, twin[0].weight))
    ]
    assert_same(model(x), twin(x))
    hooks.pop(0).remove()
    view[7] = twin[0].weight[7] = 2
    del view
    assert_same(model(x), twin(x))


@pytest.mark.parametrize("mapped", [False, True])
def test_an_edit_of_the_array_that_a_weight_was_made_from_takes_effect(mapped, pack, tmp_path):
    model, x, values = stack(2), inputs(), np.ones((WIDTH, WIDTH), "f4")
    if mapped:
        np.save(tmp_path / "w.npy", values)
        values = np.load(tmp_path / "w.npy", "c")
    model[0].weight = nn.Parameter(torch.from_numpy(values))
    twin = copy.deepcopy(model).to(TORCH_DEVICE)
    pinflow.offload(model, pack=pack)
    model(x), model(x)
    values[3] = twin[0].weight[3] = 2
    assert_same(model(x), twin(x))
    assert (values == twin[0].weight.numpy(force=True)).all()


@pytest.mark.parametrize("how", ["torch.load", "safetensors"])
def test_loaded_weights_are_packed(how, tmp_path):
    model, twin, x = stack(3), stack(3), inputs()
    torch.save(twin.state_dict(), tmp_path / "m.pt")
    pinflow.save(tmp_path / "m.safetensors", twin.state_dict(), sync=False)
    if how == "torch.load":
        model.load_state_dict(torch.load(tmp_path / "m.pt"), assign=True)
    else:
        load_file = pytest.importorskip("safetensors.torch").load_file
        model.load_state_dict(load_file(tmp_path / "m.safetensors"), assign=True)
    address = model[0].weight.data_ptr()
    handle = pinflow.offload(model, pack=True)
    assert packed_weights(model) == 3
    assert_same(model(x), twin.to(TORCH_DEVICE)(x))
    handle.remove()
    assert model[0].weight.data_ptr() == address


def test_weights_are_packed_again_once_their_state_is_dropped():
    model, twin, _ = twins(pack=True)
    x, state = inputs(), model.state_dict()
    assert_same(model(x), twin(x))
    assert_same(state, twin.state_dict())
    assert packed_weights(model) == 0
    del state
    assert_same(model(x), twin(x))
    assert packed_weights(model) == 16


def test_packing_holds_one_copy_of_the_weights():
    script = """
        import torch
        def resident(name):
            lines = open("/proc/self/status").read().splitlines()
            return next(int(line.split()[1]) << 10 for line in lines if line.startswith(name))
        def model(layers):
            made = (torch.nn.Linear(1024, 1024, dtype=torch.bfloat16) for _ in range(layers))
            return torch.nn.Sequential(*made)
        pinflow.offload(model(2), pack=True).remove()
        large, size = model(100), 100 * 2 << 20
        before = resident("VmRSS")
        handle = pinflow.offload(large, pack=True)
        print((resident("VmRSS") - before) / size)
        handle.remove()
        print((resident("VmHWM") - before) / size)
    """
    packed, peak = map(float, run_script(script))
    assert packed < -0.1 and peak < 0.15


def test_a_layer_from_the_cpu_is_taken_in_and_the_old_one_is_freed():
    model, twin, _ = twins()
    x = inputs()
    model(x)
    old = weakref.ref(model[0].weight._backing.unit)
    model[0] = nn.Linear(WIDTH, WIDTH)
    twin[0] = copy.deepcopy(model[0]).to(TORCH_DEVICE)
    assert_same(model(x), twin(x))
    assert old() is None


def test_what_a_pass_writes_is_kept(pack):
    model, twin, handle = twins(
        lambda: nn.Sequential(nn.Embedding(9000, 8, max_norm=1), nn.BatchNorm1d(8)), pack=pack
    )
    model.train(), twin.train()
    for ids in torch.randint(9, (3, 5), device=TORCH_DEVICE):
        assert_same(model(ids), twin(ids))
    handle.remove()
    assert_same(model.state_dict(), twin.state_dict())


def test_remove_gives_back_the_same_tensors_and_memory(pack):
    model, twin = stack(), stack().to(TORCH_DEVICE)
    twin.load_state_dict(model.state_dict())
    model[1].requires_grad_(False)
    weight, state = model[0].weight, model.state_dict()
    model.row, weight.note = weight[3], "mine"
    before = [(id(p), p.data_ptr(), p.requires_grad) for p in model.parameters()]
    handle, x = pinflow.offload(model, pack=pack), inputs()
    assert [t.data_ptr() for t in model.state_dict().values()] == [at for _, at, _ in before]
    model(x), model(x)
    state["0.weight"].mul_(2), twin[0].weight.mul_(2)
    assert_same(model(x) + model.row, twin(x) + twin[0].weight[3])
    handle.remove(), handle.remove()
    assert [(id(p), p.data_ptr(), p.requires_grad) for p in model.parameters()] == before
    assert vars(weight) == {"note": "mine"} and not model._forward_pre_hooks
    weight.zero_()
    assert not model.row.any()
    with torch.enable_grad():
        model(x.cpu()).sum().backward()
    assert weight.grad.any()


def test_mapped_weights_stay_mapped_with_their_edits(tmp_path, pack):
    model, twin = stack(), stack()
    torch.save(twin.state_dict(), tmp_path / "m.pt")
    model.load_state_dict(torch.load(tmp_path / "m.pt", mmap=True), assign=True)
    model[3].weight[5] = twin[3].weight[5] = 1
    address, x = model[3].weight.data_ptr(), inputs()
    handle = pinflow.offload(model, pack=pack)
    assert_same(model(x), twin.to(TORCH_DEVICE)(x))
    assert packed_weights(model) == 16 * pack
    assert_same(model.state_dict(), twin.state_dict())
    assert model.state_dict()["3.weight"].data_ptr() == address
    assert handle.report.bytes_staged or pack or TORCH_DEVICE == "cpu"


def test_weights_can_be_read_saved_and_copied(tmp_path, pack):
    model, twin, _ = twins(lambda: stack(2), pack=pack)
    weight, expected = model[0].weight, twin[0].weight.cpu()
    assert_holds(weight, expected.numpy(force=True))
    assert weight.tolist() == expected.tolist() and weight[1, 2].item() == expected[1, 2]
    assert (weight.detach().cpu().numpy() == expected.numpy(force=True)).all()
    assert "offloaded" in repr(weight)
    assert_same(copy.deepcopy(model[1]).state_dict(), twin[1].state_dict())
    pinflow.save(tmp_path / "m.safetensors", dict(model.named_parameters()))
    assert_same(pinflow.load(tmp_path / "m.safetensors", framework="torch"), twin.state_dict())
    for part, same in ((model, twin), (model[1], twin[1])):
        torch.save(part.state_dict(), file := io.BytesIO())
        assert_same(torch.load(io.BytesIO(file.getvalue())), same.state_dict())


def test_gradients_pass_through_frozen_weights_and_others_refuse():
    model, twin, _ = twins()
    x = inputs().requires_grad_()
    with torch.enable_grad():
        with pytest.raises(RuntimeError, match="cannot be trained"):
            model(x).sum().backward()
        model.requires_grad_(False), twin.requires_grad_(False)
        assert_same(*(torch.autograd.grad(m(x).sum(), x) for m in (model, twin)))


@pytest.mark.filterwarnings("error:Dynamo")
def test_a_compiled_model_is_right():
    model, twin, _ = twins(lambda: stack(3))
    x = inputs()
    assert_same(torch.compile(model, backend="eager")(x), twin(x))


def test_moving_another_model_runs_no_code_of_pinflow():
    twins()
    other = stack()
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        other.double()
    finally:
        sys.setprofile(None)
    assert files and not any("_offload" in Path(file).parts for file in files)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_cannot_work_is_refused_and_changes_nothing():
    model, twin, _ = twins()

    def assign(plain):
        plain.data = model[0].weight.data

    for action, text in [
        (lambda: pinflow.offload(model), "0.weight: it is offloaded already"),
        (lambda: pinflow.offload(stack().to("meta")), "meta device"),
        (lambda: pinflow.offload(nn.Sequential(torch.jit.script(stack(1)))), "TorchScript"),
        (lambda: pinflow.offload(model.state_dict()), "torch.nn.Module"),
        (lambda: pinflow.offload(stack(), keep="much"), "much"),
        (lambda: pinflow.upload(twin[0].bias, out=model[1].bias), "read-only|not on"),
        (lambda: model[0].weight.t_(), "in place"),
        (lambda: model[0].weight.data_ptr(), "no fixed address"),
        (lambda: model[0].weight.numpy(force=True).fill(0), "read-only"),
        (lambda: torch.from_dlpack(model[0].weight.detach()), "no fixed address"),
        (lambda: torch.utils.dlpack.to_dlpack(model[0].weight), "data pointer"),
        (lambda: inputs().set_(model[0].weight.untyped_storage()), "no fixed address"),
        (lambda: assign(inputs()), "no fixed address"),
        (torch.inference_mode()(lambda: assign(inputs())), "no fixed address"),
        (model.share_memory, "another process"),
        (lambda: copy.deepcopy(model), "cannot be copied"),
    ]:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=text):
            action()
    x = inputs()
    assert_same(model(x), twin(x))


def test_inference_tensors_are_offloaded_and_given_back(pack):
    with torch.inference_mode():
        model, twin, handle = twins(lambda: stack(2), pack=pack)
        x = inputs()
        assert_same(model(x), twin(x))
        assert_same(model[0].double()(x.double()), twin[0].double()(x.double()))
    handle.remove()
    assert_same(model.state_dict(), twin.state_dict())


def test_threads_share_a_model(pack):
    model, twin, _ = twins(pack=pack)
    batches, results = inputs(4, 4, WIDTH), {}

    def work(index):
        with torch.inference_mode():
            results[index] = [model(batches[index]) for _ in range(5)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert_same(results, {index: [twin(x)] * 5 for index, x in enumerate(batches)})


def test_a_dropped_model_is_freed_without_the_collector():
    gc.disable()
    try:
        model = stack()
        pinflow.offload(model)
        model(inputs())
        unit = weakref.ref(model[0].weight._backing.unit)
        del model
        assert unit() is None
    finally:
        gc.enable()


SIZES = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
ARCHITECTURES = {
    "LlamaForCausalLM": {**SIZES, **HEADS, "tie_word_embeddings": True},
    "MixtralForCausalLM": {**SIZES, **HEADS, "num_local_experts": 4},
    "T5ForConditionalGeneration": {"vocab_size": 300, "d_model": 64, "d_ff": 128, "num_layers": 2},
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_transformers_generate_the_same_logits(name, tmp_path, pack, monkeypatch):
    monkeypatch.setattr("pinflow._offload.units._WORTH_PACKING", 1)
    kind = getattr(pytest.importorskip("transformers"), name)
    config = kind.config_class(**ARCHITECTURES[name], decoder_start_token_id=0, eos_token_id=None)
    model, twin, _ = twins(lambda: kind(config).bfloat16(), pack=pack)
    assert (packed_weights(model) > 10) == pack
    ids = torch.randint(300, (2, 7), device=TORCH_DEVICE)
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(*(m.generate(ids, **options).logits for m in (model, twin)))
    model.save_pretrained(tmp_path)
    assert_same(kind.from_pretrained(tmp_path, dtype="bfloat16").state_dict(), twin.state_dict())


@pytest.mark.parametrize("other", ["tensor", "model"])
def test_mapped_weights_that_a_second_storage_shows_keep_their_edits(other, tmp_path, pack):
    safe_open = pytest.importorskip("safetensors").safe_open
    pinflow.save(tmp_path / "m.safetensors", stack(1).state_dict(), sync=False)
    model, second = stack(1), stack(1)
    with safe_open(tmp_path / "m.safetensors", "pt") as file:
        model.load_state_dict({name: file.get_tensor(name) for name in file.keys()}, assign=True)  # noqa: SIM118
        model[0].weight.fill_(1)
        if other == "tensor":
            view = file.get_tensor("0.weight")
        else:
            pinflow.offload(second := model)
            (model := stack(1)).load_state_dict(second.state_dict(), assign=True)
            view = second[0].weight
    pinflow.offload(model, pack=pack, keep=0 if pack else "1GiB")
    model(inputs())
    assert (view == 1).all()
    view.fill_(2)
    assert (model[0].weight == 2).all()


def test_earlier_gradients_stay_and_can_be_cleared(pack):
    model = stack(3)
    with torch.enable_grad():
        model(inputs().cpu()).sum().backward()
    expected = model[2].weight.grad.clone()
    handle = pinflow.offload(model, pack=pack)
    assert_same(model[2].weight.grad.cpu(), expected)
    model[0].zero_grad(), model[1].zero_grad(set_to_none=False)
    model(inputs()), model.double(), handle.remove()
    assert model[0].weight.grad is None and not model[1].weight.grad.any()
    assert type(model[2].weight.grad) is torch.Tensor
    assert_same(model[2].weight.grad, expected.double())


def test_the_state_of_a_part_can_be_saved_by_safetensors(tmp_path, pack):
    safetensors = pytest.importorskip("safetensors.torch")
    model, twin, handle = twins(lambda: nn.Sequential(stack(2)), pack=pack)
    safetensors.save_file(model[0].state_dict(), tmp_path / "part.safetensors")
    assert_same(safetensors.load_file(tmp_path / "part.safetensors"), twin[0].state_dict())
    assert model[0].state_dict(keep_vars=True)["1.bias"] is model[0][1].bias
    handle.remove()
    assert not any(module._state_dict_hooks for module in model.modules())


def test_a_set_up_that_is_interrupted_gives_the_model_back(monkeypatch):
    model, calls, pack = stack(4), [], pinflow._native.pack
    expected = copy.deepcopy(model.state_dict())

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return pack(*arguments)

    monkeypatch.setattr(pinflow._native, "pack", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pinflow.offload(model, pack=True)
    assert all(type(weight) is nn.Parameter for weight in model.parameters())
    assert_same(model.state_dict(), expected)
    pinflow.offload(model, pack=True)
    assert packed_weights(model) == 4


@pytest.mark.parametrize("ending", ["a pass", "the state", "remove"])
def test_an_edit_of_a_tensor_that_was_assigned_to_data_takes_effect(ending, pack):
    model, twin, handle = twins(lambda: stack(3), pack=pack)
    x = inputs()
    for each in (model, twin):
        flat = nn.utils.parameters_to_vector(each.parameters()) * 2
        nn.utils.vector_to_parameters(flat, each.parameters())
        each(x)
        flat.mul_(0.5)
        each(x)
        each[1].weight.add_(2)
        flat.add_(1)
    del flat
    if ending == "a pass":
        assert_same(model(x), twin(x))
        assert not model[0].weight._backing.window.assigned._links
    elif ending == "remove":
        handle.remove()
    assert_same(model.state_dict(), twin.state_dict())
