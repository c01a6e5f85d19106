"""open, FILE::NAME, and outputs in HDF5 and Zarr."""

import os
import pickle

import numpy as np
import pytest

import pinflow
from support import assert_holds, joined, ramp

h5py, zarr = map(pytest.importorskip, ["h5py", "zarr"])

X = ramp(12, 20, 15, dtype="u2")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(kind, **arrays):
    """A file with these arrays, by its format's own library."""
    path = f"a.{kind}"
    if kind == "h5":
        with h5py.File(path, "w") as file:
            for name, values in arrays.items():
                file.create_dataset(name, data=values, chunks=(5, 8, 8), compression="gzip")
    elif kind == "zarr":
        group = zarr.open_group(path, mode="w")
        for name, values in arrays.items():
            group.create_array(name, data=values, chunks=(5, 8, 8))
    elif kind == "npz":
        np.savez(path, **arrays)
    else:
        pytest.importorskip("safetensors.numpy").save_file(arrays, path)
    return path


KINDS = ["h5", "zarr", "npz", "safetensors"]
KEYS = [
    np.s_[2:9, :, 5],
    np.s_[::-2, None, ..., 3:-3],
    np.s_[np.int64(-1)],
    np.s_[4:2],
    np.s_[1, 2, 3],
    np.s_[: 1 << 70],
    (),
]


@pytest.mark.parametrize("kind", KINDS)
def test_indexing_and_transposing_are_numpys(kind):
    array = pinflow.open(written(kind, x=X))
    assert (array.shape, array.dtype, len(array), array.nbytes) == (X.shape, X.dtype, 12, X.nbytes)
    for key in KEYS:
        assert array[key].shape == X[key].shape
        assert_holds(pinflow.upload(array[key]), np.asarray(X[key]))
    np.testing.assert_array_equal(array["x"].transpose(1, 0, 2)[3:].T, X.transpose(1, 0, 2)[3:].T)
    assert array.transpose((2, 0, 1)).shape == (15, 12, 20)
    for key, error in (
        (12, IndexError),
        ([1], TypeError),
        (True, TypeError),
        (np.s_[::0], ValueError),
    ):
        with pytest.raises(error):
            array[key]


@pytest.mark.parametrize("kind", KINDS)
def test_several_arrays_are_a_mapping_and_each_has_a_name_wherever_a_path_is_taken(kind):
    path = written(kind, x=X, y=X + 1)
    arrays, named = pinflow.open(path), f"{path}::y"
    assert sorted(arrays) == ["x", "y"] and "z" not in arrays
    assert_holds(pinflow.upload(arrays["y"][3]), X[3] + 1)
    assert_holds(pinflow.load(named), X + 1)
    assert_holds(pinflow.load(path, keys=["x"])["x"], X)
    np.testing.assert_array_equal(pinflow.open(named), X + 1)
    np.testing.assert_array_equal(pinflow.pack(named), X + 1)
    np.testing.assert_array_equal(joined(pinflow.Feed(named, 5)), X + 1)
    np.testing.assert_array_equal(joined(b["x"] for b in pinflow.Feed(arrays, 5)), X)
    pinflow.map(lambda x: x, named, out := np.zeros_like(X), 4, axis=1, halo=3)
    np.testing.assert_array_equal(out, X + 1)
    with pytest.raises(ValueError, match=r"\bx\b.*\by\b"):
        pinflow.Feed(path, 5)


def test_a_slice_of_a_tensor_reads_only_its_bytes():
    def bytes_read():
        with open("/proc/self/io") as counts:
            return int(counts.readline().split()[1])

    weight = ramp(4096, 1024)
    shard = pinflow.open(written("safetensors", w=weight))
    assert list(shard.keys()) == ["w"] and "w" in shard
    before = bytes_read()
    part = pinflow.upload(shard["w"][1024:1536])
    assert pinflow.last_report().bytes_read == weight.nbytes // 8
    assert_holds(part, weight[1024:1536])
    assert bytes_read() - before < weight.nbytes // 6


def test_a_pytorch_file_gives_mapped_tensors():
    torch = pytest.importorskip("torch")
    torch.save({"w": torch.from_numpy(ramp(9, 4))}, "m.pt")
    assert_holds(pinflow.upload(pinflow.open("m.pt")["w"][:, 2:]), ramp(9, 4)[:, 2:])


def test_it_can_be_pickled_and_outlasts_a_change_of_folder():
    part = pinflow.open(written("h5", x=X, y=X + 1))["y"][2:].T
    os.mkdir("other"), os.chdir("other")
    for each in (part, pickle.loads(pickle.dumps(part))):
        np.testing.assert_array_equal(joined(pinflow.Feed(each, 4)), (X + 1)[2:].T)


def read_back(kind, name):
    if kind == "zarr":
        array = zarr.open_group("a.zarr", mode="r")[name]
        return array[:], array.chunks
    with h5py.File("a.h5") as file:
        return file[name][:], file[name].chunks


@pytest.mark.parametrize("kind", ["h5", "zarr"])
def test_save_and_map_add_to_a_file_and_keep_its_other_arrays(kind):
    path = written(kind, x=X)
    pinflow.save(f"{path}::saved", pinflow.upload(X + 1), False, chunks=(2, 7, 15), codec="gzip")
    outputs = f"{path}::one", f"{path}::other"
    options = {"axis": 1, "halo": 1, "file_chunks": (12, 3, 5), "codec": "gzip", "sync": False}
    pinflow.map(lambda x: (x, pinflow.download(x) + 2), f"{path}::x", outputs, 6, **options)
    for name, expected, chunks in [
        ("x", X, (5, 8, 8)),
        ("saved", X + 1, (2, 7, 15)),
        ("one", X, (12, 3, 5)),
        ("other", X + 2, (12, 3, 5)),
    ]:
        values, found = read_back(kind, name)
        np.testing.assert_array_equal(values, expected, strict=True)
        assert found == chunks


@pytest.mark.parametrize("codec", [None, "none", "zstd", "gzip", "bitshuffle-lz4"])
@pytest.mark.parametrize("path", ["out.h5", "out.zarr"])
def test_each_codec_comes_back(path, codec):
    pinflow.save(path, X[:, ::2], sync=False, codec=codec)
    assert_holds(pinflow.load(path), X[:, ::2])


def test_what_cannot_be_written_is_refused():
    for path, values, options, text in [
        ("a.h5", X, {"codec": "rar"}, "rar"),
        ("a.zarr", X, {"chunks": (0, 1, 1)}, "chunk"),
        ("a.npy", X, {"codec": "zstd"}, "Zarr"),
        ("a.h5", {"x": X}, {}, "FILE::NAME"),
    ]:
        with pytest.raises(ValueError, match=text):
            pinflow.save(path, values, **options)
    assert not os.listdir()


@pytest.mark.parametrize("kind", ["h5", "npz"])
def test_comparisons_and_numbers_go_by_the_values(kind):
    array = pinflow.open(written(kind, x=X))
    element, value = array[1, 2, 3], int(X[1, 2, 3])
    assert element == value and (element != value + 1) and not (element != value)  # noqa: SIM202
    assert (int(element), float(element), bool(element)) == (value, value, bool(value))
    assert value in array and -1 not in array and (array[2] == array[2]).all()
    assert array.transpose(None).shape == X.T.shape
    with pytest.raises(ValueError, match="single value"):
        bool(array)


@pytest.mark.parametrize("outputs", [("a.h5::x", "./a.h5::/x"), ("a.zarr::x", "a.zarr/x")])
def test_one_output_under_two_spellings_is_refused(outputs):
    with pytest.raises(ValueError, match="given twice"):
        pinflow.map(lambda x: (x, x), X, outputs)


@pytest.mark.parametrize("outputs", [("m.mhd", "m.raw"), ("a.h5", "a.h5::data")])
def test_outputs_that_would_replace_each_other_are_refused(outputs):
    with pytest.raises(ValueError, match="both write"):
        pinflow.map(lambda x: (x, x), X, outputs)


@pytest.mark.parametrize("path", ["a.zarr", "a.zarr::g", "a.zarr::g/x", "a.zarr/g/x"])
def test_a_zarr_that_is_written_after_it_was_opened_gives_its_new_values(path):
    group = zarr.open_group(written("zarr", **{"g/x": X, "g/y": X}))
    opened = pinflow.open(path)
    if not isinstance(opened, pinflow.FileArray):
        opened = opened[min(opened)]
    part = opened[1:4].T
    feeds = [pinflow.Feed(source, 1, [2, 7]) for source in (opened, "a.zarr::g/x")]
    for values in (X, X + 1):
        group["g/x"][:] = values
        np.testing.assert_array_equal(part, values[1:4].T)
        for feed in feeds:
            np.testing.assert_array_equal(joined(feed), values[[2, 7]])
    group["g/x"].resize((13, 20, 15))
    for feed in feeds:
        with pytest.raises(ValueError, match="has changed"):
            joined(feed)


def test_a_file_with_writes_that_h5py_holds_back_is_refused():
    with h5py.File(written("h5", x=X), "r+") as file:
        (held := file["x"])[:] = X + 1
        with pytest.raises(ValueError, match="open for writing"):
            pinflow.load("a.h5")
        assert_holds(pinflow.upload(held), X + 1)
    with h5py.File("live.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=X, chunks=(5, 8, 8))
        file.swmr_mode = True
        with pytest.warns(Warning, match="not been closed"):
            assert_holds(pinflow.load("live.h5"), X)


def test_a_name_is_not_outranked_by_the_one_in_the_path():
    array = pinflow.open(written("h5", x=X, y=X + 1) + "::x")
    np.testing.assert_array_equal(array["y"], X + 1)
    with pytest.raises(ValueError, match="other"):
        array["other"]
