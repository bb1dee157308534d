"""Keeps an evaluation's outputs as an artifact, with the rows of the data that they belong to."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from tracker import Run


def save_predictions(
    run: Run, name: str, step: int, columns: Mapping[str, Tensor], dataset: Any, most: int | None
) -> None:
    """``dataset`` is None if the predictions are not in its order."""
    arrays: dict[str, Any] = {key: tensor.numpy() for key, tensor in columns.items()}
    if dataset is not None and len(dataset) == len(columns["output"]):
        arrays |= _origins(dataset)
    with tempfile.TemporaryDirectory() as folder:
        arrays = {key: array[:most] for key, array in arrays.items()}
        np.savez(path := Path(folder, "predictions.npz"), **arrays)
        run.log_artifact(path, name, step=step)


def _origins(dataset: Any) -> dict[str, Any]:
    """Traces each sample back through subsets and the built-in splits to its row or its file."""
    index = np.arange(len(dataset))
    while isinstance(dataset, Subset):
        index, dataset = np.asarray(dataset.indices)[index], dataset.dataset
    if (rows := getattr(dataset, "source_rows", None)) is not None:
        return {"index": rows[index]}
    if (files := getattr(dataset, "source_files", None)) is not None:
        return {"index": index, "file": np.asarray(files, dtype=str)[index]}
    return {"index": index}
