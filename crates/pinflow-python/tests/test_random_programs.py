"""Seeded programs of uploads, feeds, streams and dropped arrays, with PyTorch's calls and with ours.

Each program is right by PyTorch's rules. Streams are held up at random, so that a missing wait, or
memory that is reused too early, shows as another value.
"""

import itertools
import random
from dataclasses import dataclass, field

import numpy as np
import pytest

import pinflow
from on_gpu import idle_device, stall, torch  # noqa: F401

# Few sizes, so that blocks are reused: below and above the size from which copies are staged.
SIZES = [1 << 8, 1 << 15, 1 << 19]
SETS = {size: np.repeat(np.arange(12, dtype=np.float32)[:, None], size, 1) for size in SIZES}
STEPS = 250


class Plain:
    def upload(self, host):
        return torch.as_tensor(host).cuda()

    def upload_into(self, values, out, stream):
        with torch.cuda.stream(stream):
            out.copy_(torch.from_numpy(values))

    def download(self, x):
        return x.cpu().numpy()

    def pinned(self, size):
        return torch.empty(size, pin_memory=True)

    def feed(self, records, order):
        return (torch.from_numpy(records[[index]]).cuda() for index in order)

    def prefetch(self, loader):
        return (batch.cuda() for batch in loader)


class Ours:
    def upload(self, host):
        return pinflow.upload(host, framework="torch")

    def upload_into(self, values, out, stream):
        pinflow.upload(values, out=out, stream=stream)

    def download(self, x):
        return pinflow.download(x, pinned=x.numel() == SIZES[1])

    def pinned(self, size):
        return torch.from_numpy(pinflow.pinned_empty(size, "float32"))

    def feed(self, records, order):
        return iter(pinflow.Feed(records, 1, order, cache=records.nbytes // 3, framework="torch"))

    def prefetch(self, loader):
        return iter(pinflow.prefetch(loader))


class ForgetsToWait(Ours):
    """Shows that the programs can tell a wrong library from a right one."""

    def upload(self, host):
        with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
            return super().upload(host)


@dataclass
class Held:
    tensor: object
    value: float
    #: The stream that may still be writing it.
    writer: object = None
    readers: set = field(default_factory=set)


class Program:
    def __init__(self, seed, calls):
        self.random, self.calls = random.Random(seed), calls
        self.streams = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
        self.held, self.seen, self.expected, self.loops = [], [], [], []
        self.numbers = itertools.count(100)

    def run(self):
        actions = [self.upload, self.upload_pinned, self.copy_pinned, self.overwrite, self.download]
        actions += [self.next_batch, self.use, self.drop] * 2 + [self.start_loop, self.scribble]
        for _ in range(STEPS):
            with torch.cuda.stream(self.random.choice(self.streams)):
                stall(self.random.choice([0, 0, 0, 0.3, 2]))
                self.random.choice(actions)()
        torch.cuda.synchronize()
        return [tuple(map(float, pair)) for pair in self.seen], [(v, v) for v in self.expected]

    def take(self):
        """Some tensor, made safe to read in the current stream."""
        if not self.held:
            self.upload()
        held, stream = self.random.choice(self.held), torch.cuda.current_stream()
        if held.writer is not None:
            stream.wait_stream(held.writer)
        held.tensor.record_stream(stream)
        held.readers.add(stream)
        return held

    def upload(self):
        values = np.full(self.random.choice(SIZES), value := next(self.numbers), np.float32)
        self.held.append(Held(self.calls.upload(values), value))
        values[:] = -1

    def upload_pinned(self):
        held = self.take()
        pinned = self.calls.pinned(held.tensor.numel()).fill_(-2)
        pinned.copy_(held.tensor.view(-1), non_blocking=True)
        self.held.append(Held(self.calls.upload(pinned), held.value))

    def copy_pinned(self):
        pinned = self.calls.pinned(self.random.choice(SIZES)).fill_(value := next(self.numbers))
        self.held.append(Held(pinned.cuda(non_blocking=True), value, torch.cuda.current_stream()))

    def overwrite(self):
        held, stream = self.take(), torch.cuda.current_stream()
        for reader in held.readers:
            stream.wait_stream(reader)
        held.value, held.writer = next(self.numbers), stream
        values = np.full(held.tensor.shape, held.value, np.float32)
        with torch.cuda.stream(self.random.choice(self.streams)):
            self.calls.upload_into(values, held.tensor, stream)
        values[...] = -3

    def download(self):
        held = self.take()
        values = self.calls.download(held.tensor)
        self.seen.append((values.min(), values.max()))
        self.expected.append(held.value)

    def use(self):
        held = self.take()
        stall(self.random.choice([0, 1]))
        self.seen.append(held.tensor.aminmax())
        self.expected.append(held.value)

    def drop(self):
        if self.held:
            del self.held[self.random.randrange(len(self.held))]

    def scribble(self):
        torch.full((self.random.choice(SIZES),), -4.0, device="cuda")

    def start_loop(self):
        records = SETS[self.random.choice(SIZES)]
        order = self.random.choices(range(len(records)), k=20)
        if self.random.random() < 0.5:
            batches = self.calls.feed(records, order)
        else:
            batches = self.calls.prefetch(reusing_loader(records, order))
        self.loops = [*self.loops[-2:], (batches, iter(order))]

    def next_batch(self):
        if not self.loops:
            self.start_loop()
        batches, order = self.random.choice(self.loops)
        if (index := next(order, None)) is not None:
            self.held.append(Held(next(batches), index))


def reusing_loader(records, order):
    buffer = torch.empty(records.shape[1])
    for index in order:
        yield buffer.copy_(torch.from_numpy(records[index]))


@pytest.mark.parametrize("seed", range(24))
def test_a_random_program_gives_what_it_gives_with_pytorch_s_calls(seed):
    plain, expected = Program(seed, Plain()).run()
    assert plain == expected and len(plain) > 20, "the program itself is wrong"
    assert Program(seed, Ours()).run()[0] == plain


def test_the_programs_catch_a_library_that_forgets_to_wait():
    runs = (Program(seed, ForgetsToWait()).run() for seed in range(8))
    assert any(seen != expected for seen, expected in runs)
