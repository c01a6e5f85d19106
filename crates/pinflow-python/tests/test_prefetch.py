"""prefetch."""

import collections
import gc
import itertools
import threading
import time
import weakref
from collections import OrderedDict, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass, field

import numpy as np
import pytest

import pinflow
from pinflow._prefetch import wrapped
from support import TORCH_DEVICE, assert_holds, joined, ramp, run_script, values_of


@dataclass(frozen=True)
class Sample:
    image: object
    name: str


def test_nesting_is_kept_and_other_values_pass_through():
    pair, names = namedtuple("pair", "a b"), np.array(["x", "y"])
    batch = OrderedDict(p=pair(ramp(3), [ramp(4), None]), s=Sample(ramp(5), "five"), n=names, k=7)
    (result,) = pinflow.prefetch([batch])
    assert (type(result), type(result["p"]), type(result["p"].b)) == (OrderedDict, pair, list)
    for array, length in [(result["p"].a, 3), (result["p"].b[0], 4), (result["s"].image, 5)]:
        assert isinstance(array, pinflow.Array)
        assert_holds(array, ramp(length))
    assert (result["p"].b[1], result["s"].name, result["k"]) == (None, "five", 7)
    assert result["n"] is names
    assert isinstance(batch["s"].image, np.ndarray)


def test_a_record_array_passes_through():
    records = np.rec.array([(1, 2.0)], "i4,f4")
    assert next(iter(pinflow.prefetch([records]))) is records


def test_a_mapping_of_the_loaders_own_is_left_as_it_was():
    class Batch(MutableMapping):
        def __init__(self, **parts):
            self.parts = parts

        def __getitem__(self, key):
            return self.parts[key]

        def __setitem__(self, key, part):
            self.parts[key] = part

        def __delitem__(self, key):
            del self.parts[key]

        def __iter__(self):
            return iter(self.parts)

        def __len__(self):
            return len(self.parts)

    def loader():
        batch = Batch(x=(buffer := np.zeros(1)))
        for buffer[0] in range(5):
            yield batch

    assert list(joined(batch["x"] for batch in pinflow.prefetch(loader()))) == [0, 1, 2, 3, 4]


@pytest.mark.filterwarnings("error:prefetch")
def test_a_data_loader_with_workers_gives_tensors_on_the_device_every_epoch():
    torch = pytest.importorskip("torch")
    values = torch.from_numpy(ramp(50, 6))
    data = torch.utils.data
    loader = data.DataLoader(data.TensorDataset(values), 8, num_workers=1, persistent_workers=True)
    batches = pinflow.prefetch(loader)
    assert len(batches) == 7
    for _ in batches:
        break
    for _ in range(2):
        assert torch.equal(torch.cat([x for (x,) in batches]), values.to(TORCH_DEVICE))


def test_a_loader_may_reuse_its_buffer():
    def loader():
        buffer = np.empty((1, 100_000))
        for number in range(20):
            buffer[:] = number
            yield buffer

    assert (joined(pinflow.prefetch(loader(), depth=2)) == np.arange(20)[:, None]).all()


def test_the_loader_s_error_arrives_after_the_batches_before_it():
    def loader():
        yield from [ramp(2)] * 3
        raise KeyError("no such sample")

    delivered = []
    with pytest.raises(KeyError, match="no such sample"):
        delivered.extend(pinflow.prefetch(loader()))
    assert len(delivered) == 3


def test_it_reads_a_bounded_way_ahead_and_stops_with_the_loop():
    counter = itertools.count()
    for _ in pinflow.prefetch((ramp(2) for _ in counter), depth=3):
        break
    assert all(thread.name != "pinflow-prefetch" for thread in threading.enumerate())
    assert next(counter) <= 4


@pytest.mark.parametrize("taken", [1, 99])
def test_the_loader_s_iterator_is_let_go_with_the_loop(taken):
    class Loader:
        def __iter__(self):
            iterator = (ramp(2) for _ in range(9))
            self.iterator = weakref.ref(iterator)
            return iterator

    batches = pinflow.prefetch(loader := Loader())
    gc.disable()
    try:
        list(itertools.islice(batches, taken))
        assert loader.iterator() is None
    finally:
        gc.enable()


def prefetched(batch):
    return next(iter(pinflow.prefetch([batch])))


def test_tensors_come_out_as_their_own_to_gives_them():
    torch = pytest.importorskip("torch")

    class Boxes(torch.Tensor):
        pass

    values = torch.from_numpy(ramp(2, 3, 4, 5))
    channels_last = values.contiguous(memory_format=torch.channels_last)
    strided = [
        channels_last,
        channels_last[:, :1],
        values.permute(3, 0, 2, 1)[::2],
        values[0, 0, 0, 0],
    ]
    strided += [
        values[:1].expand(4, 3, 4, 5),
        values.as_subclass(Boxes),
        values[:0],
        values.bfloat16(),
    ]
    for tensor in strided:
        ours, theirs = prefetched(tensor), tensor.to(TORCH_DEVICE, copy=True)
        assert (type(ours), ours.device, ours.dtype) == (type(theirs), theirs.device, theirs.dtype)
        assert torch.equal(ours, theirs) and (ours.stride() == theirs.stride() or not ours.numel())

    boxes = values.as_subclass(Boxes)
    boxes.canvas = (4, 5)
    assert prefetched(boxes).canvas == (4, 5)
    for sparse in values[0, 0].to_sparse(), values[0, 0].to_sparse_csr():
        ours = prefetched(sparse)
        assert ours.layout == sparse.layout
        assert torch.equal(ours.to_dense(), values[0, 0].to(TORCH_DEVICE))
    for layout in torch.strided, torch.jagged:
        ours = prefetched(torch.nested.nested_tensor([values[0], values[1, :2]], layout=layout))
        assert torch.equal(ours.unbind()[1], values[1, :2].to(TORCH_DEVICE))
    weights = torch.ones(3, requires_grad=True)
    prefetched(weights * 2).sum().backward()
    assert weights.grad.tolist() == [2, 2, 2]


def test_containers_come_out_as_their_own_to_gives_them():
    torch = pytest.importorskip("torch")

    @dataclass
    class Batch:
        tokens: object
        lengths: object

        def to(self, device):
            return Batch(self.tokens.to(device), self.lengths)

    @dataclass
    class Partial:
        given: object
        unset: object = field(init=False)

    class Rows(list):
        pass

    packed = prefetched(torch.nn.utils.rnn.pack_sequence([torch.ones(3, 2), torch.ones(2, 2)]))
    assert (packed.data.device, packed.batch_sizes.is_cpu) == (torch.device(TORCH_DEVICE), True)
    lengths = np.arange(3)
    assert prefetched(Batch(torch.ones(3), lengths)).lengths is lengths
    (partial := Partial(Rows([ramp(2), torch.Size([1])]))).extra = ramp(3)
    moved = prefetched(partial)
    assert (type(moved.given), moved.given[1]) == (Rows, torch.Size([1]))
    assert isinstance(moved.given[0], pinflow.Array) and isinstance(moved.extra, pinflow.Array)


def test_the_loader_runs_in_the_consumer_s_modes():
    torch = pytest.importorskip("torch")

    def loader():
        yield torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")

    assert list(pinflow.prefetch(loader(), depth=2)) == [(True, False)]
    with torch.no_grad(), torch.autocast("cpu"):
        assert list(pinflow.prefetch(loader(), depth=2)) == [(False, True)]


@pytest.mark.parametrize("kind", [iter, lambda rows: (row for row in rows)])
@pytest.mark.parametrize("anew", [False, True])
def test_an_iterator_loses_no_batch_at_a_break(kind, anew):
    rows = kind(list(np.arange(9)[:, None]))
    batches, taken = pinflow.prefetch(rows, depth=3), []
    for count in 1, 2, 1, 99:
        taken += values_of(
            itertools.islice(pinflow.prefetch(rows, depth=2) if anew else batches, count)
        )
    assert taken == [[number] for number in range(9)]


class Stream:
    """It is its own iterator, and does not rewind."""

    def __init__(self, rows):
        self.rows = iter(rows)
        self.loops = 0

    def __iter__(self):
        self.loops += 1
        return self

    def __next__(self):
        return next(self.rows)


class Holder(Stream):
    def __iter__(self):
        return self.rows


@pytest.mark.parametrize("kind", [iter, lambda rows: (row for row in rows), Stream, Holder])
def test_an_iterator_that_the_program_holds_goes_on_directly_after_a_break(kind):
    rows = kind(list(np.arange(5)[:, None]))
    with pytest.warns(RuntimeWarning, match="also holds its iterator.*depth=2"):
        assert values_of(itertools.islice(pinflow.prefetch(rows), 2)) == [[0], [1]]
    assert values_of(rows) == [[2], [3], [4]]


class PassesOn:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        yield from self.rows


def from_closure(rows):
    def loader():
        yield from rows

    return loader()


def in_data_loader(rows):
    data = pytest.importorskip("torch").utils.data
    return data.DataLoader(type("Rows", (PassesOn, data.IterableDataset), {})(rows), None)


WRAPPERS = [
    lambda rows: itertools.islice(rows, 9),
    lambda rows: map(np.copy, itertools.chain(rows)),
    lambda rows: (row for _, row in enumerate(rows)),
    PassesOn,
    from_closure,
    in_data_loader,
]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_an_iterator_inside_a_wrapper_goes_on_directly_after_a_break(wrap):
    rows = iter(list(np.arange(5)[:, None]))
    batches = pinflow.prefetch(wrap(rows))
    with pytest.warns(RuntimeWarning, match="one inside it.*depth=2"):
        assert values_of(itertools.islice(batches, 2)) == [[0], [1]]
    assert values_of(rows) == [[2], [3], [4]]


@pytest.mark.filterwarnings("error:prefetch")
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_wrapper_of_a_loader_that_starts_afresh_is_read_ahead(wrap):
    rows = list(np.arange(9)[:, None])
    loop = iter(pinflow.prefetch(wrap(rows)))
    next(loop)
    assert any(thread.name == "pinflow-prefetch" for thread in threading.enumerate())
    loop.close()


@pytest.mark.parametrize("wrap", [lambda feed: feed, *WRAPPERS[:4]])
def test_a_loader_s_saved_state_skips_no_batch(wrap):
    feed, resumed = (pinflow.Feed(np.arange(6), 1) for _ in range(2))
    batches = pinflow.prefetch(wrap(feed))
    with pytest.warns(RuntimeWarning, match="state_dict.*depth=2"):
        assert values_of(itertools.islice(batches, 2)) == [[0], [1]]
    resumed.load_state_dict(feed.state_dict())
    assert values_of(resumed) == [[2], [3], [4], [5]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [list, iter, lambda rows: (row for row in rows)])
def test_any_other_loader_is_read_ahead_in_every_loop(kind):
    batches = pinflow.prefetch(kind(list(np.arange(9)[:, None])))
    for _ in range(2):
        loop = iter(batches)
        next(loop)
        assert any(thread.name == "pinflow-prefetch" for thread in threading.enumerate())
        loop.close()


@pytest.mark.parametrize("kind", [iter, lambda rows: (row for row in rows)])
def test_what_was_read_ahead_goes_with_its_iterator(kind):
    class Marker:
        pass

    markers = [Marker() for _ in range(9)]
    alive = weakref.WeakSet(markers)
    for _ in pinflow.prefetch(kind(markers)):
        break
    del markers, _
    assert not alive


@pytest.mark.parametrize("taken", [1, 3])
def test_a_loader_that_rewinds_itself_starts_afresh_after_a_break(taken):
    class Loader:
        def __iter__(self):
            self.rows = iter(np.arange(4)[:, None])
            return self

        def __next__(self):
            return next(self.rows)

    batches = pinflow.prefetch(Loader(), depth=3)
    for number, _ in enumerate(batches, 1):
        if number == taken:
            time.sleep(0.1)
            break
    assert list(joined(batches)) == [0, 1, 2, 3]


def test_iterators_that_refer_to_each_other_are_each_looked_at_once():
    class Node:
        def __iter__(self):
            return self

        def __next__(self):
            raise StopIteration

    nodes = [Node() for _ in range(60)]
    for node in nodes:
        node.others = list(nodes)
    assert len(list(itertools.islice(wrapped.parts_of(nodes[0]), 100_000))) < 2 * 61 * 61


def test_a_loader_that_goes_on_loses_no_batch_at_a_break():
    class Shared:
        rows = (row for row in np.arange(5)[:, None])

        def __iter__(self):
            return self.rows

    class Own:
        rows = iter(np.arange(5)[:, None])

        def __iter__(self):
            """It goes on where it was."""
            return self

        def __next__(self):
            return next(self.rows)

    for loader in Shared(), Own():
        for _ in pinflow.prefetch(loader, depth=2):
            time.sleep(0.1)
            break
        assert list(joined(pinflow.prefetch(loader, depth=2))) == [1, 2, 3, 4]


def test_batches_that_were_read_ahead_suit_the_prefetch_that_gives_them():
    torch = pytest.importorskip("torch")
    rows = iter(np.arange(4)[:, None])
    for _ in pinflow.prefetch(rows, depth=2):
        time.sleep(0.1)
        break
    later = pinflow.prefetch(rows, depth=2, framework="torch")
    assert [type(row) for row in later] == [torch.Tensor] * 3


def test_an_object_that_moves_itself_may_reuse_its_tensors():
    torch = pytest.importorskip("torch")

    class Batch:
        def __init__(self, tokens):
            self.tokens = tokens

        def to(self, device):
            return Batch(self.tokens.to(device))

    def loader():
        batch = Batch(torch.zeros(1, device=TORCH_DEVICE))
        for number in range(5):
            batch.tokens.fill_(number)
            yield batch

    assert [int(batch.tokens) for batch in list(pinflow.prefetch(loader()))] == [0, 1, 2, 3, 4]


def test_h5py_s_items_may_be_open_in_the_loader_or_in_its_consumer(tmp_path):
    pytest.importorskip("h5py")
    lines = run_script(f"""
        import h5py
        file = h5py.File({str(tmp_path / "rows.h5")!r}, "w")
        for number in range(6):
            file[str(number)] = [number]

        def by_items():
            yield np.array([5])
            for _, row in file.items():
                yield row[:]

        def by_name():
            return (file[str(number)][:] for number in range(6))

        def read(row):
            return int(file[str(pinflow.download(row)[0])][0])

        print([read(row) for row in pinflow.prefetch(by_items())])
        print([read(row) for row, _ in zip(pinflow.prefetch(by_name()), file.items())])
        rows = iter(pinflow.prefetch(by_name(), depth=1))
        seen = [read(next(rows))]
        file.visit(lambda _: seen.extend(map(read, rows)))
        print(seen)
        for last in 5, 1:
            for row in pinflow.prefetch(by_items()):
                time.sleep(0.1)
                if read(row) == last:
                    break
            print(len(list(pinflow.prefetch(by_name()))), h5py._objects.phil._is_owned())
    """)
    every = str(list(range(6)))
    assert lines == [str([5, *range(6)]), every, every, "6 False", "6 False"]


def test_an_error_that_was_read_ahead_keeps_no_batch_alive():
    class Marker:
        pass

    alive = weakref.WeakSet()

    def marked():
        alive.add(marker := Marker())
        return marker

    class Loader:
        def __iter__(self):
            yield marked()
            yield marked()
            raise KeyError

    batches = pinflow.prefetch(Loader())
    for _ in batches:
        time.sleep(0.1)
        break
    del _
    gc.collect()
    assert not alive


@pytest.mark.parametrize("kind", [collections.deque, collections.UserList])
def test_arrays_in_other_sequences_are_moved(kind):
    given = kind([ramp(3), "name"])
    (batch,) = pinflow.prefetch([given])
    assert type(batch) is kind and isinstance(batch[0], pinflow.Array) and batch[1] == "name"
    assert isinstance(given[0], np.ndarray)
