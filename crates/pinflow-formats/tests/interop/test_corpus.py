"""Public files, which are not part of the repository."""

import hashlib
import unittest
from pathlib import Path

import numpy as np
import tifffile

from support import Case

CORPUS = Path(__file__).resolve().parents[4] / "../shared/corpus"
FOLDERS = ["npy", "npz", "safetensors", "tiff", "tiff-more", "mrc", "metaimage"]


@unittest.skipUnless(CORPUS.is_dir(), f"there is no {CORPUS}")
class Corpus(Case):
    def test_every_public_file_is_read_exactly_or_refused_with_its_cause(self) -> None:
        for table in (CORPUS / name / "expected.tsv" for name in FOLDERS):
            for line in table.read_text().splitlines()[1:]:
                name, item, shape, dtype, _, _, _, digest, *notes = line.split("\t")
                with self.subTest(name, item=item):
                    if notes == ["JPEG"]:
                        self.check_jpeg(table.parent / name)
                    else:
                        self.check(table.parent / name, item, shape, dtype, digest)

    def check_jpeg(self, path: Path) -> None:
        """Decoders round differently."""
        found = np.load(self.convert(path, "out.npy"))
        np.testing.assert_allclose(found.astype(int), tifffile.imread(path), atol=4)

    def check(self, path: Path, item: str, shape: str, dtype: str, digest: str) -> None:
        options = ["--tensor", item] if path.suffix in (".safetensors", ".npz") else []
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
