"""Loads batches of a map-style dataset by their indices, in this process or in workers."""

import gc
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from tracker.data._seeding import borrowed_generators, seed_host

#: The indices of one batch, what seeds its augmentation if anything does, and the samples it counts as.
Job = tuple[Any, tuple[int, ...] | None, int]
#: A batch, and the samples that it counts as.
Loaded = tuple[Any, int]


# A forked worker must not collect its parent's garbage. That may hold an earlier run's process group,
# whose threads are not in the worker, and freeing it there is a segmentation fault.
os.register_at_fork(after_in_child=gc.freeze)


class Fetcher(Dataset[Loaded]):
    """Does jobs. A ``TensorDataset`` is sliced directly, without collating samples."""

    def __init__(self, dataset: Any, collate: Callable[..., Any], *, batched: bool = True) -> None:
        self._dataset, self._collate, self._batched = dataset, collate, batched
        inner: Any = dataset.dataset if type(dataset) is Subset else dataset
        self.sliced = (
            batched
            and collate is default_collate
            and type(inner) is TensorDataset
            and all(each.layout == torch.strided for each in inner.tensors)
        )
        #: What is sliced, and the rows of it that a ``Subset`` keeps.
        self.tensors: tuple[Tensor, ...] = inner.tensors if self.sliced else ()
        self.rows = None
        if self.sliced and inner is not dataset:
            self.rows = np.asarray(dataset.indices, np.int64) % max(1, len(inner))

    def __getitem__(self, job: Job) -> Loaded:
        indices, keys, samples = job
        if self.sliced and type(indices) is np.ndarray:
            return self._slice(indices), samples
        if keys is None:
            return self._load(indices), samples
        with borrowed_generators():
            seed_host(*keys)
            return self._load(indices), samples

    def _slice(self, indices: Any) -> list[Tensor]:
        rows = torch.from_numpy(indices if self.rows is None else self.rows[indices])
        return [
            each.index_select(0, rows if each.is_cpu else _beside(each, rows))
            for each in self.tensors
        ]

    def _load(self, indices: Any) -> Any:
        dataset, indices = self._dataset, indices if type(indices) is list else indices.tolist()
        if not self._batched:
            return self._collate(dataset[indices[0]])
        if many := getattr(dataset, "__getitems__", None):
            return self._collate(many(indices))
        return self._collate([dataset[index] for index in indices])


def _beside(tensor: Tensor, rows: Tensor) -> Tensor:
    """A copy from pinned memory does not wait for the device."""
    if tensor.is_cuda:
        return rows.pin_memory().to(tensor.device, non_blocking=True)
    return rows.to(tensor.device)


def unchanged(batch: Any) -> Any:
    return batch


def worker_options(loader: DataLoader[Any]) -> dict[str, Any]:
    """Returns the arguments for a loader that does the work of ``loader``, on ready-made batches."""
    names = ("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context")
    names_of_workers = ("prefetch_factor", "persistent_workers")
    return {name: getattr(loader, name) for name in (*names, *names_of_workers)} | {
        "batch_size": None,
        "collate_fn": unchanged,
        "generator": torch.Generator(),  # or starting a pass would draw from the global one
    }


def outlive(owner: object, loader: DataLoader[Any]) -> None:
    """Keeps a loader with persistent workers out of any garbage cycle that its owner is in.

    The collector would close its queues first, and torch would wait five seconds for each worker.
    """
    weakref.finalize(owner, unchanged, loader)


class _Jobs:
    """A sampler whose contents can be replaced, since persistent workers keep their loader."""

    current: Iterable[Job] = ()

    def __iter__(self) -> Iterator[Job]:
        return iter(self.current)


class Workers:
    """Owns the torch loader that hands jobs to worker processes."""

    def __init__(self, fetcher: Fetcher, loader: DataLoader[Any]) -> None:
        self._jobs = _Jobs()
        self._loader = DataLoader(fetcher, sampler=self._jobs, **worker_options(loader))
        if loader.persistent_workers:
            outlive(self, self._loader)

    def load(self, jobs: Iterable[Job]) -> Iterator[Loaded]:
        self._jobs.current = jobs
        return iter(self._loader)
