"""Normalises and inspects the datasets that a data function returns."""

import zlib
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from tracker.data._stream import fresh_state
from tracker.errors import UsageError
from tracker.training._loaders import check_data

#: Of a larger tensor, rows are sampled.
_MOST_DIGESTED_BYTES = 2**28
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Standardization(NamedTuple):
    """The inputs' scaling. Checkpoints keep it, since new inputs must be scaled the same way."""

    mean: torch.Tensor
    deviation: torch.Tensor

    def state_dict(self) -> dict[str, torch.Tensor]:
        return self._asdict()

    def load_state_dict(self, state: object) -> None:
        """Keeps the present values, which are the ones that the data has been scaled by."""


class Data(NamedTuple):
    train: Any
    valid: Any = None
    test: Any = None
    #: How many classes there are, and their names in the order of their labels, if known.
    classes: int | None = None
    class_names: list[str] | None = None
    #: A digest that changes when the files do, but not when they are moved.
    fingerprint: str = ""
    #: Images in formats that are not read, as in "5 .dcm".
    left_out: str = ""
    warnings: tuple[str, ...] = ()
    standardization: Standardization | None = None
    #: For the user's own data, a digest of its tensors and of which rows each split has.
    contents: str = ""


def as_data(made: Any, maker: str, *, may_be_empty: bool) -> Data:
    """``made`` is a dataset, a tuple or list of (train, valid, test), or a mapping of them."""
    if isinstance(made, Data):
        return made
    if isinstance(made, Mapping):
        splits = {SPLIT_NAMES.get(str(key).lower(), str(key)): each for key, each in made.items()}
        if "train" not in splits or splits.keys() - {"train", "valid", "test"}:
            raise UsageError(f"{maker} gave the keys {list(made)}; use train, valid and test")
        data = Data(**splits)
    elif isinstance(made, tuple | list) and 0 < len(made) <= 3 and _is_dataset(made[0]):
        data = Data(*made)
    else:
        data = Data(made)
    for split in ("train", "valid", "test"):
        dataset = getattr(data, split)
        allowed_empty = may_be_empty and isinstance(dataset, Sized) and not len(dataset)
        if not allowed_empty and (dataset is not None or split == "train"):
            check_data(f"the {split} data of {maker}", dataset)
    return data


def _is_dataset(item: Any) -> bool:
    if isinstance(item, DataLoader | IterableDataset):
        return True
    return isinstance(item, Sized) and not isinstance(item, tuple) and not hasattr(item, "dtype")


def _datasets(data: Data) -> list[Any]:
    datasets = [_unloaded(each) for each in data[:3] if each is not None]
    return [each for each in datasets if isinstance(each, IterableDataset) or len(each)]


def _unloaded(given: Any) -> Any:
    return given.dataset if isinstance(given, DataLoader) else given


def _size(dataset: Any) -> int | str:
    return "streamed" if isinstance(dataset, IterableDataset) else len(dataset)


def _first(dataset: Any) -> Any:
    if not isinstance(dataset, IterableDataset):
        return dataset[0]
    fresh, sample = fresh_state(dataset), next(iter(dataset), None)
    if fresh is not None:
        dataset.load_state_dict(fresh)  # type: ignore[attr-defined]
    return sample


def _counts(data: Data) -> list[str]:
    splits = zip(("train", "valid", "test"), data[:3], strict=True)
    return [f"{_size(_unloaded(each))} {split}" for split, each in splits if each is not None]


def summary(data: Data) -> str:
    line = ", ".join(_counts(data) + ([f"{data.classes} classes"] if data.classes else []))
    return f"{line}; left out {data.left_out}" if data.left_out else line


def identity(data: Data) -> str:
    """Describes the data in the form that a resume compares, to notice a change."""
    digests = {"files": data.fingerprint, "contents": data.contents}
    return ", ".join(_counts(data) + [f"{kind} {text}" for kind, text in digests.items() if text])


def digest_of(data: Data) -> str:
    """Covers what can be read without loading a sample: a ``TensorDataset``, and subsets' rows."""
    checksum = 0
    for dataset in _datasets(data):
        while isinstance(dataset, Subset):
            rows = torch.as_tensor(dataset.indices, dtype=torch.int64)
            checksum, dataset = zlib.crc32(rows.numpy().tobytes(), checksum), dataset.dataset
        for tensor in dataset.tensors if isinstance(dataset, TensorDataset) else ():
            if tensor.layout == torch.strided and tensor.numel():
                sample = tensor.detach()[:: 1 + tensor.nbytes // _MOST_DIGESTED_BYTES].cpu()
                checksum = zlib.crc32(
                    sample.flatten().contiguous().view(torch.uint8).numpy().data, checksum
                )
    return f"{checksum:08x}"


def _example(data: Data, part: int) -> torch.Tensor | None:
    """Returns the input (0) or the target (1) of the first sample, if that is a pair of arrays."""
    sample = next(map(_first, _datasets(data)), None)
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        return None
    value = sample[part]
    is_array = isinstance(value, int | float) or hasattr(value, "dtype")
    return torch.as_tensor(value) if is_array else None


def input_shape(data: Data) -> tuple[int, ...] | None:
    example = _example(data, 0)
    return None if example is None else tuple(example.shape)


def output_count(data: Data) -> int | None:
    """Returns the number of classes, or the size of a target that is not a class."""
    if data.classes or (target := _example(data, 1)) is None:
        return data.classes
    if target.is_floating_point() or target.numel() > 1:
        return target.numel()
    counts = [count for count in map(_class_count, _datasets(data)) if count is not None]
    return max(2, *counts) if counts else None


def own_class_names(dataset: Any) -> list[str] | None:
    """Returns the names in a dataset's ``classes``, which is where torchvision lists them."""
    names = getattr(_underlying(dataset), "classes", None)
    listed = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return list(names) if names is not None and listed else None


def _underlying(dataset: Any) -> Any:
    return _underlying(dataset.dataset) if isinstance(dataset, Subset | DataLoader) else dataset


def _class_count(dataset: Any) -> int | None:
    dataset = _underlying(dataset)
    if isinstance(classes := getattr(dataset, "classes", None), Sized):
        return len(classes)
    if isinstance(dataset, IterableDataset):
        return None
    if isinstance(dataset, TensorDataset):
        return int(dataset.tensors[1].max()) + 1
    return max(int(dataset[index][1]) for index in range(len(dataset))) + 1
