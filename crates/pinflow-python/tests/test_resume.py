"""A feed's saved state, and the trainers that save it."""

import itertools
import json
import os
import socket

import numpy as np
import pytest

from pinflow import Feed
from support import joined, run_python, values_of

NUMBERS = np.arange(23)
# As the first version of the format wrote it. It has to keep giving these batches.
VERSION_1 = (
    '{"version": 1, "epoch": 1, "position": 10, "seed": 7, "records": 23, "sampler_epoch": null, '
    '"in_batches": false, "rank": 0, "batch_size": 5, "drawn": null, "swapped": null}'
)


def data():
    return pytest.importorskip("torch").utils.data


FEEDS = {
    "in order": lambda: Feed(NUMBERS, 5, shard=True),
    "shuffled": lambda: Feed(NUMBERS, 5, shuffle=True, seed=7),
    "drop_last": lambda: Feed(NUMBERS, 5, shuffle=True, drop_last=True, cache=100),
    "listed": lambda: Feed(NUMBERS, 2, [5, 5, 9, 1, 0, 22, 3, 8, 7], shard=True),
    "random sampler": lambda: Feed(NUMBERS, 5, data().RandomSampler(NUMBERS), shard=True),
    "iterator": lambda: Feed(NUMBERS, 5, iter(range(22, -1, -1)), shard=True),
    "distributed": lambda: Feed(NUMBERS, 5, data().DistributedSampler(NUMBERS, 2, 1)),
    "batch sampler": lambda: Feed(
        NUMBERS, order=data().BatchSampler(data().RandomSampler(NUMBERS), 4, False), shard=True
    ),
}


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("make", FEEDS.values(), ids=FEEDS)
def test_a_new_feed_gives_the_rest_of_the_epoch_from_any_batch(make, world_size, become):
    become(world_size - 1, world_size)
    for taken in itertools.count(1):
        first = make()
        first.set_epoch(3)
        loop = iter(first)
        if len(list(itertools.islice(loop, taken))) < taken:
            break
        saved = json.loads(json.dumps(first.state_dict()))
        second = make()
        second.load_state_dict(saved)
        assert second.state_dict() == saved
        assert (values_of(second), second.epoch) == (values_of(loop), 4)
    assert taken > 2
    assert (first.state_dict()["epoch"], first.state_dict()["position"]) == (4, 0)


def test_a_state_of_version_1_keeps_its_meaning():
    feed = Feed(NUMBERS, 5, shuffle=True)
    feed.load_state_dict(json.loads(VERSION_1))
    assert values_of(feed) == [[0, 22, 11, 16, 20], [17, 5, 21, 13, 8], [12, 7, 1]]
    assert list(joined(feed))[:5] == [2, 20, 13, 12, 6]


def after(batches, **options):
    feed = Feed(NUMBERS, 3, shuffle=True, **options)
    for number, _ in enumerate(feed, 1):
        if number == batches:
            break
    return feed.state_dict()


def test_set_epoch_keeps_a_loaded_position_only_in_its_own_epoch():
    for epoch, records in [(0, 17), (1, 23)]:
        feed = Feed(NUMBERS, 3, shuffle=True)
        feed.load_state_dict(after(2))
        feed.set_epoch(epoch)
        assert len(joined(feed)) == records


def test_a_peek_after_loading_leaves_the_position_as_it_is():
    feed, twin = (Feed(NUMBERS, 3, shuffle=True) for _ in range(2))
    for each in feed, twin:
        each.load_state_dict(after(2))
    next(iter(feed))
    assert values_of(feed) == values_of(twin)


def test_a_peek_inside_a_loop_leaves_the_state_that_of_the_loop():
    feed = Feed(NUMBERS, 3, shuffle=True)
    loop = iter(feed)
    list(itertools.islice(loop, 3))
    next(iter(feed))
    assert (feed.state_dict()["epoch"], feed.state_dict()["position"]) == (0, 9)


INNER_LOOPS = {
    "whole": list,
    "broken off": lambda feed: list(itertools.islice(feed, 3)),
    "peek": lambda feed: next(iter(feed)),
}


@pytest.mark.parametrize("inner", INNER_LOOPS.values(), ids=INNER_LOOPS)
@pytest.mark.parametrize("at", [1, 3])
def test_a_state_after_an_inner_loop_resumes_the_outer_one(inner, at):
    feed, resumed = (Feed(NUMBERS, 3, shuffle=True) for _ in range(2))
    outer = []
    for number, batch in enumerate(feed, 1):
        outer += values_of([batch])
        if number == at:
            inner(feed)
            resumed.load_state_dict(feed.state_dict())
    assert values_of(resumed) == outer[at:]
    assert values_of(resumed) == values_of(feed)


def test_a_loop_inside_a_resumed_loop_gets_a_whole_epoch():
    feed = Feed(NUMBERS, 3, shuffle=True)
    feed.load_state_dict(after(2))
    assert [len(joined(feed)) for _ in feed] == [23] * 6


def place(feed):
    state = feed.state_dict()
    return state["epoch"], state["position"]


def passed_on(batches):
    for batch in batches:  # noqa: UP028, as tqdm does it
        yield batch


def by_next(batches):
    next(batches)


def by_for(batches):
    for _ in batches:
        break


WRAPPERS = [iter, enumerate, passed_on, lambda feed: zip(itertools.count(), passed_on(feed))]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("take", [by_next, by_for])
def test_an_iterator_that_is_kept_for_samples_is_never_taken_for_an_outer_loop(wrap, take):
    feed = Feed(NUMBERS, 3, shuffle=True)
    kept = wrap(feed)
    take(kept), list(feed)
    assert place(feed) == (2, 0)
    with pytest.warns(RuntimeWarning, match="resumes the other loop"):
        take(kept)
    for number, _ in enumerate(feed, 1):
        if number < 3:
            take(kept)
            assert place(feed) == (2, 3 * number)
    with pytest.raises(RuntimeError, match="still open"):
        feed.state_dict()


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_for_statement_is_resumed_through_any_wrapper(wrap):
    feed = Feed(NUMBERS, 8, shuffle=True)
    assert [(list(feed), place(feed))[1] for _ in wrap(feed)] == [(0, 8), (0, 16), (0, 23)]


def test_a_state_that_is_saved_in_an_except_clause_resumes_the_loop_around_it():
    feed = Feed(NUMBERS, 8, shuffle=True)
    for number, _ in enumerate(feed, 1):
        try:
            list(feed)
            raise KeyError
        except KeyError:
            assert place(feed) == (0, min(8 * number, 23))


def test_a_peek_after_an_iterator_s_first_batch_leaves_the_state_that_of_the_iterator():
    feed = Feed(NUMBERS, 3, shuffle=True)
    loop = iter(feed)
    next(loop)
    next(iter(feed))
    assert place(feed) == (0, 3)


def test_two_iterators_that_take_turns_have_no_state():
    feed = Feed(NUMBERS, 3, shuffle=True)
    first = iter(feed)
    next(first), next(first)
    second = iter(feed)
    next(second), next(second)
    assert place(feed) == (1, 6)
    for each in first, second:
        next(each)
        with pytest.raises(RuntimeError, match="still open"):
            feed.state_dict()


def test_a_state_that_could_mean_either_of_two_loops_is_refused():
    feed = Feed(NUMBERS, 3, shuffle=True)
    kept = iter(feed)
    next(kept), next(kept), list(feed)
    with pytest.raises(RuntimeError, match="still open"):
        feed.state_dict()
    del kept
    assert (feed.state_dict()["epoch"], feed.state_dict()["position"]) == (2, 0)


def test_a_rank_that_peeked_resumes_without_losing_the_batch_that_it_passed_over(become):
    become(0, 2)
    first, second = (Feed(NUMBERS, 2, shuffle=True) for _ in range(2))
    for _ in range(3):
        next(iter(first))
    loop = iter(first)
    list(itertools.islice(loop, 2))
    second.load_state_dict(first.state_dict())
    assert values_of(second) == values_of(loop)


def test_a_rank_that_peeked_loses_no_record_with_another_batch_size(become):
    become(0, 2)
    first = Feed(NUMBERS, 2, shuffle=True)
    second, whole = (Feed(NUMBERS, 3, shuffle=True) for _ in range(2))
    next(iter(first))
    seen = joined(itertools.islice(first, 1))
    second.load_state_dict(first.state_dict())
    assert {*seen, *joined(second)} == set(joined(whole))


def test_one_rank_s_state_serves_other_ranks_and_batch_sizes():
    whole = list(joined(Feed(NUMBERS, 3, shuffle=True)))
    saved = after(2, rank=0, world_size=2)
    rest = []
    for rank in range(3):
        feed = Feed(NUMBERS, 2, shuffle=True, rank=rank, world_size=3)
        feed.load_state_dict(saved)
        rest.extend(joined(feed))
    assert sorted(rest) == sorted(whole[12:21])


@pytest.mark.parametrize("in_batches", [False, True])
def test_a_state_inside_a_split_batch_loses_no_record_on_other_ranks(in_batches):
    def ranks(world_size, batch_size, records):
        order = {"batch_size": batch_size}
        if in_batches:
            order = {"batch_sampler": np.split(NUMBERS[:records], range(4, records, 4))}
        return [
            Feed(NUMBERS[:records], **order, rank=rank, world_size=world_size)
            for rank in range(world_size)
        ]

    for (world_size, records), taken in itertools.product([(2, 17), (3, 13), (4, 18)], [1, 2]):
        before = ranks(world_size, 4, records)
        seen = [joined(itertools.islice(feed, taken)) for feed in before]
        for layout in (1, 4), (2, 2), (3, 1), (world_size, 4):
            rest = []
            for feed in ranks(*layout, records):
                feed.load_state_dict(before[0].state_dict())
                rest += itertools.chain(*values_of(feed))
            assert {*np.concatenate(seen), *rest} == set(range(records))
        assert len(np.concatenate(seen)) + len(rest) == records


def test_ranks_finish_the_epoch_that_one_process_drew():
    def make(**ranks):
        return Feed(NUMBERS, 3, data().RandomSampler(NUMBERS), **ranks)

    alone = make()
    seen = list(joined(itertools.islice(alone, 2)))
    for rank in range(2):
        feed = make(rank=rank, world_size=2)
        feed.load_state_dict(alone.state_dict())
        seen.extend(joined(feed))
    assert sorted(seen) == list(NUMBERS)


def test_a_block_shuffle_is_not_resumed_on_another_number_of_ranks():
    feed = Feed(NUMBERS, 3, shuffle_block=4)
    feed.load_state_dict(after(2, shuffle_block=4, rank=0, world_size=2))
    with pytest.raises(ValueError, match=r"Resume on 2, or call set_epoch\(1\)"):
        list(feed)
    feed.set_epoch(1)
    assert sorted(joined(feed)) == list(NUMBERS)


@pytest.mark.parametrize("in_batches", [False, True])
@pytest.mark.parametrize(("world_size", "batch_size"), [(1, 4), (4, 3), (2, 2), (2, 6)])
def test_a_distributed_sampler_resumes_with_other_ranks_and_batch_sizes(
    in_batches, world_size, batch_size
):
    records = np.arange(48)

    def make(rank, world_size, batch_size):
        sampler = data().DistributedSampler(records, world_size, rank)
        if in_batches:
            return Feed(records, batch_sampler=data().BatchSampler(sampler, batch_size, False))
        return Feed(records, batch_size, sampler)

    before = [make(rank, 2, 3) for rank in range(2)]
    seen = [joined(itertools.islice(feed, 2)) for feed in before]
    for rank in range(world_size):
        feed = make(rank, world_size, batch_size)
        feed.load_state_dict(before[0].state_dict())
        seen.append(joined(feed))
    assert sorted(np.concatenate(seen)) == list(records)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: {**state, "version": 2}, "version 2.*Upgrade"),
        (lambda state: {"epoch": 1}, "no version"),
        (lambda state: {"version": 1}, "lacks"),
        (lambda state: {**state, "position": -1}, "position is -1"),
        (lambda state: {**state, "records": 99}, "99 records, shuffled.*23 records"),
        (lambda state: {**state, "seed": None}, "unshuffled"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        Feed(NUMBERS, 3, shuffle=True).load_state_dict(change(after(2)))


def test_a_data_loader_over_a_feed_s_parts_gives_the_feed_s_batches():
    feed = Feed(NUMBERS, 5, shuffle=True, framework="torch")
    feed.sampler.set_epoch(2)
    parts = {"batch_sampler": feed.batch_sampler, "collate_fn": feed.collate_fn}
    assert (len(feed.dataset), len(feed.sampler), int(feed.dataset[-1])) == (23, 23, 22)
    listed, loaded = list(feed.sampler), values_of(data().DataLoader(feed.dataset, **parts))
    assert loaded == values_of(feed) and listed == list(itertools.chain(*loaded))


def run_trainer(name, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    settings = {"PINFLOW_DEVICE": "host", "GLOO_SOCKET_IFNAME": "lo", "MASTER_PORT": port}
    script = os.path.join(os.path.dirname(__file__), "trainers", name)
    return run_python(script, cwd=tmp_path, env={**os.environ, **settings}, timeout=400).stdout


def test_lightning_trains_and_resumes_alone_and_under_ddp(tmp_path):
    pytest.importorskip("pytorch_lightning")
    assert "resumed from 5 checkpoints alone and 2 under DDP" in run_trainer(
        "with_lightning.py", tmp_path
    )


def test_hugging_face_s_trainer_trains_evaluates_and_resumes(tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    assert "resumed from 3 checkpoints" in run_trainer("with_transformers.py", tmp_path)
