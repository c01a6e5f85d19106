"""h5py's and Zarr's own objects, which the engine reads where that gives the same values."""

import io
import os
import shutil

import numpy as np
import pytest

import pinflow
from support import assert_holds, joined, ramp

h5py, zarr = map(pytest.importorskip, ["h5py", "zarr"])

X = ramp(12, 20, 15, dtype="u2")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def is_sliced(monkeypatch):
    """Checks an object's values by upload, Feed and map, and tells whether they sliced it."""
    calls = []
    for kind in (h5py.Dataset, zarr.Array):

        def counted(self, *key, slicing=kind.__getitem__, **options):
            calls.append(key)
            return slicing(self, *key, **options)

        monkeypatch.setattr(kind, "__getitem__", counted)

    def check(source, expected=X):
        calls.clear()
        assert_holds(pinflow.upload(source), expected)
        np.testing.assert_array_equal(joined(pinflow.Feed(source, 5, [7, 2])), expected[[7, 2]])
        pinflow.map(lambda x: x, source, out := np.zeros_like(expected), 5)
        np.testing.assert_array_equal(out, expected)
        return bool(calls)

    return check


def write(path, values=X, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("d", data=values, **options)


def virtual(path, source):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:6] = h5py.VirtualSource(source, "d", X.shape)[:6]
    layout[6:] = h5py.VirtualSource(source, "d", X.shape)[6:]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("d", layout)
        file["link"] = h5py.ExternalLink(source, "d")


def test_h5py_is_read_natively_also_through_links_and_from_another_folder(is_sliced):
    write("a.h5", X.astype(">u2"), chunks=(5, 8, 8), compression="gzip", shuffle=True)
    virtual("master.h5", "a.h5")
    with h5py.File("a.h5") as plain, h5py.File("master.h5") as master:
        os.mkdir("other"), os.chdir("other")
        write("a.h5", X + 1)
        assert not any(map(is_sliced, (plain["d"], master["d"], master["link"])))


def test_h5py_slices_itself_where_the_file_would_give_other_values(is_sliced):
    write("a.h5", X + 1, chunks=(5, 8, 8))
    virtual("master.h5", "a.h5")
    with h5py.File("a.h5", "r+") as file:
        file["d"][:] = X
        assert is_sliced(file["d"])
    with h5py.File("a.h5") as file:
        write("new.h5", X + 1)
        os.replace("new.h5", "a.h5")
        assert is_sliced(file["d"])
    write("a.h5", scaleoffset=0)
    with (
        h5py.File("a.h5") as file,
        open("a.h5", "rb") as raw,
        h5py.File(io.BytesIO(raw.read())) as copy,
    ):
        is_sliced(file["d"])
        assert is_sliced(copy["d"])
    write("mask.h5", X > 99)
    with h5py.File("mask.h5") as file:
        is_sliced(file["d"], X > 99)


def test_a_subclass_slices_itself(is_sliced):
    class Doubled(h5py.Dataset):
        def __getitem__(self, key):
            return super().__getitem__(key) * 2

    write("a.h5")
    with h5py.File("a.h5") as file:
        assert is_sliced(Doubled(file["d"].id), X * 2)


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("fault", ["short", "renamed", "deleted"])
def test_a_virtual_set_that_lacks_a_source_is_an_error(fault, mode):
    write("part.h5", chunks=(1, 20, 15), maxshape=(None, 20, 15))
    virtual("master.h5", "part.h5")
    with h5py.File("master.h5", mode) as file:
        assert_holds(pinflow.upload(file["d"]), X)
    with h5py.File("part.h5", "r+") as file:
        file["d"].resize(7, 0) if fault == "short" else file.move("d", "e")
    if fault == "deleted":
        os.remove("part.h5")
    with (
        h5py.File("master.h5", mode) as file,
        pytest.raises((OSError, ValueError), match=r"part\.h5"),
    ):
        joined(pinflow.Feed(file["d"], 4))


def test_a_virtual_set_sees_writes_to_its_source_that_are_not_flushed(is_sliced):
    write("part.h5", X + 1, chunks=(5, 8, 8))
    virtual("master.h5", "part.h5")
    with h5py.File("part.h5", "r+") as part, h5py.File("master.h5", "r+") as master:
        (source := part["d"])[:] = X
        assert is_sliced(master["d"]) and source


@pytest.mark.parametrize("options", [{"zarr_format": 2}, {}, {"shards": (10, 16, 16)}])
def test_zarr_in_a_folder_is_read_natively(options, is_sliced):
    array = zarr.create_array("a.zarr", name="in/d", data=X, chunks=(5, 8, 8), **options)
    assert not is_sliced(array)


@pytest.mark.filterwarnings("ignore:Numcodecs")
def test_other_zarrs_slice_themselves(is_sliced):
    assert is_sliced(zarr.create_array(zarr.storage.MemoryStore(), data=X, chunks=(5, 8, 8)))
    filters = [pytest.importorskip("numcodecs").Adler32()]
    assert is_sliced(zarr.create_array("a.zarr", data=X, zarr_format=2, filters=filters))
    older = zarr.create_array("b.zarr", data=X, chunks=(5, 8, 8))
    zarr.open_array("b.zarr").append(X)
    assert is_sliced(older)


def test_a_zarr_may_change_between_epochs_and_be_its_own_output():
    array = zarr.create_array("a.zarr", data=X, chunks=(5, 8, 8))
    feed = pinflow.Feed(array, 4, dtype="f4")
    for step in range(3):
        np.testing.assert_array_equal(joined(feed), (X + step).astype("f4"), strict=True)
        pinflow.map(lambda x: pinflow.download(x) + 1, array, zarr.open_array("a.zarr"), 2, halo=3)
    array.append(X)
    np.testing.assert_array_equal(joined(feed), X + 3)


@pytest.mark.parametrize("by_path", [False, True])
def test_a_feed_reopens_a_zarr_only_when_its_metadata_changes(by_path):
    array = zarr.create_array("a.zarr", data=X, chunks=(5, 8, 8))
    feed = pinflow.Feed("a.zarr" if by_path else array, 4)
    (first,) = feed._sources.opened
    for step in range(2):
        array[:] = X + step
        np.testing.assert_array_equal(joined(feed), X + step)
    assert feed._sources.opened == [first]
    zarr.create_array("a.zarr", data=X + 5, chunks=(2, 8, 8), overwrite=True)
    np.testing.assert_array_equal(joined(feed), X + 5)


def test_a_file_that_is_read_by_path_is_not_written_through_an_object():
    write("a.h5")
    reversed_h5 = pinflow.open("a.h5")[::-1]
    array = zarr.create_array("a.zarr", data=X, chunks=(5, 8, 8))
    with h5py.File("a.h5", "r+") as file:
        for source, target in ((reversed_h5, file["d"]), (pinflow.open("a.zarr")[::-1], array)):
            with pytest.raises(ValueError, match="read as an input"):
                pinflow.map(lambda x: x, source, target, 2)
            np.testing.assert_array_equal(target[:], X)


def test_sources_are_found_where_hdf5_has_been_told_to_look():
    os.mkdir("parts")
    write("parts/part.h5")
    write("part.h5", X + 1)
    virtual("master.h5", "part.h5")
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access.set_virtual_prefix(b"parts")
    with h5py.File("master.h5") as file:
        assert_holds(pinflow.upload(h5py.Dataset(h5py.h5d.open(file.id, b"d", access))), X)


def test_a_virtual_set_that_lacks_a_source_is_an_error_when_converted_or_saved():
    write("part.h5")
    virtual("master.h5", "part.h5")
    uses = [
        lambda d: pinflow.upload(d.astype("f4")),
        lambda d: pinflow.Feed(d.astype("f4"), 4),
        lambda d: pinflow.save("out.npy", d, sync=False),
        lambda d: pinflow.save("out.safetensors", {"d": d.astype("f4")}, sync=False),
    ]
    with h5py.File("master.h5") as file:
        for use in uses:
            use(file["d"])
    os.remove("part.h5")
    with h5py.File("master.h5") as file:
        for use in uses:
            with pytest.raises(FileNotFoundError, match=r"part\.h5"):
                use(file["d"])
    np.testing.assert_array_equal(np.load("out.npy"), X)


@pytest.mark.parametrize("locking", [True, False])
def test_a_file_that_h5py_is_writing_is_not_replaced(locking):
    write("a.h5")
    with h5py.File("a.h5", "r+", locking=locking) as file:
        file["mine"] = X
        with pytest.raises(ValueError, match="open for writing"):
            pinflow.save("a.h5::new", X)
        with pytest.raises(ValueError, match="open for writing"):
            pinflow.map(lambda x: x, X, "a.h5::new")
    pinflow.save("a.h5::new", X, sync=False)
    with h5py.File("a.h5") as file:
        assert list(file) == ["d", "mine", "new"]


def test_a_name_that_is_not_utf8_slices_itself(is_sliced):
    with h5py.File("a.h5", "w") as file:
        file[b"\xb5m"] = X
    with h5py.File("a.h5") as file:
        assert is_sliced(file[b"\xb5m"])


def test_a_zarr_is_read_in_its_own_version(is_sliced):
    old = zarr.create_array("a.zarr", data=X, zarr_format=2)
    zarr.create_array("new.zarr", data=X + 1)
    shutil.copytree("new.zarr", "a.zarr", dirs_exist_ok=True)
    assert is_sliced(old)


def test_a_zarr_that_refuses_missing_chunks_still_does():
    if not hasattr(zarr.errors, "ChunkNotFoundError"):
        pytest.skip("this zarr has no read_missing_chunks")
    array = zarr.create_array("a.zarr", shape=(4, 3), dtype="u2")
    with pytest.raises(zarr.errors.ChunkNotFoundError):
        pinflow.upload(array.with_config({"read_missing_chunks": False}))
