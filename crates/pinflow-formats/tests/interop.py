"""pinflow reads what each format's reference library writes, and they read what it writes.

`.ci/formats` installs the libraries and runs this with the path of a `pinflow` binary.
"""

# SimpleITK has no annotations.
# mypy: allow-untyped-calls

import hashlib
import itertools
import json
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

import mrcfile  # type: ignore[import-untyped]
import numpy as np
import SimpleITK as sitk
import tifffile
from numpy.typing import NDArray
from safetensors.numpy import save_file

Array = NDArray[Any]

PINFLOW = sys.argv.pop(1)
CORPUS = Path(__file__).resolve().parents[3] / "../shared/corpus"
INTEGERS = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"]
REALS = [*INTEGERS, "f4", "f8"]
EVERY_TYPE = [*REALS, "f2", "c8", "c16", "?"]


def sample(dtype: str, *shape: int) -> Array:
    """Values that use every byte of the type, so that a swap or a shift shows."""
    random, kind = np.random.default_rng(len(shape)), np.dtype(dtype)
    if kind.kind in "iu":
        count = int(np.prod(shape)) * kind.itemsize
        return np.frombuffer(random.bytes(count), kind).reshape(shape)
    values = np.asarray(random.normal(size=shape))
    if kind.kind == "c":
        return (values + 1j / values).astype(kind)
    return np.asarray(values > 0 if kind.kind == "b" else values, kind)


class Case(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def attempt(self, source: Path, name: str, *options: str) -> tuple[int, str]:
        command = [PINFLOW, "run", str(source), "-o", str(self.folder / name)]
        done = subprocess.run(
            [*command, "--device", "host", *options],
            capture_output=True,
            text=True,
            timeout=60,
            check=False,
        )
        return done.returncode, done.stderr

    def convert(self, source: Path, name: str, *options: str) -> Path:
        status, message = self.attempt(source, name, *options)
        self.assertEqual(status, 0, message)
        return self.folder / name

    def write(self, array: Array, name: str) -> Path:
        np.save(self.folder / "in.npy", array)
        return self.convert(self.folder / "in.npy", name)

    def assert_same(self, found: Array, expected: Array) -> None:
        self.assertEqual(found.shape, expected.shape)
        self.assertEqual(found.dtype, expected.dtype.newbyteorder("="))
        np.testing.assert_array_equal(found, expected)

    def assert_reads(self, source: Path, expected: Array, *options: str) -> None:
        self.assert_same(np.load(self.convert(source, "out.npy", *options)), expected)


class NumPy(Case):
    def test_every_type_in_both_byte_orders_and_both_axis_orders(self) -> None:
        for code, order in itertools.product(EVERY_TYPE, "<>"):
            with self.subTest(order + code):
                array = sample(order + code, 3, 5, 7)
                array = np.asfortranarray(array) if order == ">" else array
                self.assert_same(np.load(self.write(array, "out.npy")), array)

    def test_every_version_with_scalars_and_empty_arrays(self) -> None:
        path = self.folder / "in.npy"
        for major, shape in itertools.product([1, 2, 3], [(), (0,), (2, 0, 3), (4,)]):
            with self.subTest(version=major, shape=shape):
                array = sample("f4", *shape)
                with path.open("wb") as file:
                    np.lib.format.write_array(file, array, (major, 0))
                self.assert_reads(path, array)

    def test_headerless_output_is_the_elements_alone(self) -> None:
        array = sample("<i2", 3, 5)
        self.assertEqual(self.write(array, "out.raw").read_bytes(), array.tobytes())


class Tiff(Case):
    def check(self, array: Array, **options: Any) -> None:
        with self.subTest(dtype=array.dtype.str, shape=array.shape, **options):
            options.setdefault("photometric", "minisblack")
            tifffile.imwrite(self.folder / "in.tif", array, **options)
            self.assert_reads(self.folder / "in.tif", array)

    def test_every_type_in_both_byte_orders_and_bigtiff(self) -> None:
        for code, order in itertools.product(EVERY_TYPE, "<>"):
            self.check(sample(code, 2, 5, 11), byteorder=order, bigtiff=order == ">")

    def test_every_compression_in_strips_and_tiles_with_predictors(self) -> None:
        codecs = [None, "lzw", "zlib", "packbits", "zstd"]
        cuts: list[dict[str, Any]] = [{"rowsperstrip": 7}, {"tile": (16, 32)}]
        types = [("u1", "<"), ("u2", ">"), ("i4", "<"), ("f4", ">"), ("f8", "<")]
        for codec, cut, (code, order) in itertools.product(codecs, cuts, types):
            predictor = codec not in (None, "packbits")
            self.check(
                sample(code, 2, 37, 45, 3),
                photometric="rgb",
                compression=codec,
                predictor=predictor,
                byteorder=order,
                **cut,
            )

    def test_planar_pages_and_extra_samples(self) -> None:
        for codec, tile in itertools.product([None, "lzw"], [None, (16, 16)]):
            how: dict[str, Any] = {"compression": codec, "tile": tile}
            self.check(sample("u2", 2, 5, 19, 21), planarconfig="separate", **how)
            self.check(sample("u2", 2, 19, 21, 7), planarconfig="contig", **how)

    def test_strips_and_tiles_larger_than_a_piece_of_work(self) -> None:
        array = sample("u2", 2, 1500, 1700) // 4096
        self.check(array, compression="zlib", rowsperstrip=1500)
        self.check(array, compression="lzw", tile=(512, 512))

    def test_stacks_keep_their_axes(self) -> None:
        self.check(sample("u2", 2, 3, 4, 5, 6), imagej=True)
        self.check(sample("f4", 2, 3, 4, 5, 6), imagej=True, truncate=True)
        self.check(sample("u1", 2, 5, 6, 3), imagej=True, photometric="rgb")
        self.check(sample("u2", 2, 1, 4, 5, 6))
        self.check(sample("u2", 3, 4, 5, 6), truncate=True)
        self.check(sample("u2", 7, 5, 6), metadata=None)
        self.check(sample("u2", 7, 5, 6), ome=True)

    def test_samples_of_twelve_and_four_bits(self) -> None:
        self.check(sample("u2", 5, 7) >> 4, bitspersample=12)
        self.check(sample("u1", 5, 7) >> 4, bitspersample=4)

    def test_a_folder_of_images_is_a_stack(self) -> None:
        array, images = sample("u2", 12, 5, 6), self.folder / "images"
        images.mkdir()
        for number, image in enumerate(array):
            tifffile.imwrite(images / f"img{number}.tif", image, compression="zlib")
        self.assert_reads(images, array)

    def test_tifffile_and_libtiff_read_what_is_written(self) -> None:
        for code in [*REALS, "f2", "c8"]:
            with self.subTest(code):
                array = sample(code, 3, 5, 7)
                path = self.write(array, "out.tif")
                self.assert_same(tifffile.imread(path, is_shaped=False), array)
                if code in ("u1", "i2", "u2", "f4"):
                    self.assert_same(
                        sitk.GetArrayFromImage(sitk.ReadImage(path)), array
                    )
        for shape in [(), (9,), (5, 3), (1, 5, 3), (2, 3, 4, 5)]:
            with self.subTest(shape=shape):
                array = sample("u1", *shape)
                self.assert_same(tifffile.imread(self.write(array, "out.tif")), array)

    def test_colour_stays_colour(self) -> None:
        array = sample("u1", 2, 5, 6, 4)
        tifffile.imwrite(self.folder / "in.tif", array, photometric="rgb")
        with tifffile.TiffFile(self.convert(self.folder / "in.tif", "out.tif")) as file:
            self.assertEqual(file.pages.first.photometric, tifffile.PHOTOMETRIC.RGB)
            self.assert_same(file.asarray(), array)


class Mrc(Case):
    def test_every_mode_in_both_byte_orders_with_an_extended_header(self) -> None:
        path = self.folder / "in.mrc"
        for code, order in itertools.product(
            ["i1", "i2", "f4", "c8", "u2", "f2"], "<>"
        ):
            with self.subTest(order + code):
                array = sample(order + code, 3, 5, 7)
                with mrcfile.new(path, array, overwrite=True) as file:
                    file.set_extended_header(np.full(100, 7, "u1"))
                self.assert_reads(path, array)

    def test_images_and_stacks_of_volumes_keep_their_axes(self) -> None:
        for shape in [(5, 7), (1, 5, 7), (2, 3, 5, 7)]:
            with self.subTest(shape=shape):
                array = sample("f4", *shape)
                mrcfile.write(self.folder / "in.mrcs", array, overwrite=True)
                self.assert_reads(self.folder / "in.mrcs", array)

    def test_the_voxel_size_becomes_the_spacing(self) -> None:
        path = self.folder / "in.mrc"
        mrcfile.write(path, sample("f4", 3, 5, 7), voxel_size=(0.5, 1.25, 2))
        image = sitk.ReadImage(self.convert(path, "out.mha"))
        self.assertEqual(image.GetSpacing(), (0.5, 1.25, 2))


class MetaImage(Case):
    def test_every_type_both_ways(self) -> None:
        for code, name in itertools.product(REALS, ["a.mha", "a.mhd"]):
            array, path = sample(code, 3, 5, 7), self.folder / name
            for compressed in (False, True):
                with self.subTest(code, name=name, compressed=compressed):
                    sitk.WriteImage(sitk.GetImageFromArray(array), path, compressed)
                    image = sitk.ReadImage(self.convert(path, "out" + path.suffix))
                    self.assert_same(sitk.GetArrayFromImage(image), array)

    def test_a_vector_image_keeps_its_components_and_its_place_in_space(self) -> None:
        array, path = sample("f4", 4, 5, 6, 3), self.folder / "in.mha"
        image = sitk.GetImageFromArray(array, isVector=True)
        image.SetSpacing((0.1, 0.25, 3.0))
        image.SetOrigin((-12.3, 1e-7, 400.0))
        image.SetDirection((0, -1, 0, 1, 0, 0, 0, 0, 1))
        sitk.WriteImage(image, path)
        self.assert_reads(path, array)
        for name in ("out.mha", "LIST of é.mhd"):
            copy = sitk.ReadImage(self.convert(path, name))
            self.assert_same(sitk.GetArrayFromImage(copy), array)
            self.assertEqual(copy.GetSpacing(), image.GetSpacing())
            self.assertEqual(copy.GetOrigin(), image.GetOrigin())
            self.assertEqual(copy.GetDirection(), image.GetDirection())


class Safetensors(Case):
    def test_every_tensor_of_a_sharded_set(self) -> None:
        tensors = {code: sample(code, 3, 5) for code in [*REALS, "f2", "c8", "?"]}
        tensors |= {"scalar": sample("f4"), 'é "empty"': sample("i8", 0, 2)}
        shard_of = {name: f"{i % 3}.safetensors" for i, name in enumerate(tensors)}
        for shard in set(shard_of.values()):
            own = {name: t for name, t in tensors.items() if shard_of[name] == shard}
            save_file(own, self.folder / shard, {"format": "np"})
        index = self.folder / "model.safetensors.index.json"
        index.write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
        for name, tensor in tensors.items():
            with self.subTest(name):
                self.assert_reads(index, tensor, "--tensor", name)


@unittest.skipUnless(CORPUS.is_dir(), f"there is no {CORPUS}")
class Corpus(Case):
    def test_every_public_file_is_read_exactly_or_refused_with_its_cause(self) -> None:
        for table in sorted(CORPUS.glob("*/expected.tsv")):
            for line in table.read_text().splitlines()[1:]:
                name, item, shape, dtype, _, _, _, digest, *_ = line.split("\t")
                with self.subTest(name, item=item):
                    self.check(table.parent / name, item, shape, dtype, digest)

    def check(self, path: Path, item: str, shape: str, dtype: str, digest: str) -> None:
        options = ["--tensor", item] if path.suffix == ".safetensors" else []
        cause = {".gz": "gzip", ".bz2": "bzip2"}.get(path.suffix)
        if "multi_size" in path.name:
            cause = "different sizes"
        elif dtype.startswith(("bfloat", "float8")):
            cause = dtype
            raw = self.convert(path, "out.raw", *options).read_bytes()
            self.assertEqual(hashlib.sha256(raw).hexdigest(), digest)
        if cause:
            status, message = self.attempt(path, "out.npy", *options)
            self.assertNotEqual(status, 0)
            self.assertIn(cause, message)
            return
        array = np.load(self.convert(path, "out.npy", *options))
        self.assertEqual("x".join(map(str, array.shape)) or "scalar", shape)
        self.assertEqual(array.dtype.name, dtype)
        self.assertEqual(hashlib.sha256(array.tobytes()).hexdigest(), digest)


if __name__ == "__main__":
    unittest.main(verbosity=2)
