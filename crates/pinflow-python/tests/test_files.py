"""load."""

import numpy as np
import pytest

import pinflow
from support import assert_holds, ramp


def test_a_file_loads_by_name_or_path_and_converts(tmp_path):
    path = tmp_path / "größe 1.npy"
    np.save(path, ramp(40, 50, 60, dtype=">u2"))
    assert_holds(pinflow.load(path), ramp(40, 50, 60, dtype="u2"))
    converted = pinflow.load(str(path), "float32")
    assert pinflow.last_report().bytes_read == 40 * 50 * 60 * 2
    assert_holds(converted, ramp(40, 50, 60, dtype="u2").astype("f4"))


def test_safetensors_give_a_dict_in_which_a_float_type_leaves_integers_alone(tmp_path):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    tensors = {"weight": ramp(30, 20), "ids": ramp(5000, dtype="i8"), "mask": np.ones(3, bool)}
    save_file(tensors, tmp_path / "model.safetensors")
    loaded = pinflow.load(tmp_path / "model.safetensors", "float16")
    assert pinflow.last_report().bytes_read == sum(t.nbytes for t in tensors.values())
    assert loaded.keys() == tensors.keys()
    for name, expected in {**tensors, "weight": ramp(30, 20, dtype="f2")}.items():
        assert_holds(loaded[name], expected)


def test_an_npz_file_gives_a_dict_without_its_pickles(tmp_path):
    arrays = {"image": np.asfortranarray(ramp(30, 20)), "ids": ramp(5000, dtype="i8")}
    np.savez_compressed(tmp_path / "a.npz", settings={}, **arrays)
    with pytest.warns(match='"settings" that holds pickled'):
        loaded = pinflow.load(tmp_path / "a.npz", "float16")
    assert list(loaded) == list(arrays)
    assert_holds(loaded["image"], ramp(30, 20, dtype="f2"))
    assert_holds(loaded["ids"], arrays["ids"])


def test_a_missing_or_short_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.npy"):
        pinflow.load(tmp_path / "absent.npy")
    path = tmp_path / "short.npy"
    np.save(path, ramp(1000))
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match=r"short\.npy"):
        pinflow.load(path)


def test_what_a_file_holds_but_is_not_read_is_a_warning(tmp_path):
    path = tmp_path / "long.npy"
    np.save(path, ramp(10, 10))
    path.write_bytes(path.read_bytes() + b"tail")
    with pytest.warns(RuntimeWarning, match="4 bytes more"):
        assert_holds(pinflow.load(path), ramp(10, 10))


def test_a_list_of_files_is_joined(tmp_path):
    values, paths = ramp(5, 2, 3), [tmp_path / "b.npy", str(tmp_path / "a.npy")]
    np.save(paths[0], values[:2])
    np.save(paths[1], values[2:])
    assert_holds(pinflow.load(paths), values)
    assert_holds(next(iter(pinflow.Feed(paths, 2, order=[4, 1]))), values[[4, 1]])
    with pytest.raises(TypeError, match="a path or a list of paths"):
        pinflow.load([paths[0], values])


def test_a_headerless_file_is_refused_with_a_way_in(tmp_path):
    (tmp_path / "a.raw").write_bytes(bytes(8))
    with pytest.raises(ValueError, match=r"numpy\.memmap"):
        pinflow.load(tmp_path / "a.raw")
