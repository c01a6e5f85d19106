"""HDF5 and Zarr from a cached file to the GPU, beside h5py, zarr-python, zarrs and tensorstore."""

import os
import shutil
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import disk
import pinflow
from context import Context
from measuring import CORES, HAS_GPU, measure, measure_peer, optional, time_only
from results import Measurement, Row
from tensors import (
    DEVICE,
    batches_equal,
    equals,
    first_tenth,
    link_rates,
    load_job,
    measure_feed,
    noisy_frames,
    poisson,
    to_device,
    until_wire_form,
    wire_form,
)

RUNS = 3
SIDE = 1024
FRAMES_A_BATCH = 16
ROW = 512
ROWS_A_CHUNK = 4096
ROWS_A_BATCH = 256
ZARR_READERS = ["zarr-python", "zarrs", "tensorstore"]
CODEC_ALONE = "the codec alone"

h5py = optional("h5py")
hdf5plugin = optional("hdf5plugin")
numcodecs = optional("numcodecs")
tensorstore = optional("tensorstore")
zarr = optional("zarr")
zarrs = optional("zarrs")


def run(context: Context) -> None:
    bench = Bench(context)
    context.attempt_each(bench.uncompressed, bench.bitshuffle, bench.host_codecs)
    context.attempt_each(bench.cold, bench.records, bench.memory)


def stored_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def read_with_h5py(path: Path, count: int) -> Any:
    with h5py.File(path) as file:
        return to_device(torch.from_numpy(file["data"][:count]))


def read_with_zarr(path: Path, count: int) -> Any:
    return to_device(torch.from_numpy(zarr.open_array(path)[:count]))


def read_with_zarrs(path: Path, count: int) -> Any:
    with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
        return read_with_zarr(path, count)


def read_with_tensorstore(path: Path, count: int) -> Any:
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{path}/"}}
    store = tensorstore.open(spec).result()[:count]
    out = torch.empty(store.shape, dtype=torch.uint16, pin_memory=HAS_GPU)
    tensorstore.array(out.numpy(), copy=False, write=True).write(store).result()
    return to_device(out)


def measure_codec(path: Path, codec: str, size: int) -> Measurement | None:
    """All cores decode a Zarr array's chunks, from memory to memory."""
    decode: Callable[[bytes], Any]
    if codec == "gzip":
        decode = partial(zlib.decompress, wbits=31, bufsize=2 * SIDE * SIDE)
    elif numcodecs:
        decode = (numcodecs.Zstd() if codec == "zstd" else numcodecs.Blosc()).decode
    else:
        return None
    chunks = [file.read_bytes() for file in (path / "c").rglob("*") if file.is_file()]
    with ThreadPoolExecutor(CORES) as pool:

        def job() -> int:
            return sum(pool.map(lambda chunk: len(decode(chunk)), chunks))

        return time_only(measure(job, size, 1, lambda decoded: decoded == size))


class Bench:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.size = context.settings.size
        self.runs = context.settings.runs(RUNS)
        self.link = link_rates(self.size)[0]
        self.frames = noisy_frames(self.size // (2 * SIDE * SIDE), SIDE)

    def write(self, suffix: str, values: Any, codec: Any, records_a_chunk: int = 1) -> Path:
        """Replaces the folder's only file."""
        shutil.rmtree(self.context.folder)
        self.context.folder.mkdir()
        path = self.context.folder / f"values{suffix}"
        chunks = (records_a_chunk, *values.shape[1:])
        pinflow.save(path, values, sync=False, chunks=chunks, codec=codec)
        return path

    def peers(self, path: Path, codec: str, values: Any) -> dict[str, Measurement | None]:
        """A reader that uses one thread reads an eighth of the file."""
        few = max(len(values) // 8, 1)
        if path.suffix == ".h5":
            readers = [("h5py", h5py and (hdf5plugin or codec == "none"), read_with_h5py, few)]
        else:
            readers = [
                ("zarr-python", zarr, read_with_zarr, few),
                ("zarrs", zarr and zarrs, read_with_zarrs, len(values)),
                ("tensorstore", tensorstore, read_with_tensorstore, len(values)),
            ]
        peers = {}
        for name, is_installed, read, count in readers:
            job = partial(read, path, count) if is_installed else None
            part = values[:count]
            peers[name] = measure_peer(self.context, name, job, part.nbytes, 1, equals(part))
        return peers

    def read(self, name: str, path: Path, codec: str, values: Any) -> tuple[Row, Row]:
        """The rows of the whole file and of its frames in random order."""
        job = load_job(path)
        is_decoded_on_device = (path.suffix, codec) == (".h5", "bitshuffle-lz4")
        first = until_wire_form(job) if is_decoded_on_device else None
        ours = measure(job, self.size, self.runs, equals(values), first=first)
        note = f"stored in {stored_bytes(path) / self.size:.2f} of its size, {wire_form()}"
        whole = Row("stores", name, ours, self.link, self.peers(path, codec, values), note=note)
        feed = pinflow.Feed(path, FRAMES_A_BATCH, shuffle=True, framework="torch")
        ours = measure_feed(feed, values, self.runs)
        return whole, Row("stores", f"{name}, shuffled", ours, self.link)

    def uncompressed(self) -> None:
        for name, suffix in (("HDF5, uncompressed", ".h5"), ("Zarr, uncompressed", ".zarr")):
            path = self.write(suffix, self.frames, "none")
            for row in self.read(name, path, "none", self.frames):
                row.aim_at_link(0.75)
                self.context.add(row)

    def bitshuffle(self) -> None:
        sparse = poisson(torch.full(self.frames.shape, 0.02, device=DEVICE))
        for kind, values, least in (("noisy", self.frames, 1.2), ("sparse", sparse, 3)):
            path = self.write(".h5", values, "bitshuffle-lz4")
            for row in self.read(f"HDF5, bitshuffle-LZ4, {kind}", path, "bitshuffle-lz4", values):
                row.aim_at_link(least)
                self.context.add(row)

    def host_codecs(self) -> None:
        for name, codec, least in (
            ("Zarr, zstd", "zstd", 2.5),
            ("Zarr, blosc with bitshuffle-LZ4", "bitshuffle-lz4", 2.5),
            ("Zarr, gzip", "gzip", 1),
        ):
            path = self.write(".zarr", self.frames, codec)
            whole, shuffled = self.read(name, path, codec, self.frames)
            whole.peers[CODEC_ALONE] = measure_codec(path, codec, self.size)
            whole.aim_at_peer(CODEC_ALONE, 0.8)
            whole.aim_at_best_peer(ZARR_READERS, least)
            self.context.add(whole)
            self.context.add(shuffled)

    def cold(self) -> None:
        path = self.write(".h5", self.frames, "none")
        disk.evict(path)
        peers: dict[str, Measurement | None] = {"the disk": disk.measure_read(path)}
        # On its own, pinflow reads directly only a file that will not fit the page cache.
        with patch.dict(os.environ, PINFLOW_DIRECT_IO="1"):
            ours = measure(load_job(path), self.size, 0, equals(self.frames))
        row = Row("stores", "HDF5, uncompressed, cold, read directly", ours, self.link, peers)
        row.aim_at_peer("the disk", 0.9)
        row.limit_cpu(0.3)
        self.context.add(row)

    def records(self) -> None:
        rows = self.frames.view(-1, ROW)
        path = self.write(".zarr", rows, "zstd", ROWS_A_CHUNK)

        def row_of(name: str, measurement: Measurement) -> Row:
            return Row("records", name, measurement, unit="records/s", record_bytes=2 * ROW)

        def epoch(block: int | None) -> Measurement:
            feed = pinflow.Feed(path, ROWS_A_BATCH, shuffle_block=block, framework="torch")
            return measure_feed(feed, rows, 1)

        in_order = row_of("In order", epoch(None))
        self.context.add(in_order)
        row = row_of("With `shuffle_block`", epoch(ROWS_A_CHUNK))
        row.aim_at_row("in order", in_order, 0.7)
        self.context.add(row)

        order = np.random.default_rng(0).permutation(len(rows))[: 4 * ROWS_A_BATCH]
        expected = rows.view(torch.int16)[torch.from_numpy(order).to(DEVICE)]
        check = batches_equal(expected)

        def with_pinflow() -> list[Any]:
            return list(pinflow.Feed(path, ROWS_A_BATCH, order, framework="torch"))

        def with_zarr() -> list[Any]:
            array = zarr.open_array(path)
            return [to_device(torch.from_numpy(array.oindex[it])) for it in np.split(order, 4)]

        row = row_of("Fully shuffled", measure(with_pinflow, expected.nbytes, 0, check))
        peer = "zarr-python's `oindex`"
        job = zarr and with_zarr
        row.peers[peer] = measure_peer(self.context, peer, job, expected.nbytes, 0, check)
        row.aim_at_peer(peer, 1)
        self.context.add(row)

    def memory(self) -> None:
        """A load's memory must depend neither on the file's size nor on its number of chunks."""

        def load(values: Any) -> Measurement:
            job = load_job(self.write(".h5", values, "none"))
            return measure(job, values.nbytes, 0, equals(values))

        tenth = load(first_tenth(self.frames))
        for name, values in (
            ("A chunk a frame", self.frames),
            ("Chunks of 1 KiB", self.frames.view(-1, ROW)),
        ):
            row = Row("store-memory", name, load(values), self.link)
            row.limit_memory_to_tenth(tenth)
            self.context.add(row)
