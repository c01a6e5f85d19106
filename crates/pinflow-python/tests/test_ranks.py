"""Feeds among several processes."""

import itertools
import pickle

import numpy as np
import pytest

import pinflow
from pinflow import Feed, _frameworks
from support import joined, run_script, values_of

NUMBERS = np.arange(103)


def shares(world_size, become, make):
    """The batches of each rank, after checking that `len` counted them."""
    found = []
    for rank in range(world_size):
        become(rank, world_size)
        feed = make()
        found.append(values_of(feed))
        assert len(feed) == len(found[-1])
    return found


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


@pytest.mark.parametrize("order", [None, [4, 2, 9], "sampler", "iterator"])
def test_a_feed_that_cannot_know_what_is_meant_raises_until_it_is_told(order, become):
    become(1, 2)
    make = {"sampler": lambda: dict.fromkeys([4, 2, 9]), "iterator": lambda: iter([4, 2, 9])}
    given = make[order] if isinstance(order, str) else lambda: order
    whole = list(NUMBERS) if order is None else [4, 2, 9]
    with pytest.raises(ValueError, match=r"one of 2 processes.*shard=True.*shard=False"):
        next(iter(Feed(NUMBERS, 10, given())))
    assert list(joined(Feed(NUMBERS, 10, given(), shard=False))) == whole
    assert list(joined(Feed(NUMBERS, 10, given(), shard=True))) == whole[1::2]
    assert list(joined(Feed(NUMBERS, 10, given(), rank=0))) == whole[::2]
    assert list(joined(Feed(NUMBERS, 10, given(), world_size=1))) == whole


@pytest.mark.parametrize("world_size", [2, 3, 8])
@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_unshuffled_shares_hold_each_record_once_in_as_many_batches(world_size, batch_size, become):
    for records in [*range(2 * world_size + 2), *(5 * world_size + n for n in (-1, 0, 1, 2))]:

        def make(records=records, **options):
            return Feed(NUMBERS[:records], batch_size, shard=True, **options)

        found = shares(world_size, become, make)
        assert sorted(flat(flat(found))) == list(range(records))
        assert all(1 <= len(batch) <= batch_size for batch in flat(found))
        most = -(-records // (world_size * batch_size))
        is_possible = most <= records // world_size
        assert ({len(share) for share in found} == {most}) == is_possible

        found = shares(world_size, become, lambda make=make: make(drop_last=True))
        assert {len(share) for share in found} == {records // world_size // batch_size}
        assert all(len(batch) == batch_size for batch in flat(found))


def test_the_shares_of_a_long_sampler_end_together(become):
    class Unsized:
        def __iter__(self):
            return (number % 103 for number in range(3 * 2 * 1024 * 2 + 1))

    found = []
    for rank in range(3):
        become(rank, 3)
        found.append(values_of(Feed(NUMBERS, 2, Unsized(), shard=True, device="host")))
    assert {len(share) for share in found} == {2049}
    assert sorted(flat(flat(found))) == sorted(Unsized())


def test_a_batch_sampler_s_batches_are_dealt_out_and_split_to_come_out_even(become):
    batches = [[0, 1, 2], [3], [4, 5, 6, 7], [8]]
    found = shares(3, become, lambda: Feed(NUMBERS, batch_sampler=batches, shard=True))
    assert [len(share) for share in found] == [2, 2, 2]
    assert sorted(flat(flat(found))) == list(range(9))
    assert all(any(set(ours) <= set(theirs) for theirs in batches) for ours in flat(found))


def test_len_counts_batches_that_are_too_small_to_split(become):
    data = pytest.importorskip("torch").utils.data
    for batches in [[0], [1, 2], [3]], data.BatchSampler(range(4), 1, False):
        found = shares(5, become, lambda given=batches: Feed(NUMBERS, order=given, shard=True))
        assert found == [[[0]], [[1]], [[2]], [[3]], []]


def test_a_batch_sampler_over_a_distributed_sampler_needs_nothing_more(become):
    data = pytest.importorskip("torch").utils.data
    become(1, 2)
    sampler = data.BatchSampler(data.DistributedSampler(range(103), 2, 1), 8, drop_last=False)
    feed = Feed(NUMBERS, order=sampler)
    feed.set_epoch(2)
    assert (values_of(feed), sampler.sampler.epoch) == (list(sampler), 2)


@pytest.mark.parametrize("peeks", [1, 2, 4])
@pytest.mark.parametrize("keep", [False, True])
def test_peeks_on_one_rank_give_new_batches_and_keep_the_ranks_in_step(peeks, keep, become):
    become(0, 2)
    feed, twin, kept = *(Feed(NUMBERS, 10, shuffle=True) for _ in range(2)), []
    seen = []
    for _ in range(peeks):
        kept = [*kept[: keep * peeks], iter(feed)]
        seen.append(tuple(pinflow.download(next(kept[-1]))))
    assert len(set(seen)) == peeks
    ours, theirs = values_of(feed), values_of(twin)
    assert sorted(ours) == sorted(theirs) and list(map(len, ours)) == list(map(len, theirs))
    assert values_of(feed) == values_of(twin)


@pytest.mark.parametrize("peeks", [1, 3])
def test_ranks_that_split_nothing_get_new_peeks_and_then_the_same_batches(peeks, become):
    become(0, 2)
    feed, twin = (Feed(NUMBERS, 10, shuffle=True, shard=False) for _ in range(2))
    seen = [next(iter(feed)) for _ in range(peeks)]
    assert len(set(joined(seen))) == 10 * peeks
    assert values_of(feed) == values_of(twin)


@pytest.mark.parametrize("world_size", [1, 2])
def test_peeks_go_on_giving_new_batches_past_the_end_of_an_epoch(world_size, become):
    become(0, world_size)
    feed = Feed(NUMBERS, 10, shuffle=True)
    assert len({tuple(pinflow.download(next(iter(feed)))) for _ in range(30)}) == 30


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_loop_that_took_two_batches_ends_its_epoch(world_size, become):
    become(0, world_size)
    feed, twin = (Feed(NUMBERS, 10, shuffle=True) for _ in range(2))
    iter(feed)
    assert len(list(itertools.islice(feed, 2))) == 2
    twin.set_epoch(1)
    assert (feed.epoch, values_of(feed)) == (1, values_of(twin))


@pytest.mark.parametrize("world_size", [1, 2])
def test_two_loops_side_by_side_get_an_epoch_each(world_size, become):
    become(0, world_size)
    feed, twin = (Feed(NUMBERS, 10, shuffle=True, cache=1000) for _ in range(2))
    first, second = map(values_of, zip(*zip(feed, feed, strict=True), strict=True))
    assert [first, second] == [values_of(twin), values_of(twin)]
    assert feed.report.records == twin.report.records


def test_a_pickled_feed_takes_its_rank_where_it_arrives(become):
    sent = pickle.dumps(Feed({"x": NUMBERS}, 10, shuffle=True, seed=3))
    become(1, 2)
    expected = joined(Feed(NUMBERS, 10, shuffle=True, seed=3))
    np.testing.assert_array_equal(joined(batch["x"] for batch in pickle.loads(sent)), expected)


def test_ranks_come_from_a_process_group_that_is_joined_after_the_feed_is_made(tmp_path):
    pytest.importorskip("torch")
    assert run_script(f"""
        import torch, torch.distributed as dist
        os.environ.update(PINFLOW_DEVICE="host", GLOO_SOCKET_IFNAME="lo")
        feed = pinflow.Feed(np.arange(100), 10, shuffle=True, framework="numpy")
        def work(rank):
            if rank == 0:
                next(iter(feed))
            dist.init_process_group("gloo", "file://{tmp_path}/group", rank=rank, world_size=2)
            both = [None, None]
            dist.all_gather_object(both, np.concatenate(list(feed)).tolist())
            if rank == 0:
                print(sorted(both[0] + both[1]) == list(range(100)), len(feed), feed.world_size)
        torch.multiprocessing.start_processes(work, (), 2, start_method="fork")
    """) == ["True 5 2"]


class Library(_frameworks.Library):
    def __init__(self, current=0, cuda=True):
        self.current, self.cuda = current, cuda

    def takes(self, api):
        return self.cuda or api == "host"

    def current_gpu(self):
        return self.current


@pytest.mark.parametrize(
    ("name", "library", "gpus", "local_rank", "chosen"),
    [
        ("auto", Library(current=2), 4, 1, "cuda:2"),
        ("cuda", Library(current=2), 4, None, "cuda:2"),
        ("auto", Library(), 4, 3, "cuda:3"),
        ("auto", Library(), 1, 3, "cuda:0"),
        ("auto", Library(), 4, None, "cuda"),
        ("auto", Library(cuda=False), 4, 3, "host"),
        ("auto", Library(), 0, 3, "host"),
        ("auto", None, 0, 3, "auto"),
    ],
)
def test_the_default_device(name, library, gpus, local_rank, chosen):
    assert _frameworks.choose_device(name, library, gpus, local_rank) == chosen


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_peek_leaves_ranks_that_split_a_seeded_sampler_in_step(sets_epoch):
    torch = pytest.importorskip("torch")
    records = np.arange(24)

    def make(rank):
        generator = torch.Generator().manual_seed(1)
        sampler = torch.utils.data.RandomSampler(records, generator=generator)
        return Feed(records, 3, sampler, rank=rank, world_size=2)

    feeds = make(0), make(1)
    next(iter(feeds[0]))
    for epoch in range(2):
        for feed in feeds if sets_epoch else ():
            feed.set_epoch(epoch)
        assert sorted(np.concatenate([joined(feed) for feed in feeds])) == list(records)
    peeks = [tuple(joined([next(iter(feeds[0]))])) for _ in range(9)]
    assert len(set(peeks)) == 9


def test_a_child_that_is_handed_a_feed_takes_its_own_rank():
    lines = run_script("""
        os.environ["WORLD_SIZE"] = "2"
        feed = pinflow.Feed(np.arange(4), 2, shard=True)
        if os.fork() == 0:
            os.environ["RANK"] = "1"
            print(feed.rank, feed.world_size, flush=True)
            os._exit(0)
        os.wait()
    """)
    assert lines == ["1 2"]
