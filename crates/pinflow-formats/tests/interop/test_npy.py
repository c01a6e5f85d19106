"""NumPy."""

import itertools

import numpy as np

from support import EVERY_TYPE, Case, sample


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
