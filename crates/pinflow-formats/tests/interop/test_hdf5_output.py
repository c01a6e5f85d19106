"""HDF5 files that pinflow writes, or adds a data set to, as h5py reads them."""

import subprocess
from typing import Any

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import tifffile

from support import EVERY_TYPE, PINFLOW, Array, Case, sample

CODECS = ["none", "zstd", "gzip", "bitshuffle-lz4"]
VALUES = sample("u2", 6, 20, 30)


def contents(file: h5py.File) -> dict[str, Any]:
    """Every link, with what it leads to and the attributes of that."""
    found: dict[str, Any] = {"/": dict(file.attrs)}

    def visit(name: str, link: Any) -> None:
        if isinstance(link, h5py.HardLink):
            item = file[name]
            found[name] = dict(item.attrs), isinstance(item, h5py.Dataset) and item[()].tobytes()
        else:
            found[name] = link.path

    file.visititems_links(visit)
    return found


class Writing(Case):
    def put(self, values: Array, name: str, *options: str) -> None:
        np.save(self.folder / "in.npy", values)
        self.convert(self.folder / "in.npy", name, *options)

    def file(self, mode: str = "r", **options: Any) -> h5py.File:
        return h5py.File(self.folder / "out.h5", mode, **options)

    def test_seeded_arrays(self) -> None:
        for rng in self.seeded():
            shape = [rng.choice([1, 3, 40, 70]) for _ in range(rng.randint(1, 3))]
            values = sample(rng.choice(EVERY_TYPE), *shape).copy()
            values[::2] = values[:1]
            chunks = tuple(rng.choice([size, rng.randint(1, size), min(size, 2)]) for size in shape)
            options = ["--codec", rng.choice(CODECS)]
            options += rng.choice([[], ["--chunks", "x".join(map(str, chunks))]])
            with self.subTest(shape, options=options):
                self.put(values, "out.h5", *options)
                with self.file() as file:
                    self.assert_same(file["data"][()], values)
                    self.assertTrue("--chunks" not in options or file["data"].chunks == chunks)
                self.assert_reads(self.folder / "out.h5", values)

    def test_scalars_empty_arrays_and_a_paged_index(self) -> None:
        for values, options in [
            (sample("f4"), []),
            (sample("i2", 0, 3), []),
            (sample("u1", 50, 41), ["--chunks", "1x1"]),
            (sample("u1", 32, 32), ["--chunks", "1x1"]),
            (np.zeros((3, 2000, 1500), "u2"), []),
        ]:
            for codec in CODECS:
                with self.subTest(values.shape, codec=codec):
                    self.put(values, "out.h5::a/b", "--codec", codec, *options)
                    with self.file() as file:
                        self.assert_same(np.asarray(file["a/b"][()]), values)

    def test_all_else_in_the_file_is_kept_and_hdf5_can_go_on_with_it(self) -> None:
        for links, options in [
            (3, {}),
            (300, {"userblock_size": 1024}),
            (3, {"libver": "latest"}),
            (300, {"libver": "latest"}),
            (3, {"track_order": True}),
            (30, {"libver": "latest", "track_order": True}),
        ]:
            with self.subTest(links, **options):
                with self.file("w", **options) as file:
                    inner = file.create_group("g", track_order=options.get("track_order"))
                    for group in (file, inner):
                        group.update({f"set{n}": np.arange(n + 1) for n in range(links)})
                        group.attrs.update({f"a{n}": n for n in range(links)})
                        group["soft"] = h5py.SoftLink("/set1")
                    file["alias"], reference = inner, inner.ref
                    before = contents(file)
                names = ["new", "g/é", "g/h/i/j", "set2", "g/é"]
                for number, name in enumerate(names):
                    self.put(VALUES + number, f"out.h5::{name}", "--codec", CODECS[number % 4])
                with self.file("r+") as file:
                    kept = contents(file)
                    self.assertEqual([n for n in before if before[n] != kept[n]], ["set2"])
                    for group in (file, file[reference]):
                        group.update({f"later{n}": n for n in range(20)})
                        del group["set0"]
                with self.file() as file:
                    for number, name in [(0, "new"), (2, "alias/h/i/j"), (3, "set2"), (4, "g/é")]:
                        self.assert_same(file[name][()], VALUES + number)
                    self.assertEqual(len(file["g"]), links + 22)

    def test_what_would_be_lost_is_refused_and_the_file_is_untouched(self) -> None:
        np.save(self.folder / "in.npy", VALUES)
        with self.file("w") as file:
            file["g/d"] = VALUES
        before = (self.folder / "out.h5").read_bytes()
        for source, name, word in [
            ("in.npy", "g", "is a group"),
            ("in.npy", "g/d/e", "not a group"),
            ("out.h5::g/d", "g/d", "is an input"),
        ]:
            status, message = self.attempt(self.folder / source, f"out.h5::{name}")
            self.assertTrue(status == 1 and word in message, message)
        self.assertEqual((self.folder / "out.h5").read_bytes(), before)
        with self.file("r+"):
            self.assertIn("open for writing", self.attempt(self.folder / "in.npy", "out.h5")[1])
        (self.folder / "out.h5").write_bytes(before[:-100])
        self.assertIn("cut short", self.attempt(self.folder / "in.npy", "out.h5")[1])
        (self.folder / "out.h5").write_bytes(bytes(8) + before[8:])
        self.assertIn("not an HDF5 file", self.attempt(self.folder / "in.npy", "out.h5::new")[1])

    def test_a_result_goes_beside_its_input(self) -> None:
        self.put(VALUES, "out.h5::raw")
        self.convert(self.folder / "out.h5::raw", "out.h5::top", "--op", "max")
        with self.file() as file:
            self.assert_same(file["raw"][()], VALUES)
            self.assert_same(file["top"][()], VALUES.max(0).astype("f4"))

    def test_jobs_that_write_one_file_at_once_keep_every_set(self) -> None:
        np.save(self.folder / "in.npy", VALUES)
        command = [PINFLOW, "run", "in.npy", "--device", "host", "--codec", "zstd", "-q", "-o"]
        jobs = [subprocess.Popen([*command, f"out.h5::{n}"], cwd=self.folder) for n in range(8)]
        self.assertEqual([job.wait(60) for job in jobs], [0] * 8)
        with self.file() as file:
            for number in range(8):
                self.assert_same(file[str(number)][()], VALUES)

    def test_spacing_goes_both_ways(self) -> None:
        with h5py.File(self.folder / "in.h5", "w") as file:
            file.create_dataset("d", data=VALUES).attrs["element_size_um"] = [2000, 500, 250]
        self.assertEqual(self.spacing(self.folder / "in.h5"), (0.25, 0.5, 2))
        self.convert(self.folder / "out.mha", "out.h5")
        with self.file() as file:
            self.assertEqual(list(file["data"].attrs["element_size_um"]), [2000, 500, 250])

    def test_spacing_does_not_slip_onto_the_colours(self) -> None:
        image = self.folder / "in.tif"
        tifffile.imwrite(
            image, sample("u1", 8, 9, 3), resolution=(20, 40), resolutionunit="CENTIMETER"
        )
        self.convert(image, "out.h5")
        with self.file() as file:
            self.assertEqual(list(file["data"].attrs["element_size_um"]), [250, 500, 1])
