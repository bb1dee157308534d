"""Datasets and loops for the tests of ``tracker.data``."""

import json
import random
from contextlib import suppress

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import tracker
from support.fitting import EVERY_STEP, Crash, CrashAt, blobs


def noise():
    return torch.rand(()).item() + random.random() + np.random.randn()


class Noisy(Dataset):
    """A sample is its index, and a draw from all three global generators."""

    def __init__(self, size):
        self.size, self.loaded = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        return index, noise()


class Forgetful(IterableDataset):
    """A stream of the same samples that has no state. Workers take uneven parts of it."""

    def __init__(self, size):
        self.size, self.at, self.loaded = size, 0, []

    def sample(self, index):
        return index, noise()

    def __iter__(self):
        worker, own = get_worker_info(), range(self.size)
        if worker and worker.num_workers == 2:
            own = own[self.size // 4 :] if worker.id else own[: self.size // 4]
        while self.at < len(own):
            self.at += 1
            self.loaded.append(own[self.at - 1])
            yield self.sample(own[self.at - 1])
        self.at = 0


class Stream(Forgetful):
    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class BlobStream(Stream):
    def __init__(self, size, seed=0, jitter=0.0, dtype=torch.float32):
        super().__init__(size)
        self.clean, self.jitter = blobs(size, seed, dtype), jitter

    def sample(self, index):
        x, y = self.clean[index]
        return x + self.jitter * noise(), y


def augment(row):
    return {"noise": noise()}


def as_pair(rows):
    return [torch.tensor([row[key] for row in rows]) for key in ("index", "noise")]


def write_files(folder, *sizes):
    folder.mkdir()
    for number, size in enumerate(sizes):
        rows = (json.dumps({"index": sum(sizes[:number]) + i}) for i in range(size))
        (folder / f"{number}.jsonl").write_text("\n".join(rows))
    return folder


def hugging_face(folder):
    """Streams what ``write_files`` wrote."""
    import datasets

    files = sorted(map(str, folder.glob("*.jsonl")))
    return datasets.IterableDataset.from_generator(_rows, gen_kwargs={"files": files}).map(augment)


def _rows(files):
    for file in files:
        with open(file) as lines:
            yield from map(json.loads, lines)


def plain(batches):
    return [[part.tolist() for part in batch] for batch in batches]


def indices(batches):
    return [index for batch in batches for index in batch[0]]


def record(folder, make, crash_at=None, *, epochs=2, wrap=lambda loader: loader, **options):
    """Returns the training batches that one attempt was given, by their epoch and index."""
    seen, crash = {}, [CrashAt(crash_at)] if crash_at else []
    with (
        suppress(Crash),
        tracker.start(folder, plugins=[EVERY_STEP, *crash], transient=["seen", "loaded"]) as run,
    ):
        run.attach(model=torch.nn.Identity())
        loader = make()
        for epoch in run.epochs(epochs):
            for batch in run.steps(wrap(loader), **options):
                seen[epoch, run.batch] = plain([batch])[0]
    return seen


def interrupted(folder, make, steps, **options):
    """Crashes at each step in turn. Batches that are given again must not change."""
    seen = {}
    for step in (*steps, None):
        attempt = record(folder, make, step, **options)
        assert all(seen.get(key, batch) == batch for key, batch in attempt.items())
        seen |= attempt
    return seen
