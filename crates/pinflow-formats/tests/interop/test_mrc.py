"""MRC, against mrcfile and SimpleITK."""

import itertools

import mrcfile
import numpy as np
import SimpleITK as sitk

from support import Case, sample


class Mrc(Case):
    def test_every_mode_in_both_byte_orders_with_an_extended_header(self) -> None:
        path = self.folder / "in.mrc"
        for code, order in itertools.product(["i1", "i2", "f4", "c8", "u2", "f2"], "<>"):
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

    def test_unsigned_bytes_and_colours_from_itk(self) -> None:
        path = self.folder / "in.mrc"
        for array in [sample("u1", 3, 5, 7), sample("u1", 3, 5, 7, 3)]:
            sitk.WriteImage(sitk.GetImageFromArray(array, isVector=array.ndim == 4), path)
            self.assert_reads(path, array)

    def test_seeded_options_of_mrcfile(self) -> None:
        for rng in self.seeded():
            code = rng.choice("<>") + rng.choice(["i1", "u1", "i2", "u2", "f2", "f4"])
            array = sample(code, *(rng.randint(2, 9) for _ in range(rng.randint(2, 4))))
            mapping = rng.sample(range(3), 3) if array.ndim == 3 else [0, 1, 2]
            steps = [rng.randint(1, 40) / 8 for _ in range(3)]
            origin = [rng.randint(-40, 40) / 4 for _ in range(3)]
            path = self.folder / "in.mrc"
            with mrcfile.new(path, array) as file:
                if array.ndim == 3 and rng.random() < 0.5:
                    file.set_image_stack()
                file.set_extended_header(np.zeros(rng.choice([0, 80, 1001]), "u1"))
                file.voxel_size = tuple(steps)
                file.header.origin = tuple(origin)
                file.header.mapc, file.header.mapr, file.header.maps = np.add(mapping, 1)
            with self.subTest(code, shape=array.shape, mapping=mapping):
                self.assert_reads(path, mrcfile.read(path))
                image = sitk.ReadImage(self.convert(path, "out.mha", "--dtype", "f32"))
                stored = mapping[: array.ndim]
                self.assertEqual(image.GetSpacing()[:3], tuple(steps[axis] for axis in stored))
                self.assertEqual(image.GetOrigin()[:3], tuple(origin[axis] for axis in stored))
