"""OME-TIFF, against tifffile."""

import itertools
import uuid

import tifffile

from support import Case, sample


class Ome(Case):
    def test_seeded_axes_that_tifffile_writes(self) -> None:
        for rng in self.seeded():
            outer = rng.sample("TZC", rng.randint(0, 3))
            if outer and rng.random() < 0.3:
                # A sixth axis, which is folded into another.
                outer.insert(1, rng.choice("AHE"))
            page = rng.choice(["YX", "YX", "YXS", "SYX"])
            axes = "".join(outer) + page
            sizes = {"Y": 6, "X": 7, "S": 3}
            array = sample("u2", *(sizes.get(axis) or rng.randint(1, 4) for axis in axes))
            with self.subTest(axes, shape=array.shape):
                path = self.folder / "in.ome.tif"
                tifffile.imwrite(
                    path,
                    array,
                    photometric="rgb" if "S" in axes else "minisblack",
                    planarconfig={"YXS": "contig", "SYX": "separate"}.get(page),
                    compression=rng.choice([None, "zlib"]),
                    metadata={"axes": axes},
                )
                self.assert_reads(path, tifffile.imread(path))

    def test_several_images_and_a_recording_that_stopped_among_them(self) -> None:
        images = sample("u2", 3, 2, 5, 6, 7)
        path = self.folder / "in.ome.tif"
        with tifffile.TiffWriter(path) as writer:
            for image in images:
                writer.write(image, photometric="minisblack", metadata={"axes": "TZYX"})
        self.assert_reads(path, images)
        xml = tifffile.tiffcomment(path)
        planes = images.reshape(-1, 6, 7)
        for held, expected in (20, images[:2]), (13, planes[:13]), (10, images[0]):
            with self.subTest(held=held):
                tifffile.imwrite(path, planes[:held], description=xml, metadata=None)
                self.assert_reads(path, expected)
                self.assertIn("stop early", self.attempt(path, "out.npy")[1])

    def test_several_series_without_ome_say_that_their_shape_is_lost(self) -> None:
        series = sample("u2", 2, 2, 5, 6, 7)
        path = self.folder / "in.tif"
        for array in series:
            tifffile.imwrite(path, array, append=True)
        self.assert_reads(path, series.reshape(-1, 6, 7))
        self.assertIn("one axis", self.attempt(path, "out.npy")[1])

    def test_seeded_sets_with_planes_anywhere_in_several_files(self) -> None:
        for rng in self.seeded():
            sizes = {axis: rng.randint(2, 3) for axis in rng.sample("ZCT", 3)}
            places = list(itertools.product(*map(range, sizes.values())))
            rng.shuffle(places)
            count = rng.randint(1, 4)
            ids = [uuid.UUID(int=rng.getrandbits(128)).urn for _ in range(count)]
            names = [f"{word}.ome.tif" for word in rng.sample(["a", "a_1", "b 7", "c-2"], count)]
            runs = ""
            for plane, place in enumerate(places):
                page, file = divmod(plane, count)
                first = " ".join(f'First{a}="{at}"' for a, at in zip(sizes, place, strict=True))
                runs += f'<TiffData IFD="{page}" {first}><UUID FileName="{names[file]}">'
                runs += f"{ids[file]}</UUID></TiffData>"
            lengths = " ".join(f'Size{axis}="{size}"' for axis, size in sizes.items())
            pixels = f'DimensionOrder="XY{"".join(sizes)}" SizeX="7" SizeY="6" {lengths}'
            planes = sample("u2", len(places), 6, 7)
            folder = self.folder / "set"
            folder.mkdir()
            for file, name in enumerate(names):
                tifffile.imwrite(
                    folder / name,
                    planes[file::count],
                    photometric="minisblack",
                    metadata=None,
                    description=f'<?xml version="1.0"?><OME UUID="{ids[file]}"><Image>'
                    f"<Pixels {pixels}>{runs}</Pixels></Image></OME>",
                )
            with self.subTest(names=names, **sizes):
                expected = tifffile.imread(folder / names[0])
                self.assertEqual(expected.size, planes.size)
                self.assert_reads(rng.choice([folder, folder / rng.choice(names)]), expected)
