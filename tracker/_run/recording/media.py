"""Turning images, histograms and files into events. Files are named by their contents."""

import hashlib
import io
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tracker._log.format import MEDIA_DIR
from tracker._shared.files import inside, replacing, write_atomically
from tracker._shared.text import encodable
from tracker.errors import UsageError
from tracker.events import Artifact, FileEvent, Histogram, Image


def image(run_dir: Path, name: str, picture: Any) -> Image:
    import PIL.Image

    if not isinstance(picture, PIL.Image.Image):
        picture = PIL.Image.fromarray(_pixels(name, picture))
    if picture.mode not in ("L", "RGB", "RGBA"):
        picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    png = io.BytesIO()
    picture.save(png, "PNG")
    path = f"{MEDIA_DIR}/{hashlib.sha256(png.getvalue()).hexdigest()}.png"
    write_atomically(inside(run_dir, path), png.getvalue())
    return Image(name=name, path=path, width=picture.width, height=picture.height)


def _pixels(name: str, picture: Any) -> Any:
    import numpy as np

    is_tensor = hasattr(picture, "detach")
    if is_tensor:
        picture = picture.detach().cpu()
        picture = (picture.float() if picture.is_floating_point() else picture).numpy()
    elif hasattr(picture, "savefig"):
        import PIL.Image

        picture.savefig(png := io.BytesIO(), format="png")
        picture = PIL.Image.open(png)
    array = np.asarray(picture)
    if array.ndim == 3:
        first, last = (array.shape[axis] in (1, 3, 4) for axis in (0, 2))
        if first and (is_tensor or not last):
            array = array.transpose(1, 2, 0)
        if array.shape[2] == 1:
            array = array[..., 0]
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if not shaped or not array.size or array.dtype.kind not in "biuf":
        raise UsageError(
            f"image {name!r} has shape {array.shape} and type {array.dtype}; give one picture as "
            "HxW, CxHxW or HxWxC with 1, 3 or 4 channels, a PIL image or a matplotlib figure"
        )
    if array.dtype.kind in "fb":
        array = np.rint(np.nan_to_num(array.astype(np.float32)).clip(0, 1) * 255)
    return array.clip(0, 255).astype(np.uint8)


def histogram(name: str, values: Any, bins: int) -> Histogram:
    """Bins the values where they are, so only the counts leave a device."""
    import torch

    try:
        values = values.full_tensor() if hasattr(values, "full_tensor") else values
        flat = torch.as_tensor(values).detach().flatten()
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
