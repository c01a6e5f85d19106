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

    def test_seeded_archives(self) -> None:
        for rng in self.seeded():
            arrays = {}
            for name in ["a", "b/c.npy", "\u00e4 1"]:
                shape = [rng.choice([0, 1, 3, 5, 41]) for _ in range(rng.randint(0, 3))]
                array = sample(rng.choice("<>") + rng.choice(EVERY_TYPE), *shape)
                arrays[name] = np.array(array, order=rng.choice("CF"))
            path = self.folder / "in.npz"
            rng.choice([np.savez, np.savez_compressed])(path, note="text", meta={}, **arrays)
            name = rng.choice(list(arrays))
            with self.subTest(name, shape=arrays[name].shape, dtype=arrays[name].dtype):
                self.assert_reads(path, arrays[name], "--tensor", name)

    def test_headerless_output_is_the_elements_alone(self) -> None:
        array = sample("<i2", 3, 5)
        self.assertEqual(self.write(array, "out.raw").read_bytes(), array.tobytes())
