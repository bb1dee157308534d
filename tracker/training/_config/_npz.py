"""Reads inputs and targets from an ``.npz`` file, under the names that are commonly used."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracker.errors import UsageError
from tracker.training._config._datasets import SPLIT_NAMES

Arrays = tuple[NDArray[Any], NDArray[Any]]

_INPUTS = ("x", "images", "inputs", "features", "data")
_TARGETS = ("y", "labels", "targets", "target")


def read_npz(path: Path) -> tuple[dict[str, Arrays], list[str]]:
    """Returns each split's inputs, with channels first, and targets, and the unused arrays' names."""
    pairs, unused = _pairs(path)
    parts = {split: (_inputs(x), _targets(y)) for split, (x, y) in pairs.items()}
    if len({(x.shape[1:], y.shape[1:]) for x, y in parts.values()}) > 1:
        raise UsageError(
            f"the splits in {path} have examples of different shapes; give them one shape"
        )
    return parts, unused


def _pairs(path: Path) -> tuple[dict[str, Arrays], list[str]]:
    if not zipfile.is_zipfile(path):
        raise UsageError(f"{path} is not an .npz file; write one with numpy.savez(file, x=x, y=y)")
    found: dict[str, dict[str, NDArray[Any]]] = {}
    unused = []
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
            else:
                unused.append(key)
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
    return {split: (pair["x"], pair["y"]) for split, pair in found.items()}, unused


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


def numbered(y: NDArray[Any], names: list[str], path: Path) -> NDArray[Any]:
    labels = {name: label for label, name in enumerate(names)}
    try:
        return np.array([labels[name] for name in y.astype(str).tolist()])
    except KeyError as error:
        raise UsageError(f"{path} has the label {error}; add it to classes") from None
