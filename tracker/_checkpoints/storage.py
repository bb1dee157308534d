"""A checkpoint's files: naming, writing, verifying, reading and deleting them.

Every checkpoint has one ``.pt`` file. ``sharded.py`` adds a folder beside it, and another kind of
storage would likewise list its files in the ``Checkpoint`` event.
"""

import hashlib
import io
import re
import shutil
from collections.abc import Container
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from tracker._checkpoints.contents import Contents, check_format
from tracker._remote.fetching import fetch_checkpoint_file
from tracker._shared.files import PARTIAL, inside, replacing
from tracker._shared.text import describe
from tracker.errors import CheckpointError
from tracker.events import Checkpoint, Score, StoredFile

FOLDER = "checkpoints"
_SHARDS = ".shards"
_OWN_NAME = re.compile(
    r"epoch=\d+-step=\d+(-\w+=(-?[\d.]+(e[-+]\d+)?|-?inf|nan))?(-final)?(-v\d+)?\.pt"
)


def new_path(epoch: int, step: int, score: Score | None, final: bool, taken: Container[str]) -> str:
    stem = f"{FOLDER}/epoch={epoch:04d}-step={step:08d}"
    if score:
        name = re.sub(r"[^A-Za-z0-9]+", "_", score.name)[:60]
        stem += f"-{name}={score.value:.6g}"
    stem += "-final" if final else ""
    paths = (f"{stem}.pt" if n == 1 else f"{stem}-v{n}.pt" for n in count(1))
    return next(path for path in paths if path not in taken)


def write(run_dir: Path, draft: Checkpoint, contents: Contents) -> Checkpoint:
    """Writes and syncs the file, and returns the draft with its size and checksum."""
    import torch

    with replacing(inside(run_dir, draft.path), durable=True) as file:
        hashing: Any = _HashingFile(file)
        try:
            torch.save(contents, hashing)
        except RuntimeError as error:  # torch hides a full disk behind "unexpected pos"
            raise hashing.error or error from None
        return draft.model_copy(update={"size": file.tell(), "sha256": hashing.digest.hexdigest()})


def shard_folder(path: str) -> str:
    return path.removesuffix(".pt") + _SHARDS


def files_of(checkpoint: Checkpoint) -> list[StoredFile]:
    """Lists all of a checkpoint's files, with the ``.pt`` file first."""
    main = StoredFile(path=checkpoint.path, size=checkpoint.size, sha256=checkpoint.sha256)
    return [main, *checkpoint.shards]


def describe_file(run_dir: Path, path: str) -> StoredFile:
    with inside(run_dir, path).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return StoredFile(path=path, size=file.tell(), sha256=digest)


def matches(run_dir: Path, file: StoredFile) -> bool:
    try:
        return describe_file(run_dir, file.path).sha256 == file.sha256
    except OSError:
        return False


def obtain(run_dir: Path, checkpoint: Checkpoint, file: StoredFile) -> bool:
    """Whether the file is intact, after fetching it if it is not and the run has a URL."""
    if matches(run_dir, file):
        return True
    return fetch_checkpoint_file(run_dir, checkpoint, file) and matches(run_dir, file)


def is_intact(run_dir: Path, checkpoint: Checkpoint) -> bool:
    return all(obtain(run_dir, checkpoint, file) for file in files_of(checkpoint))


def damaged(run_dir: Path, checkpoint: Checkpoint) -> CheckpointError:
    return CheckpointError(
        f"{run_dir / checkpoint.path} is damaged; `tracker check` lists the intact checkpoints"
    )


def require_intact(run_dir: Path, checkpoint: Checkpoint) -> Checkpoint:
    if not is_intact(run_dir, checkpoint):
        raise damaged(run_dir, checkpoint)
    return checkpoint


def read(run_dir: Path, checkpoint: Checkpoint, data: bytes | None = None) -> Contents:
    """Loads the ``.pt`` file to the CPU, from disk or from its ``data``."""
    import torch

    from tracker._checkpoints.upgrade import upgraded

    path = inside(run_dir, checkpoint.path)
    try:
        source = path if data is None else io.BytesIO(data)
        contents: Contents = torch.load(source, map_location="cpu", weights_only=True)
        version = contents["format"]
    except Exception as error:
        raise CheckpointError(f"{path} is not a checkpoint: {describe(error)}") from error
    check_format(path, version)
    return upgraded(contents)


def delete(run_dir: Path, path: str) -> None:
    if Path(path).parent == Path(FOLDER):  # the index is data, and may name any file
        with suppress(OSError):
            (run_dir / path).unlink()
        shutil.rmtree(run_dir / shard_folder(path), ignore_errors=True)


def delete_unlisted(run_dir: Path, listed: Container[str]) -> None:
    """Removes checkpoints that a kill left outside the index. A renamed copy is the user's."""
    for file in (run_dir / FOLDER).glob("*.pt"):
        if _OWN_NAME.fullmatch(file.name) and f"{FOLDER}/{file.name}" not in listed:
            delete(run_dir, f"{FOLDER}/{file.name}")


def delete_partial_files(run_dir: Path) -> None:
    """Removes what a killed save left behind."""
    for leftover in inside(run_dir, FOLDER).glob(f".*{PARTIAL}"):
        with suppress(OSError):
            leftover.unlink()
    for folder in inside(run_dir, FOLDER).glob(f"epoch=*{_SHARDS}"):
        if not folder.with_suffix(".pt").exists():
            shutil.rmtree(folder, ignore_errors=True)


class _HashingFile:
    """Passes writes on to a file, and keeps their checksum and the first error."""

    def __init__(self, file: BinaryIO) -> None:
        self.digest = hashlib.sha256()
        self.error: OSError | None = None
        self._file = file

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        try:
            return self._file.write(data)
        except OSError as error:
            self.error = self.error or error
            raise

    def flush(self) -> None:
        self._file.flush()
