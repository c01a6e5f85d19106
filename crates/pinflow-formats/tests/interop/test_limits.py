"""Files that need more memory than `ulimit -v` allows are read or refused, and never abort."""

import os
import resource
import struct
import subprocess
import zlib
from pathlib import Path

import tifffile

from support import PINFLOW, Case, sample

LIMIT = 800 << 20


class Limits(Case):
    def check(self, path: Path, *options: str) -> None:
        done = subprocess.run(
            [PINFLOW, "run", path, "-o", os.devnull, "--device", "host", *options],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (LIMIT, LIMIT)),
            # Each thread takes address space of its own.
            env={**os.environ, "PINFLOW_THREADS": "2"},
            capture_output=True,
            text=True,
            timeout=60,
            check=False,
        )
        self.assertTrue(done.returncode == 0 or path.name in done.stderr, done.stderr[:500])
        self.assertIn(done.returncode, (0, 1), done.stderr[:500])

    def test_a_strip_of_900_mb(self) -> None:
        packer = zlib.compressobj(1)
        strip = b"".join(packer.compress(bytes(900_000)) for _ in range(1000)) + packer.flush()
        path = self.folder / "in.tif"
        shape = (30_000, 30_000)
        tifffile.imwrite(
            path, iter([strip]), shape=shape, dtype="u1", compression="zlib", rowsperstrip=30_000
        )
        self.check(path)

    def test_safetensors_headers_of_80_mb(self) -> None:
        tensor = '{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
        for members in [
            ",".join(f'"{number}":{tensor}' for number in range(1_400_000)),
            '"__metadata__":{' + ",".join(f'"{number}":""' for number in range(6_000_000)) + "}",
            '"0":' + tensor.replace("[0]", "[" + "0," * 40_000_000 + "0]"),
        ]:
            header = f"{{{members}}}".encode()
            path = self.folder / "in.safetensors"
            path.write_bytes(struct.pack("<Q", len(header)) + header)
            self.check(path, "--tensor", "0")

    def test_an_index_of_80_mb(self) -> None:
        path = self.folder / "model.safetensors.index.json"
        members = ",".join(f'"{number}":"{number}"' for number in range(4_000_000))
        path.write_text(f'{{"weight_map":{{{members}}}}}')
        self.check(path, "--tensor", "0")

    def test_ome_xml_of_80_mb(self) -> None:
        path = self.folder / "in.tif"
        xml = "<OME>" + "<a/>" * 20_000_000 + "</OME>"
        tifffile.imwrite(path, sample("u1", 5, 7), description=xml, metadata=None)
        self.check(path)
