"""Turning images, histograms and files into events. Files are named by their contents."""

import hashlib
import io
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tracker._log.format import MEDIA_DIR
from tracker._shared.files import inside, replacing, write_atomically
from tracker._shared.text import encodable
from tracker.errors import UsageError
from tracker.events import Artifact, FileEvent, Histogram, Image


def store(run_dir: Path, contents: bytes, suffix: str) -> str:
    """Writes a file into the run, and returns its path there."""
    path = f"{MEDIA_DIR}/{hashlib.sha256(contents).hexdigest()}{suffix}"
    write_atomically(inside(run_dir, path), contents)
    return path


def image(run_dir: Path, name: str, picture: Any, warn: Callable[[str], object]) -> Image:
    from tracker._run.recording.images import to_pil

    picture = to_pil(name, picture, warn)
    png = io.BytesIO()
    picture.save(png, "PNG")
    path = store(run_dir, png.getvalue(), ".png")
    return Image(name=name, path=path, width=picture.width, height=picture.height)


def _flat_tensor(values: Any) -> Any:
    import numpy as np
    import torch

    if isinstance(values, torch.Tensor):
        values = values.full_tensor() if hasattr(values, "full_tensor") else values
        values = values.detach().dequantize() if values.is_quantized else values.detach()
        if values.is_complex():
            raise TypeError("they are complex")
        return values.to_dense().flatten()
    if (
        isinstance(values, list | tuple)
        and values
        and not np.isscalar(values[0])
        and values[0] is not None
    ):
        return torch.cat([_flat_tensor(each).double().cpu() for each in values])
    if hasattr(values, "to_numpy"):  # pandas has missing values of its own
        values = values.to_numpy(dtype=np.float64, na_value=np.nan)
    elif np.ma.isMaskedArray(values):
        values = values.compressed()
    elif isinstance(values, Iterable) and not hasattr(values, "__getitem__"):
        return _flat_tensor(list(values))
    return torch.from_numpy(np.array(values, dtype=np.float64).ravel())


def histogram(name: str, values: Any, bins: int) -> Histogram:
    """Bins the values where they are, so only the counts leave a device."""
    import torch

    try:
        flat = _flat_tensor(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"histogram {name!r} needs an array of numbers: {error}") from None
    flat = flat.to(torch.float32 if flat.is_mps else torch.float64)
    finite = flat[flat.isfinite()]
    left_out = len(flat) - len(finite)
    if not len(finite):
        return Histogram(name=name, edges=[0], counts=[], sum=0, sum_squares=0, non_finite=left_out)
    moments = torch.stack([finite.min(), finite.max(), finite.sum(), finite.square().sum()])
    low, high, total, squares = moments.tolist()
    if low == high:
        edges, counts = [low, high], [len(finite)]
    else:
        # The values are halved, so that a range wider than the largest float still divides.
        places = (finite / 2 - low / 2) / (high / 2 - low / 2) * bins
        counts = places.long().clamp(0, bins - 1).bincount(minlength=bins).tolist()
        edges = [low * (1 - i / bins) + high * (i / bins) for i in range(bins + 1)]
    return Histogram(
        name=name, edges=edges, counts=counts, sum=total, sum_squares=squares, non_finite=left_out
    )


def files_of(source: str | os.PathLike[str], name: str | None) -> Iterator[tuple[Path, str]]:
    """Yields a file, or each file of a folder, with the name that it is kept under."""
    path = Path(source).expanduser()
    name = name or encodable(path.absolute().name)
    if path.is_dir():
        for file in sorted(each for each in path.rglob("*") if each.is_file()):
            yield file, f"{name}/{encodable(file.relative_to(path).as_posix())}"
    elif path.is_file():
        yield path, name
    else:
        raise UsageError(f"cannot keep {path} as an artifact: there is no such file or folder")


def artifact(run_dir: Path, file: Path, name: str) -> Artifact:
    # The file is copied before it is hashed, so that the name is true even if it is changing.
    copy = inside(run_dir, f"{MEDIA_DIR}/.{os.urandom(8).hex()}")
    with file.open("rb") as source, replacing(copy) as target:
        shutil.copyfileobj(source, target)
    with copy.open("rb") as copied:
        digest = hashlib.file_digest(copied, "sha256").hexdigest()
    suffix = file.suffix.lower() if re.fullmatch(r"\.[A-Za-z0-9]{1,12}", file.suffix) else ""
    path = f"{MEDIA_DIR}/{digest}{suffix}"
    size = copy.stat().st_size
    copy.replace(run_dir / path)
    return Artifact(name=name, path=path, size=size)


def with_stored_file(run_dir: Path, event: FileEvent) -> FileEvent:
    """Copies the event's file into the run, and returns the event with the copy's path."""
    file = Path(event.path).expanduser()
    if not file.is_file():
        raise UsageError(f"the path of this {type(event).__name__} is {event.path!r}; give a file")
    return event.model_copy(update={"path": artifact(run_dir, file, file.name).path})
