"""MetaImage, against SimpleITK."""

import itertools

import SimpleITK as sitk

from support import REALS, Case, sample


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

    def test_seeded_options_of_simpleitk(self) -> None:
        keys = ["orientation", "origin", "Position", "offset", "elementtype", "ndims", "0010|0010"]
        for rng in self.seeded():
            axes = rng.randint(2, 4)
            components = [rng.randint(2, 4)] * (axes < 4 and rng.random() < 0.3)
            array = sample(
                rng.choice(REALS), *(rng.randint(2, 9) for _ in range(axes)), *components
            )
            image = sitk.GetImageFromArray(array, isVector=bool(components))
            image.SetSpacing([rng.uniform(0.01, 5) for _ in range(axes)])
            image.SetOrigin([rng.uniform(-99, 99) for _ in range(axes)])
            fields = {key: rng.choice(["axial", "a = b", "é: #1"]) for key in rng.sample(keys, 3)}
            for key, value in fields.items():
                image.SetMetaData(key, value)
            path = self.folder / rng.choice(["in.mha", "in.mhd"])
            sitk.WriteImage(image, path, rng.random() < 0.5, rng.randint(1, 9))
            with self.subTest(path.name, shape=array.shape, **fields):
                copy = sitk.ReadImage(self.convert(path, rng.choice(["out.mha", "out.mhd"])))
                self.assert_same(sitk.GetArrayFromImage(copy), array)
                self.assertEqual(copy.GetSpacing(), image.GetSpacing())
                self.assertEqual(copy.GetOrigin(), image.GetOrigin())
