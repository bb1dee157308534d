"""``tracker.data.DataLoader`` in one process. Ranks are set by torchrun's environment variables."""

import gc
import os
import random
import weakref
from contextlib import suppress
from functools import partial
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils import data
from tqdm import tqdm

import tracker
from support.fitting import EVERY_STEP, Crash, CrashAt, events
from support.loading import (
    Forgetful,
    Noisy,
    Stream,
    as_pair,
    hugging_face,
    indices,
    interrupted,
    noise,
    plain,
    record,
    write_files,
)
from support.manual import blocks
from tracker._run.loop import source
from tracker.data import DataLoader
from tracker.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def on_ranks(ranks, function):
    found = []
    for rank in range(ranks):
        with patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(ranks)):
            found.append(function())
    return found


def in_turn(shares):
    """Returns the samples of all ranks, round by round."""
    rounds = range(max(map(len, shares)))
    return indices(each[at] for at in rounds for each in shares if at < len(each))


def alerts(folder):
    return [alert.message for alert in events(folder, "alert")]


def test_the_batches_depend_on_the_seed_and_the_pass_but_not_on_workers():
    def two_passes(**options):
        loader = DataLoader(Noisy(10), 3, shuffle=True, **options)
        return plain(loader), plain(loader)

    first, second = two_passes()
    assert sorted(indices(first)) == list(range(10)) != indices(first) != indices(second)
    assert len({draw for batch in first + second for draw in batch[1]}) == 20
    assert two_passes(num_workers=1) == two_passes(**PERSISTENT) == (first, second)
    seeded = two_passes(generator=torch.Generator().manual_seed(1))
    assert two_passes(seed=1) == seeded != (first, second)


@pytest.mark.parametrize("kind", [Noisy, Stream])
@pytest.mark.parametrize("workers", [0, 1])
def test_the_global_generators_are_left_alone(kind, workers):
    def draws(batches):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return [noise() for _ in batches]

    assert draws(DataLoader(kind(5), num_workers=workers)) == draws(range(5))


@given(
    st.sampled_from([Noisy, Stream]),
    *(st.integers(1, most) for most in (40, 5, 4)),
    st.booleans(),
)
def test_ranks_get_equally_many_batches_and_each_sample_once(kind, size, batch, ranks, drop_last):
    loader = partial(DataLoader, kind(size), batch, drop_last=drop_last)
    shares = on_ranks(ranks, lambda: plain(loader()))
    assert in_turn(shares) == list(range(size - size % (batch * ranks) * drop_last))
    assert all(0 < len(each[0]) <= batch for share in shares for each in share)
    if drop_last or (batch > 1 and size >= ranks):
        assert len(set(map(len, shares))) == 1
    if kind is Noisy:
        assert on_ranks(ranks, lambda: len(loader())) == list(map(len, shares))


KINDS = {
    "shuffled": lambda size, batch: DataLoader(Noisy(size), batch, shuffle=True),
    "sampler": lambda size, batch: DataLoader(
        Noisy(size), batch, sampler=data.SubsetRandomSampler(range(size))
    ),
    "batch sampler": lambda size, batch: DataLoader(
        Noisy(size), batch_sampler=[list(range(size))[at::7] for at in range(7)]
    ),
    "stream": lambda size, batch: DataLoader(Stream(size), batch),
}


@settings(max_examples=60)
@example("stream", 13, 2, 3, 3, 2)  # between two rounds that were cut anew
@example("stream", 13, 2, 3, 1, 2)
@example("stream", 7, 2, 3, 4, 1)
@given(st.sampled_from(list(KINDS)), *(st.integers(1, most) for most in (50, 4, 4, 4, 9)))
def test_other_ranks_go_on_with_the_samples_that_were_not_used(
    kind, size, batch, before, after, done
):
    def begin():
        planned = (loader := KINDS[kind](size, batch))._plan(1, False)
        used = plain(each for _, each in zip(range(done), loader, strict=False))
        return used, planned.position(len(used))

    def go_on():
        (loader := KINDS[kind](size, batch))._plan(1, False, done, position)
        return plain(loader)

    whole = on_ranks(before, lambda: plain(KINDS[kind](size, batch)))
    done = min(done, *map(len, whole))
    used, (position, *_) = zip(*on_ranks(before, begin), strict=True)
    rest = on_ranks(after, go_on)
    assert sorted(in_turn(used) + in_turn(rest)) == list(range(size))
    if before == after:
        assert rest == [share[done:] for share in whole]


def test_a_distributed_sampler_loses_its_padding_and_own_shares_are_kept():
    def with_sampler():
        sampler = data.DistributedSampler(dataset := Noisy(10), 4, int(os.environ["RANK"]))
        return plain(DataLoader(dataset, 2, sampler=sampler))

    assert sorted(in_turn(on_ranks(4, with_sampler))) == list(range(10))
    for kind in (Noisy, Stream):
        one, other = on_ranks(2, lambda kind=kind: plain(DataLoader(kind(4), 4, split=False)))
        assert indices(one) == indices(other) == [0, 1, 2, 3]
        assert one != other


def test_too_few_samples_for_the_ranks_give_a_warning(caplog):
    assert list(map(len, on_ranks(2, lambda: list(DataLoader(Noisy(3)))))) == [2, 1]
    assert caplog.text.count("raise batch_size or set drop_last") == 1


def test_torchs_arguments_give_torchs_batches():
    table = data.TensorDataset(torch.arange(7), torch.arange(7) * 2.0)
    for dataset, options in [
        (table, {"batch_size": 3}),
        (data.Subset(table, [5, -1, 0]), {"batch_size": 2, "drop_last": True}),
        (table, {"batch_size": None}),
        (table, {"batch_size": None, "sampler": [[0, 2], [1]]}),
        (table, {"batch_sampler": [[3], [1, -1]]}),
        ({"a": table[0], "b": table[1]}, {"batch_size": 2, "sampler": ["b", "a"]}),
        (table, {"batch_size": 4, "collate_fn": lambda samples: samples[-1]}),
    ]:
        ours, theirs = DataLoader(dataset, **options), data.DataLoader(dataset, **options)
        assert (len(ours), plain(ours)) == (len(theirs), plain(theirs)), options


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DataLoader(Noisy(2), seed=-1), "give a whole number"),
        (lambda: DataLoader(iter([1])), "or a torch.utils.data.IterableDataset"),
        (lambda: DataLoader(Noisy(2), sampler=count()), "give it __len__"),
    ],
)
def test_bad_input_names_the_cure(make, message):
    with pytest.raises(UsageError, match=message):
        make()


def weighted():
    generator = torch.Generator().manual_seed(3)
    return DataLoader(Noisy(9), 2, sampler=data.WeightedRandomSampler([1] * 9, 9, True, generator))


RESUMED = {
    "map": (lambda: DataLoader(Noisy(9), 2, shuffle=True), {}),
    "map, persistent": (lambda: DataLoader(Noisy(9), 2, shuffle=True, **PERSISTENT), {}),
    "sampler": (weighted, {}),
    "tqdm": (lambda: DataLoader(Noisy(9), 2, shuffle=True), {"wrap": partial(tqdm, disable=True)}),
    "stream": (lambda: DataLoader(Stream(9), 2), {}),
    "stream, accumulated": (lambda: DataLoader(Stream(9), 1), {"accumulate": 2}),
    "stream, cut short": (lambda: DataLoader(Stream(99), 2), {"limit": 5}),
    "stream, workers": (lambda: DataLoader(Stream(9), 2, num_workers=2), {"wrap": tqdm}),
    "stream, persistent": (lambda: DataLoader(Stream(9), 2, **PERSISTENT), {}),
}


@pytest.mark.parametrize("name", RESUMED)
def test_a_resume_gives_the_same_batches(tmp_path, name):
    make, options = RESUMED[name]
    whole = record(tmp_path / "whole", make, **options)
    assert whole[1, 0] != whole[2, 0]
    assert interrupted(tmp_path / "cut", make, (3, 5, 6, 10), **options) == whole
    assert not alerts(tmp_path / "cut")


@pytest.mark.parametrize("options", [{}, PERSISTENT], ids=["alone", "persistent"])
def test_a_hugging_face_stream_resumes_exactly(tmp_path, options):
    files = write_files(tmp_path / "files", 5, 2, 4, 1)

    def make():
        return DataLoader(hugging_face(files), 2, collate_fn=as_pair, **options)

    whole = record(tmp_path / "whole", make)
    assert sorted(indices(whole.values())) == sorted([*range(12)] * 2)
    assert interrupted(tmp_path / "cut", make, (2, 5, 9)) == whole
    assert not alerts(tmp_path / "cut")
    for ranks in (2, 3):  # by file, and by sample
        assert sorted(in_turn(on_ranks(ranks, lambda: plain(make())))) == list(range(12))


def test_a_shuffle_buffer_is_said_to_be_approximate(tmp_path):
    files = write_files(tmp_path / "files", 20)
    for step in (3, None):
        shuffled = hugging_face(files).shuffle(0, buffer_size=4)
        record(tmp_path / "run", partial(DataLoader, shuffled, 2, collate_fn=as_pair), step)
    assert "shuffle buffer" in alerts(tmp_path / "run")[0]


@pytest.mark.parametrize("kind", [Noisy, Stream])
def test_no_finished_batch_is_loaded_again(run_dir, kind):
    record(run_dir, lambda: DataLoader(kind(10), 2), 5, epochs=1)
    record(run_dir, partial(DataLoader, dataset := kind(10), 2), epochs=1)
    assert dataset.loaded == [8, 9]


def test_a_stream_without_state_is_replayed(tmp_path):
    def make():
        return DataLoader(Forgetful(9), 2)

    assert interrupted(tmp_path / "cut", make, [3, 8]) == record(tmp_path / "whole", make)
    assert "no state_dict" in alerts(tmp_path / "cut")[0]


def test_other_workers_go_on_with_a_stream_and_say_so(run_dir):
    record(run_dir, lambda: DataLoader(Stream(12), 2, num_workers=2), 3, epochs=1)
    rest = record(run_dir, lambda: DataLoader(Stream(12), 2), epochs=1)
    assert indices(rest.values()) == list(range(4, 12))
    assert "with 2 workers each, and now by 1 with 0" in alerts(run_dir)[0]


def test_a_pass_that_torchs_loader_began_goes_on_and_says_so(run_dir):
    record(run_dir, lambda: data.DataLoader(Noisy(8), 2), 3, epochs=1)
    assert indices(record(run_dir, lambda: DataLoader(Noisy(8), 2), epochs=1).values()) == [
        4,
        5,
        6,
        7,
    ]
    assert "another kind of loader" in alerts(run_dir)[0]


def many_loaders(folder, *plugins):
    """One is built anew each epoch, one validates in mid-pass, and the run never sees the last."""
    seen = {}
    kept, valid, unseen = (DataLoader(Noisy(4), 2, shuffle=True) for _ in range(3))
    next(iter(kept)), next(iter(unseen))
    with suppress(Crash), tracker.start(folder, plugins=[EVERY_STEP, *plugins]) as run:
        run.attach(model=torch.nn.Identity())
        for epoch in run.epochs(3):
            for loader in (DataLoader(Noisy(4), 2, shuffle=True), kept):
                for batch in run.steps(loader):
                    seen["train", run.step] = plain([batch])
                    seen["valid", run.step] = plain(run.steps(valid, "valid"))
            seen["unseen", epoch] = plain(unseen)
    return seen


@pytest.mark.parametrize("step", [2, 5, 6, 8])
def test_the_numbers_of_passes_outlast_a_resume(tmp_path, step):
    whole = many_loaders(tmp_path / "whole")
    for name in ("train", "valid", "unseen"):
        passes = [str(batches) for key, batches in whole.items() if key[0] == name]
        assert len(set(passes)) == len(passes)
    assert many_loaders(tmp_path / "cut", CrashAt(step)) | many_loaders(tmp_path / "cut") == whole


def test_a_pass_of_one_rank_alone_gets_all_the_data(run_dir):
    with (
        tracker.start(run_dir, plugins=[]) as run,
        patch.dict(os.environ, RANK="0", WORLD_SIZE="2"),
    ):
        loader = DataLoader(Noisy(4), 2)
        assert indices(plain(run.steps(loader, "valid"))) == [0, 1]
        assert indices(plain(run.steps(loader, "sample", sync=False))) == [0, 1, 2, 3]


def test_a_long_catch_up_shows_progress_and_the_cure(run_dir, caplog, monkeypatch):
    record(run_dir, lambda: data.DataLoader(Noisy(30)), 26, epochs=1)
    monkeypatch.setattr(source, "monotonic", count().__next__)  # a second for each batch
    record(run_dir, lambda: data.DataLoader(Noisy(30)), epochs=1)
    first, second = caplog.messages
    assert "3 of 25 finished batches are loaded again, with about 22 s to go" in first
    assert "use tracker.data.DataLoader" in first
    assert "18 of 25" in second


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRACKER_PLUGINS", "-tensorboard,-stats")
    exec("\n".join(blocks("docs/data.md")), {})
    assert tracker.load("runs/data").step == 30


def test_a_worker_does_not_collect_its_parents_garbage():
    class Node:
        pass

    def collate(samples):
        gc.collect()
        return garbage() is not None

    gc.disable()
    try:
        node = Node()
        node.cycle, garbage = node, weakref.ref(node)
        del node
        loader = tracker.data.DataLoader(
            [0], num_workers=1, collate_fn=collate, multiprocessing_context="fork"
        )
        assert list(loader) == [True]
    finally:
        gc.enable()
