"""The built-in data. Each function's keyword arguments are its options in a config."""

import hashlib
import math
import os
import zipfile
from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch.utils.data import TensorDataset

from tracker.errors import UsageError
from tracker.training._config._datasets import Data, Standardization
from tracker.training._config._folder_scan import scan
from tracker.training._config._folder_split import split_pictures
from tracker.training._config._images import ImageFiles, check_images
from tracker.training._config._npz import Arrays, numbered, read_npz

_Share = Annotated[float, Field(ge=0, lt=1)]
_Seed = Annotated[int, Field(ge=0)]
_MOST_CLASSES = 100_000


def digits(*, valid: _Share = 0.2, test: _Share = 0.0, seed: _Seed = 0) -> Data:
    from sklearn.datasets import load_digits

    loaded = load_digits()
    parts, rows = _split({"train": (loaded.images[:, None] / 16, loaded.target)}, valid, test, seed)
    return _with_rows(_in_memory(parts, 10), rows)


def breast_cancer(*, valid: _Share = 0.2, test: _Share = 0.0, seed: _Seed = 0) -> Data:
    from sklearn.datasets import load_breast_cancer

    loaded = load_breast_cancer()
    parts, rows = _split({"train": (loaded.data, loaded.target)}, valid, test, seed)
    return _with_rows(_standardized(parts, 2, loaded.target_names.tolist()), rows)


def folder(
    *,
    path: Path,
    size: Annotated[int, Field(ge=1, le=8192)] = 64,
    grayscale: bool = False,
    range: tuple[float, float] | None = None,
    classes: list[str] | None = None,
    check: bool = True,
    valid: _Share = 0.2,
    test: _Share = 0.0,
    seed: _Seed = 0,
) -> Data:
    if range and not 0 < range[1] - range[0] < math.inf:
        raise UsageError(f"range is {list(range)}; give a low number and then a higher one")
    names, files, left_out = scan(path, classes)
    fingerprint = _digest({k: [(p.label, p.name) for p in each] for k, each in files.items()})
    shares = _shares(files, valid, test)
    taken, divided = split_pictures(files["train"], shares, seed)
    _refuse_empty([split for split in shares if not taken[split]])
    files |= taken

    warnings = []
    if left_out:
        warnings.append(f"{path} has {left_out} that cannot be read; convert to PNG or TIFF")
    if divided:
        warnings.append(
            f"{path} has too few subfolders of {', '.join(names[label] for label in divided)} to "
            "keep each on one side of the split; if they are patients, the scores will be too "
            "good: make train and valid folders"
        )
    if check and os.environ.get("LOCAL_RANK", "0") == "0":  # once on each machine
        warnings += check_images([p.path for each in files.values() for p in each], range)
    sets = {k: ImageFiles(each, size, 1 if grayscale else 3, range) for k, each in files.items()}
    data = Data(sets["train"], sets.get("valid"), sets.get("test"), len(names), names)
    return data._replace(fingerprint=fingerprint, left_out=left_out, warnings=tuple(warnings))


def npz(
    *,
    path: Path,
    standardize: bool = False,
    continuous: bool | None = None,
    classes: list[str] | None = None,
    valid: _Share = 0.2,
    test: _Share = 0.0,
    seed: _Seed = 0,
) -> Data:
    parts, unused = read_npz(path)
    every = np.concatenate([y for _, y in parts.values()])
    count, names = None, None
    integral = every.dtype.kind != "f" or np.array_equal(every, every.round())
    if every.ndim == 1 and integral and not continuous:
        if every.dtype.kind == "U" or classes or every.min() < 0 or every.max() > _MOST_CLASSES:
            names = classes or np.unique(every).astype(str).tolist()
            parts = {split: (x, numbered(y, names, path)) for split, (x, y) in parts.items()}
        count = len(names) if names else int(every.max()) + 1
        if continuous is None and not classes and every.dtype.kind != "U":
            _refuse_regression_targets(every, count, path)
    parts, rows = _split(parts, valid, test, seed, stratified=count is not None)
    data = _with_rows((_standardized if standardize else _in_memory)(parts, count, names), rows)
    with zipfile.ZipFile(path) as file:
        checksums = sorted((member.filename, member.CRC) for member in file.infolist())
    warning = (
        f"{path} has arrays that are not used: {', '.join(unused)}; "
        "the splits are named as in x_train, x_valid and x_test"
    )
    return data._replace(fingerprint=_digest(checksums), warnings=(warning,) if unused else ())


def _refuse_regression_targets(targets: NDArray[Any], classes: int, path: Path) -> None:
    """Refuses targets such as prices, where most classes would have one example or none."""
    distinct = len(np.unique(targets))
    if distinct > max(10, len(targets) / 2) or classes > max(100, 2 * distinct):
        raise UsageError(
            f"the {len(targets):,} targets in {path} go from {int(targets.min()):,} to "
            f"{int(targets.max()):,}, which would make {classes:,} classes; for amounts set "
            "recipe.step: regression (or continuous: true, with a step of your own), and for "
            "classes continuous: false"
        )


def _digest(listing: object) -> str:
    return hashlib.sha256(ascii(listing).encode()).hexdigest()[:12]


def _split(
    parts: dict[str, Arrays], valid: float, test: float, seed: int, *, stratified: bool = True
) -> tuple[dict[str, Arrays], dict[str, NDArray[Any]]]:
    """Takes the splits that the data lacks from its training examples, the same share of each class.

    It also returns the rows that went to each.
    """
    shares = _shares(parts, valid, test)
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
    _refuse_empty([split for split in shares if split not in goes_to])
    rows = {split: np.flatnonzero(goes_to == split) for split in ("train", *shares)}
    return parts | {split: (x[own], y[own]) for split, own in rows.items()}, rows


def _with_rows(data: Data, rows: dict[str, NDArray[Any]]) -> Data:
    """Saved predictions carry these, so that they can be matched with the user's file."""
    for split, own in rows.items():
        getattr(data, split).source_rows = own
    return data


def _shares(present: Container[str], valid: float, test: float) -> dict[str, float]:
    asked = {"test": test, "valid": valid}
    shares = {split: share for split, share in asked.items() if share and split not in present}
    if sum(shares.values()) >= 1:
        raise UsageError(f"valid ({valid}) and test ({test}) leave nothing to train on; lower them")
    return shares


def _refuse_empty(empty: list[str]) -> None:
    if empty:
        raise UsageError(f"there are too few examples for a {empty[0]} split; set {empty[0]}: 0")


def _standardized(parts: dict[str, Arrays], classes: int | None, names: list[str] | None) -> Data:
    """Standardises each feature or channel with the statistics of the training examples alone."""
    train = parts["train"][0]
    axes = (0, *range(2, train.ndim))
    mean = train.mean(axes, keepdims=True, dtype=np.float64)
    deviation = train.std(axes, keepdims=True, dtype=np.float64)
    deviation[deviation == 0] = 1
    scaled = {split: ((x - mean) / deviation, y) for split, (x, y) in parts.items()}
    kept = Standardization(torch.tensor(mean[0]), torch.tensor(deviation[0]))
    return _in_memory(scaled, classes, names)._replace(standardization=kept)


def _in_memory(
    parts: dict[str, Arrays], classes: int | None, names: list[str] | None = None
) -> Data:
    datasets = {
        split: TensorDataset(
            torch.from_numpy(np.ascontiguousarray(x, np.float32)),
            torch.from_numpy(np.ascontiguousarray(y, np.int64 if classes else np.float32)),
        )
        for split, (x, y) in parts.items()
    }
    return Data(datasets["train"], datasets.get("valid"), datasets.get("test"), classes, names)
