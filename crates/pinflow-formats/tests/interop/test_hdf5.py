"""HDF5 files that h5py and hdf5plugin write."""

import json
import os
import random
import subprocess
import sys
import unittest
import zlib
from pathlib import Path
from typing import Any
from unittest import mock

import h5py
import hdf5plugin
import numpy as np

from support import EVERY_TYPE, PINFLOW, Array, Case, devices, sample

FILTERS: list[dict[str, Any]] = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"compression": "lzf", "shuffle": True},
    {"fletcher32": True},
    {**hdf5plugin.LZ4(nbytes=100)},
    {**hdf5plugin.Zstd(), "shuffle": True},
    {**hdf5plugin.Bitshuffle()},
    {**hdf5plugin.Bitshuffle(nelems=64, cname="zstd")},
    {**hdf5plugin.Bitshuffle(cname="none")},
    *(
        {**hdf5plugin.Blosc(cname=name, shuffle=shuffle)}
        for name in ("blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd")
        for shuffle in (0, 1, 2)
    ),
]
VERSIONS = ["earliest", "v110", "latest"]
FRAMES = np.random.default_rng(1).poisson(300, (12, 40, 56)).astype("u2")


def compressible(dtype: str, *shape: int) -> Array:
    """Values of which most repeat, near and far."""
    palette = sample(dtype, 4, 9)
    count = int(np.prod(shape))
    rows = np.random.default_rng(count).integers(0, 4, count // 9 + 1)
    return palette[rows].astype(dtype).ravel()[:count].reshape(shape)


class Hdf5Case(Case):
    def file(self, name: str = "in.h5", mode: str = "w", **options: Any) -> h5py.File:
        return h5py.File(self.folder / name, mode, **options)

    def attempt(self, source: Path, name: str, *options: str) -> tuple[int, str]:
        """OpenCL decodes by kernel even where it runs on the CPU."""
        with mock.patch.dict(os.environ, PINFLOW_WIRE="always" if "opencl" in options else "auto"):
            return super().attempt(source, name, *options)

    def assert_wire(self, name: str, wire: str) -> None:
        command = [PINFLOW, "run", name, "-o", "out.npy", "--device", "sim", "--op", "max"]
        report = subprocess.check_output(
            [*command, "--json"], cwd=self.folder, stderr=subprocess.DEVNULL, timeout=60
        )
        self.assertEqual(json.loads(report)["wire"], wire)

    def assert_like_h5py(self, name: str = "d", *options: str) -> None:
        with self.file(mode="r") as file:
            expected = np.asarray(file[name][()])
        self.assert_reads(self.folder / f"in.h5::{name}", expected, *options)

    def assert_refused(self, name: str, words: list[str], *options: str) -> None:
        status, message = self.attempt(self.folder / name, "refused.npy", *options)
        self.assertEqual(status, 1, message)
        for word in words:
            self.assertIn(word, message)
        self.assertFalse((self.folder / "refused.npy").exists())


class Storage(Hdf5Case):
    def make(self, rng: random.Random) -> None:
        shape = [rng.choice([1, 2, 7, 30]) for _ in range(rng.randint(1, 4))]
        dtype = rng.choice("<>") + rng.choice(EVERY_TYPE)
        values = compressible(dtype, *shape)
        options = {}
        if rng.random() < 0.85:
            options = {
                "chunks": tuple(rng.choice([size, rng.randint(1, size)]) for size in shape),
                "maxshape": [rng.choice([size, size, size + 9, None]) for size in shape],
                **rng.choice(FILTERS[: rng.choice([10, 99])]),
            }
        fill = sample(dtype, 1)[0] if rng.random() < 0.5 else None
        libver, userblock = rng.choice(VERSIONS), rng.choice([0, 512, 4096])
        with self.file(libver=libver, userblock_size=userblock) as file:
            data = file.create_dataset("d", shape, dtype, fillvalue=fill, **options)
            part = tuple(slice(rng.choice([0, 0, size // 2]), None) for size in shape)
            if rng.random() < 0.95:
                data[part] = values[part]

    def test_seeded_files(self) -> None:
        for rng in self.seeded():
            with self.subTest(self.folder.name):
                self.make(rng)
                self.assert_like_h5py("d", "--device", rng.choice(devices()))

    def test_every_filter_on_chunks_of_many_blocks(self) -> None:
        values = compressible("u2", 2, 301, 1003)
        values[1, 100:] = sample("u2", 201, 1003)
        values[1, 150:200] = values[1, 140:190]
        for options in FILTERS:
            with self.subTest(**options):
                with self.file() as file:
                    file.create_dataset("d", data=values, chunks=(1, 301, 1003), **options)
                self.assert_reads(self.folder / "in.h5", values)

    def test_bitshuffled_frames_on_every_device(self) -> None:
        for dtype, chunks in [("u1", (1, 512, 509)), ("u2", (5, 512, 509)), ("i4", (1, 100, 509))]:
            values = np.random.default_rng(2).poisson(0.1, (24, 512, 509)).astype(dtype)
            with self.file() as file:
                options = hdf5plugin.Bitshuffle()
                data = file.create_dataset("d", values.shape, dtype, chunks=chunks, **options)
                data[:10], data[15:] = values[:10], values[15:]
            for device in devices():
                with self.subTest(dtype, device=device):
                    self.assert_like_h5py("d", "--device", device)
            self.assert_wire("in.h5", "bitshuffle-lz4")

    def test_deep_and_paged_indexes(self) -> None:
        values = sample("u1", 380, 400)
        for libver, maxshape in [
            ("earliest", None),
            ("latest", None),
            ("latest", (None, 400)),
            ("latest", (390, None)),
            ("latest", (None, None)),
        ]:
            with self.subTest(libver, maxshape=maxshape):
                with self.file(libver=libver) as file:
                    data = file.create_dataset(
                        "d", values.shape, "u1", chunks=(1, 1), maxshape=maxshape, fillvalue=7
                    )
                    data[:30], data[365:370], data[40:, 390:] = 1, values[:5], values[40:, :10]
                self.assert_like_h5py()

    def test_direct_reads_of_a_cold_file_give_the_same_values(self) -> None:
        values = sample("u2", 9, 500, 501)
        for options in [{}, {"chunks": (2, 500, 501)}, {"chunks": (2, 200, 501), **FILTERS[6]}]:
            with self.file() as file:
                file.create_dataset("d", data=values, **options)
            with (self.folder / "in.h5").open("rb") as stored:
                os.fsync(stored)
                os.posix_fadvise(stored.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with mock.patch.dict(os.environ, PINFLOW_DIRECT_IO="1"):
                self.assert_reads(self.folder / "in.h5", values)

    def test_scale_offset(self) -> None:
        for dtype, factor in [("u2", 0), (">i4", 0), ("i8", 12), ("u1", 8), ("f4", 2), (">f8", 3)]:
            with self.subTest(dtype):
                with self.file() as file:
                    values = (FRAMES / 7 - 20 * (dtype[0] != "u")).astype(dtype)
                    file.create_dataset("d", data=values, chunks=(5, 9, 56), scaleoffset=factor)
                self.assert_like_h5py()

    def test_a_chunk_that_skipped_a_filter(self) -> None:
        with self.file() as file:
            for name, options, stored in [
                ("bits", hdf5plugin.Bitshuffle(), FRAMES[5].tobytes()),
                ("bytes", FILTERS[1] | {"shuffle": True}, zlib.compress(FRAMES[5].tobytes())),
            ]:
                data = file.create_dataset(name, FRAMES.shape, "u2", chunks=(1, 40, 56), **options)
                data[:5], data[6:] = FRAMES[:5], FRAMES[6:]
                data.id.write_direct_chunk((5, 0, 0), stored, filter_mask=1)
        for name in ("bits", "bytes"):
            for device in devices():
                self.assert_reads(self.folder / f"in.h5::{name}", FRAMES, "--device", device)

    def test_a_damaged_chunk_is_named_on_every_device(self) -> None:
        for options in FILTERS[1:11]:
            with self.file() as file:
                values = np.zeros((8, 256, 512), "u2")
                data = file.create_dataset("d", data=values, chunks=(1, 256, 512), **options)
                _, stored = data.id.read_direct_chunk((5, 0, 0))
                data.id.write_direct_chunk((5, 0, 0), stored[:-5])
            for device in devices():
                with self.subTest(device, **options):
                    self.assert_refused("in.h5", ["chunk (5, 0, 0)", "in.h5"], "--device", device)

    def test_what_a_writer_has_not_flushed_is_not_taken_for_the_fill_value(self) -> None:
        for libver in VERSIONS:
            with self.file(libver=libver) as file:
                data = file.create_dataset("d", FRAMES.shape, "u2", chunks=(1, 40, 56))
                file.flush()
                data[:] = FRAMES
                self.assert_refused("in.h5", ["in.h5", "open for writing"])
                (self.folder / "crashed.h5").write_bytes((self.folder / "in.h5").read_bytes())
            self.assert_reads(self.folder / "in.h5", FRAMES)
        self.assert_refused("crashed.h5", ["crashed.h5", "h5clear"])

    @unittest.skipUnless(sys.platform == "linux", "only Linux tells of a writer without a lock")
    def test_a_writer_that_takes_no_lock_is_noticed(self) -> None:
        np.save(self.folder / "frames.npy", FRAMES)
        with self.file(locking=False) as file:
            data = file.create_dataset("d", FRAMES.shape, "u2", chunks=(1, 40, 56))
            file.flush()
            data[:] = FRAMES
            self.assert_refused("in.h5", ["in.h5", "open for writing"])
            _, message = self.attempt(self.folder / "frames.npy", "in.h5::more")
            self.assertIn("open for writing", message)
        # A descriptor that is only held, as NamedTemporaryFile holds one, is no writer.
        with open(self.folder / "in.h5", "r+b"):
            self.assert_reads(self.folder / "in.h5", FRAMES)

    def test_a_file_in_swmr_mode_is_read_with_a_notice_and_not_replaced(self) -> None:
        with self.file("master.h5") as file:
            file["d"] = h5py.ExternalLink("in.h5", "data")
        with self.file(libver="latest") as file:
            file.create_dataset("data", data=FRAMES, maxshape=(None, 40, 56))
            file.swmr_mode = True
            self.assert_reads(self.folder / "in.h5", FRAMES)
            for source, name, status in [("master.h5", "out.npy", 0), ("out.npy", "in.h5", 1)]:
                found, message = self.attempt(self.folder / source, name)
                self.assertEqual(found, status, message)
                self.assertIn("in.h5 has not been closed", message)

    def test_what_is_not_read_is_named(self) -> None:
        with self.file() as file:
            file.create_dataset("bzip2", data=FRAMES, **hdf5plugin.BZip2())
            file.create_dataset("huge", (2, 1 << 30), "u2", chunks=(1, 1 << 30), compression="gzip")
            file.create_dataset("outside", (4,), "u1", external="outside.raw")
            file["text"], file["table"] = "a", np.zeros(3, "i4,f4")
        for name, word in [
            ("bzip2", "bzip2 filter"),
            ("huge", "smaller chunks"),
            ("outside", "external storage"),
            ("text", "strings"),
            ("table", "several fields"),
            ("absent", "bzip2, huge, outside"),
        ]:
            self.assert_refused(f"in.h5::{name}", ["in.h5", word])
        self.assert_refused("in.h5", ["3 arrays", "bzip2, huge, outside"])

    def test_large_groups_named_types_and_attributes(self) -> None:
        for libver in VERSIONS:
            with self.subTest(libver):
                with self.file(libver=libver, track_order=libver == "latest") as file:
                    file["type"] = np.dtype(">i2")
                    data = file.create_dataset("g/d", data=FRAMES, dtype=file["type"])
                    data.attrs.update(
                        {f"a{n}": n for n in range(50)}, scale_factor=np.float32(0.01)
                    )
                    for number in range(4000):
                        file[f"{number:0200}"] = h5py.SoftLink("g/d")
                self.assert_like_h5py(f"{3999:0200}")
                command = [PINFLOW, "info", "--json", str(self.folder / "in.h5::g/d")]
                shown = json.loads(subprocess.check_output(command, timeout=60))
                self.assertEqual(shown["scale_factor"], 0.01)


class Links(Hdf5Case):
    def part(self, name: str, values: Array) -> None:
        with self.file(name) as file:
            frame = values.shape[1:]
            options = hdf5plugin.Bitshuffle()
            file.create_dataset(
                "d", data=values, chunks=(2, *frame), maxshape=(None, *frame), **options
            )

    def virtual(
        self, shape: tuple[int, ...], dtype: str, parts: list[Any], libver: str = "latest"
    ) -> None:
        """Each part is an index of the whole, a file, and an index of that file's set."""
        layout = h5py.VirtualLayout(shape, dtype)
        for target, name, picked in parts:
            with self.file(name, "r") as file:
                source = h5py.VirtualSource(name, "d", file["d"].shape)
            layout[target] = source if picked is None else source[picked]
        with self.file(libver=libver) as file:
            file.create_virtual_dataset("d", layout, fillvalue=9)

    def test_virtual_sets_of_every_arrangement(self) -> None:
        self.part("a.h5", FRAMES)
        self.part("b.h5", FRAMES[::-1].astype("u4") << 23)
        s = np.s_
        for shape, parts in [
            ((25, 40, 56), [(s[:12], "a.h5", None), (s[13:], "a.h5", None)]),
            ((24, 40, 56), [(s[::2], "a.h5", None), (s[1::2], "b.h5", None)]),
            ((12, 83, 56), [(s[:, :40], "a.h5", None), (s[:, 43:], "b.h5", None)]),
            ((12, 81, 113), [(s[:, 1::2, 1::2], "a.h5", None), (s[:, :40, 2::2], "b.h5", None)]),
            ((2, 6, 40, 56), [(s[:], "a.h5", None)]),
            ((3, 2, 14, 38), [(s[:, 1, :, ::2], "a.h5", s[[1, 2, 7], ::3, 1::3])]),
            ((12, 40, 56), [(s[:], "a.h5", None), (s[3, 5:9], "a.h5", s[0, :4])]),
        ]:
            for dtype, libver in [("u2", "earliest"), ("i4", "latest"), (">f4", "v110")]:
                with self.subTest(shape, dtype=dtype):
                    self.virtual(shape, dtype, parts, libver)
                    for device in devices() if dtype == "u2" else ["host"]:
                        self.assert_like_h5py("d", "--device", device)

    def test_edge_values_convert_as_in_hdf5_or_are_an_error(self) -> None:
        def convert(source: str, values: list[float], target: str) -> None:
            with self.file("a.h5") as file:
                file["d"] = np.array(values, source)
            self.virtual((len(values),), target, [(np.s_[:], "a.h5", None)])

        for source, values, target in [
            ("f4", [65504, 65510, -65519, 1e5, 2049, 2**-25, np.nan], "f2"),
            ("u2", [65504, 65510, 65535, 2049], "f2"),
            ("f8", [3.4028235e38, 1e300, 0.1], "f4"),
            (">f4", [65504, 0.1, -np.inf, 2**-24], "f2"),
            ("f2", [-1.5, 255.9, 256, np.inf], "u1"),
            ("f2", [-0.5, 65504], "u2"),
            ("f4", [-3e9, 3e9, np.inf, -1.5], "i4"),
        ]:
            with self.subTest(source=source, target=target):
                convert(source, values, target)
                self.assert_like_h5py("d")
        for source, value, target in [
            ("f2", np.inf, "i4"),
            ("f2", -1.5, "u2"),
            ("f2", 32768, "i2"),
            ("f4", 2**31, "i4"),
            ("f8", np.nan, "i8"),
            (">f4", 2049, "f2"),
            (">i4", 100000, "f2"),
            (">u2", 65535, "i2"),
        ]:
            with self.subTest(source=source, value=value, target=target):
                convert(source, [0, value], target)
                self.assert_refused("in.h5", ["a.h5", "does not convert reliably"])

    def test_whole_frames_of_a_virtual_set_are_decoded_on_the_device(self) -> None:
        frames = np.random.default_rng(3).poisson(0.1, (9, 512, 512)).astype("u2")
        self.part("a.h5", frames)
        s = np.s_
        parts = [(s[:8], "a.h5", s[1:]), (s[9::2], "a.h5", s[:5]), (s[3, :9], "a.h5", s[0, :9])]
        self.virtual((18, 512, 512), "u2", parts)
        for device in devices():
            self.assert_like_h5py("d", "--device", device)
        self.assert_wire("in.h5", "bitshuffle-lz4")

    def test_a_source_that_is_short_renamed_or_gone_is_named(self) -> None:
        for picked in (None, np.s_[:12]):
            self.part("part.h5", FRAMES)
            self.virtual(FRAMES.shape, "u2", [(np.s_[:], "part.h5", picked)])
            with self.file("part.h5", "r+") as file:
                file["d"].resize(7, 0)
            self.assert_refused("in.h5", ["part.h5", "7 x 40 x 56"])
            with self.file("part.h5", "r+") as file:
                file.move("d", "e")
            self.assert_refused("in.h5", ["part.h5", 'no "d"'])
            (self.folder / "part.h5").unlink()
            self.assert_refused("in.h5", ["part.h5"])

    def test_unlimited_sources_set_the_length_and_may_leave_no_gap(self) -> None:
        shape, limits = (2, 40, 56), (None, 40, 56)
        layout = h5py.VirtualLayout(shape, "u2", maxshape=limits)
        for number in range(2):
            self.part(f"{number}.h5", FRAMES[number:11:2])
            source = h5py.VirtualSource(f"{number}.h5", "d", shape, maxshape=limits)
            layout[number : h5py.h5s.UNLIMITED : 2] = source[: h5py.h5s.UNLIMITED]
        with self.file() as file:
            file.create_virtual_dataset("d", layout)
        self.assert_reads(self.folder / "in.h5", FRAMES[:11])
        self.part("1.h5", FRAMES[:3])
        self.assert_refused("in.h5", ["1.h5", "gap"])

    def test_links_resolve_beside_the_file_that_holds_them(self) -> None:
        (self.folder / "inner").mkdir()
        self.part("inner/part.h5", FRAMES)
        self.part("part.h5", FRAMES + 1)
        with self.file("inner/middle.h5") as file:
            file["near"] = h5py.ExternalLink("part.h5", "d")
            file["moved"] = h5py.ExternalLink(str(self.folder / "gone/part.h5"), "d")
        with self.file() as file:
            file["g"] = h5py.ExternalLink("inner/middle.h5", "/")
            file["loop"] = h5py.SoftLink("/loop")
        self.assert_reads(self.folder / "in.h5::g/near", FRAMES)
        self.assert_reads(self.folder / "in.h5::/g/moved", FRAMES)
        self.assert_refused("in.h5::loop", ["loop"])

    def test_an_eiger_master_file_is_its_frames(self) -> None:
        with self.file() as file:
            file["entry/instrument/mask"] = FRAMES[0]
            for number, frames in enumerate([FRAMES[:5], FRAMES[5:10], FRAMES[10:]], 1):
                self.part(f"data_{number}.h5", frames)
                file[f"entry/data/data_{number:06}"] = h5py.ExternalLink(f"data_{number}.h5", "d")
        self.assert_reads(self.folder / "in.h5", FRAMES)
        self.assert_reads(self.folder / "in.h5::entry/data", FRAMES)
        (self.folder / "data_2.h5").unlink()
        self.assert_refused("in.h5", ["data_2.h5"])

    def test_frames_that_several_writers_shared_out_come_in_order(self) -> None:
        layout = h5py.VirtualLayout(FRAMES.shape, "u2")
        with self.file() as file:
            for number in range(2):
                self.part(f"{number}.h5", FRAMES[number::2])
                name = f"entry/data/data_{number + 1:06}"
                file[name] = h5py.ExternalLink(f"{number}.h5", "d")
                layout[number::2] = h5py.VirtualSource(".", name, (6, 40, 56))
            file.create_virtual_dataset("entry/data/data", layout)
        self.assert_reads(self.folder / "in.h5", FRAMES)

    def test_flatfield_takes_an_nxtomo_stacks_darks_and_flats(self) -> None:
        key = np.array([2, 2, 1, 1, 0, 0, 0, 3, 0, 0, 1, 0])
        stack = FRAMES + np.array([2000, 9000, 0, 0], "u2")[key, None, None]
        with self.file() as file:
            detector = file.create_group("entry/instrument/detector")
            detector["data"], detector["image_key"] = stack, key
            file["entry/data/data"] = h5py.SoftLink("/entry/instrument/detector/data")
        dark, flat = stack[key == 2].mean(0), stack[key == 1].mean(0)
        for name in ("in.h5", "in.h5::entry/data/data"):
            found: Path = self.convert(self.folder / name, "out.npy", "--op", "flatfield")
            np.testing.assert_allclose(
                np.load(found), (stack[key == 0] - dark) / (flat - dark), 1e-5
            )
