"""The built-in data. Each function's keyword arguments are its options in a config."""

import os
import zipfile
import zlib
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch.utils.data import TensorDataset

from tracker.errors import UsageError
from tracker.training._config._images import SPLIT_NAMES, ImageFiles, scan

_Share = Annotated[float, Field(ge=0, lt=1)]
_Seed = Annotated[int, Field(ge=0)]
_Arrays = tuple[NDArray[Any], NDArray[Any]]

_INPUTS = ("x", "images", "inputs", "features", "data")
_TARGETS = ("y", "labels", "targets", "target")
_MOST_CLASSES = 100_000


class Data(NamedTuple):
    train: Any
    valid: Any = None
    test: Any = None
    #: How many classes there are, and their names in the order of their labels, if known.
    classes: int | None = None
    class_names: list[str] | None = None


def digits(*, valid: _Share = 0.2, test: _Share = 0.0, seed: _Seed = 0) -> Data:
    from sklearn.datasets import load_digits

    loaded = load_digits()
    parts = _split({"train": (loaded.images[:, None] / 16, loaded.target)}, valid, test, seed)
    return _in_memory(parts, 10)


def breast_cancer(*, valid: _Share = 0.2, test: _Share = 0.0, seed: _Seed = 0) -> Data:
    from sklearn.datasets import load_breast_cancer

    loaded = load_breast_cancer()
    parts = _split({"train": (loaded.data, loaded.target)}, valid, test, seed)
    return _in_memory(_standardized(parts), 2, loaded.target_names.tolist())


def folder(
    *,
    path: Path,
    size: Annotated[int, Field(ge=1, le=8192)] = 64,
    grayscale: bool = False,
    classes: list[str] | None = None,
    check: bool = True,
    valid: _Share = 0.2,
    test: _Share = 0.0,
    seed: _Seed = 0,
) -> Data:
    names, files = scan(path, classes)
    listed = {
        split: (np.array([file for file, _ in pairs], object), np.array([y for _, y in pairs]))
        for split, pairs in files.items()
    }
    datasets = {
        split: ImageFiles(paths.tolist(), labels.tolist(), size, 1 if grayscale else 3)
        for split, (paths, labels) in _split(listed, valid, test, seed).items()
    }
    if check and os.environ.get("LOCAL_RANK", "0") == "0":  # once on each machine
        ImageFiles.check([file for each in datasets.values() for file in each.paths])
    return Data(datasets["train"], datasets.get("valid"), datasets.get("test"), len(names), names)


def npz(
    *,
    path: Path,
    standardize: bool = False,
    continuous: bool = False,
    classes: list[str] | None = None,
    valid: _Share = 0.2,
    test: _Share = 0.0,
    seed: _Seed = 0,
) -> Data:
    parts = {split: (_inputs(x), _targets(y)) for split, (x, y) in _read_npz(path).items()}
    if len({(x.shape[1:], y.shape[1:]) for x, y in parts.values()}) > 1:
        raise UsageError(f"the splits in {path} have examples of different shapes; make them alike")
    every = np.concatenate([y for _, y in parts.values()])
    count, names = None, None
    whole = every.dtype.kind != "f" or np.array_equal(every, every.round())
    if every.ndim == 1 and whole and not continuous:
        if every.dtype.kind == "U" or classes or every.min() < 0 or every.max() > _MOST_CLASSES:
            names = classes or np.unique(every).astype(str).tolist()
            parts = {split: (x, _numbered(y, names, path)) for split, (x, y) in parts.items()}
        count = len(names) if names else int(every.max()) + 1
    parts = _split(parts, valid, test, seed, stratified=count is not None)
    return _in_memory(_standardized(parts) if standardize else parts, count, names)


def _read_npz(path: Path) -> dict[str, _Arrays]:
    if not zipfile.is_zipfile(path):
        raise UsageError(f"{path} is not an .npz file; write one with numpy.savez(file, x=x, y=y)")
    found: dict[str, dict[str, NDArray[Any]]] = {}
    with np.load(path, allow_pickle=False) as file:
        keys = ", ".join(file.files) or "nothing"
        for key in file.files:
            words = key.lower().replace("-", "_").split("_")
            split = next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), "train")
            rest = "_".join(word for word in words if word not in SPLIT_NAMES)
            if role := "x" if rest in _INPUTS else "y" if rest in _TARGETS else None:
                if role in found.setdefault(split, {}):
                    raise UsageError(
                        f"{path} holds {keys}: two arrays are the {split} {role}; keep one"
                    )
                found[split][role] = _array(file, key, "biuf" if role == "x" else "biufSU", path)
    if "train" not in found or any(len(pair) < 2 for pair in found.values()):
        raise UsageError(
            f"{path} holds {keys}; it needs x and y, or x_train and y_train with the same for "
            "valid and test if you have them"
        )
    for split, pair in found.items():
        if len(pair["x"]) != len(pair["y"]):
            raise UsageError(
                f"{path} has {len(pair['x'])} {split} inputs and {len(pair['y'])} labels; "
                "give one label for each input"
            )
    return {split: (pair["x"], pair["y"]) for split, pair in found.items()}


def _array(file: Any, key: str, kinds: str, path: Path) -> NDArray[Any]:
    try:
        array = np.asarray(file[key])
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it holds pickled objects" if "pickle" in str(error) else error
        raise UsageError(
            f"cannot read {key} in {path}: {cause}; save it as plain numbers"
        ) from None
    if array.dtype.kind not in kinds or not array.ndim or not array.size:
        raise UsageError(
            f"{key} in {path} has type {array.dtype} and shape {array.shape}; "
            "it should be numbers, with a row for each example"
        )
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        row = np.unravel_index(finite.argmin(), array.shape)[0]
        raise UsageError(f"{key} in {path} has NaN or inf in row {row}; fill it in or drop the row")
    return array


def _inputs(x: NDArray[Any]) -> NDArray[Any]:
    if x.ndim in (1, 3):
        x = x[:, None]
    elif x.ndim == 4 and x.shape[3] in (1, 3, 4) and x.shape[1] not in (1, 3):
        x = x.transpose(0, 3, 1, 2)
    if x.ndim == 4 and x.dtype.kind == "u" and x.dtype.itemsize <= 2:  # pixels
        return np.asarray(x / np.float32(np.iinfo(x.dtype).max))
    return x


def _targets(y: NDArray[Any]) -> NDArray[Any]:
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.dtype.kind in "SU":
        return np.char.decode(y, errors="replace") if y.dtype.kind == "S" else y
    one_hot = y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all()
    return np.asarray(y.argmax(1)) if one_hot else y


def _numbered(y: NDArray[Any], names: list[str], path: Path) -> NDArray[Any]:
    labels = {name: label for label, name in enumerate(names)}
    try:
        return np.array([labels[name] for name in y.astype(str).tolist()])
    except KeyError as error:
        raise UsageError(f"{path} has the label {error}; add it to classes") from None


def _split(
    parts: dict[str, _Arrays], valid: float, test: float, seed: int, *, stratified: bool = True
) -> dict[str, _Arrays]:
    """Takes the splits that the data lacks from its training examples, the same share of each class."""
    shares = {
        k: share for k, share in (("test", test), ("valid", valid)) if share and k not in parts
    }
    if sum(shares.values()) >= 1:
        raise UsageError(f"valid ({valid}) and test ({test}) leave nothing to train on; lower them")
    x, y = parts["train"]
    groups = y if stratified else np.zeros(len(y))
    order = np.random.default_rng(seed).permutation(len(y))
    order = order[np.argsort(groups[order], kind="stable")]
    goes_to = np.full(len(y), "train")
    for members in np.split(order, np.unique(groups[order], return_index=True)[1][1:]):
        taken = 0
        for split, share in shares.items():
            count = min(max(1, round(share * len(members))), len(members) - taken - 1)
            goes_to[members[taken : taken + count]] = split
            taken += count
    if empty := [split for split in shares if split not in goes_to]:
        raise UsageError(f"there are too few examples for a {empty[0]} split; set {empty[0]}: 0")
    return parts | {k: (x[goes_to == k], y[goes_to == k]) for k in ("train", *shares)}


def _standardized(parts: dict[str, _Arrays]) -> dict[str, _Arrays]:
    """By feature or by channel, with the statistics of the training examples alone."""
    train = parts["train"][0]
    axes = (0, *range(2, train.ndim))
    mean = train.mean(axes, keepdims=True, dtype=np.float64)
    deviation = train.std(axes, keepdims=True, dtype=np.float64)
    deviation[deviation == 0] = 1
    return {split: ((x - mean) / deviation, y) for split, (x, y) in parts.items()}


def _in_memory(
    parts: dict[str, _Arrays], classes: int | None, names: list[str] | None = None
) -> Data:
    datasets = {
        split: TensorDataset(
            torch.from_numpy(np.ascontiguousarray(x, np.float32)),
            torch.from_numpy(np.ascontiguousarray(y, np.int64 if classes else np.float32)),
        )
        for split, (x, y) in parts.items()
    }
    return Data(datasets["train"], datasets.get("valid"), datasets.get("test"), classes, names)
