"""Reads an MLflow run's artifacts as image, text and artifact events."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit
from urllib.request import url2pathname

from tracker import events
from tracker.plugin import warn
from tracker_plugins.mlflow import _names as names
from tracker_plugins.mlflow._store import Store

if TYPE_CHECKING:
    from mlflow.entities import Run

#: Copies a file into the new run folder, and returns its path there.
CopyFile = Callable[[Path], str]

_IMAGE = re.compile(r"images/([^/]+)[+%]step[+%](-?\d+)[+%]timestamp[+%](\d+)[+%][^/]+")
_TEXT = re.compile(r"text/(.+)/(-?\d+)\.txt")


def read_media(
    store: Store, run: Run, copy_file: CopyFile, step: int, time: float
) -> Iterator[events.Event]:
    """Yields an event per file. ``step`` and ``time`` are used if its path does not give them."""

    def name_of(path: str) -> str:
        return str(run.data.tags.get(names.path_tag(path), path))

    for path, file in _files(store, run):
        if (image := _IMAGE.fullmatch(path)) and (size := _png_size(file)):
            yield events.Image(
                step=int(image[2]),
                time=int(image[3]) / 1000,
                name=name_of(re.sub("[~#]", "/", image[1])),
                path=copy_file(file),
                width=size[0],
                height=size[1],
            )
        elif names.RUN_ID in run.data.tags and (found := _TEXT.fullmatch(path)):
            text = file.read_bytes().decode(errors="replace")
            yield events.Text(step=int(found[2]), time=time, name=name_of(found[1]), text=text)
        else:
            kept, length = copy_file(file), file.stat().st_size
            yield events.Artifact(step=step, time=time, name=name_of(path), path=kept, size=length)


def _files(store: Store, run: Run) -> Iterator[tuple[str, Path]]:
    """Yields each artifact's path, and a file that holds it until the next is asked for."""
    present = _files_in_mlruns(store, run)
    for path in sorted(
        _paths(store, run, None) if present is None else present, key=_natural_order
    ):
        if _IMAGE.fullmatch(path) and path.endswith("compressed.webp"):
            continue
        if present:
            yield path, present[path]
            continue
        with tempfile.TemporaryDirectory(prefix="tracker-") as scratch:
            with store.request() as client:
                file = Path(client.download_artifacts(run.info.run_id, path, scratch))
            yield path, file


def _files_in_mlruns(store: Store, run: Run) -> dict[str, Path] | None:
    """Lists a file store's artifacts, which MLflow cannot find once the folder has been copied."""
    address = urlsplit(store.address.uri)
    if address.scheme != "file":
        return None
    folder = Path(url2pathname(address.path), run.info.experiment_id, run.info.run_id, "artifacts")
    files = (file for file in folder.rglob("*") if file.is_file() and not file.is_symlink())
    found = {file.relative_to(folder).as_posix(): file for file in files}
    # A store may keep its artifacts elsewhere. A local path that is not there is from before a copy.
    recorded = urlsplit(run.info.artifact_uri or "")
    elsewhere = recorded.scheme not in ("", "file") or Path(url2pathname(recorded.path)).is_dir()
    return None if elsewhere and not found else found


def _paths(store: Store, run: Run, folder: str | None) -> Iterator[str]:
    with store.request() as client:
        entries = client.list_artifacts(run.info.run_id, folder)
    for entry in entries:
        if {"", ".", ".."} & set(entry.path.split("/")) or entry.path == folder:
            warn(f"left out the artifact {entry.path!r}, whose path is not a plain one")
        elif entry.is_dir:
            yield from _paths(store, run, entry.path)
        else:
            yield entry.path


def _natural_order(path: str) -> str:
    """Returns a sort key that puts step 9 before step 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), path)


def _png_size(path: Path) -> tuple[int, int] | None:
    from PIL import Image

    try:
        with Image.open(path, formats=["PNG"]) as picture:
            return picture.size
    except (OSError, Image.DecompressionBombError):
        return None
