"""A checkpoint's files: naming, writing, verifying, reading and deleting them.

Every checkpoint has one ``.pt`` file. Its event lists any others: a folder of shards beside it, and
the parts that it shares with other checkpoints.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Container
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from tracker._remote.fetching import fetch_checkpoint_file
from tracker._remote.layout import PART, PARTS, files_of
from tracker._shared.files import PARTIAL, inside, replacing
from tracker.errors import CheckpointError
from tracker.events import Checkpoint, Score, StoredFile

__all__ = ["PARTS", "files_of"]

FOLDER = "checkpoints"
#: A part with this in its name has only tensors that the script itself began with.
INITIAL = "-initial"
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


def new_part(draft: Checkpoint, ending: str) -> str:
    """The name has the attempt, so that a machine which was replaced deletes no part of another's."""
    return f"{PARTS}/{draft.position.attempt:04d}-{draft.step:08d}-{os.urandom(6).hex()}{ending}"


def is_part(path: str) -> bool:
    return bool(PART.fullmatch(path))


def shard_name(rank: int) -> str:
    return f"__{rank}_0.distcp"


def is_shard(path: str) -> bool:
    return path.endswith(".distcp")


def writer_of(path: str) -> int:
    """Returns the rank that wrote a checkpoint's file."""
    return int(match[1]) if (match := re.search(r"__([0-9]+)_[0-9]+\.distcp$", path)) else 0


def write(run_dir: Path, path: str, contents: object) -> StoredFile:
    with replacing(inside(run_dir, path), durable=True) as file:
        (hashing := HashingFile(file)).save(contents)
        return hashing.describe(path)


def shard_folder(path: str) -> str:
    return path.removesuffix(".pt") + _SHARDS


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


def damaged_files(run_dir: Path, checkpoint: Checkpoint) -> list[str]:
    return [file.path for file in files_of(checkpoint) if not obtain(run_dir, checkpoint, file)]


def damaged(run_dir: Path, path: str) -> CheckpointError:
    state = "damaged" if (run_dir / path).exists() else "missing"
    return CheckpointError(
        f"{run_dir / path} is {state}; `tracker check` says what is intact, and what can be mended"
    )


def require_intact(run_dir: Path, checkpoint: Checkpoint) -> Checkpoint:
    if paths := damaged_files(run_dir, checkpoint):
        raise damaged(run_dir, paths[0])
    return checkpoint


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
    for leftover in (
        p for top in (FOLDER, PARTS) for p in inside(run_dir, top).glob(f".*{PARTIAL}")
    ):
        with suppress(OSError):
            leftover.unlink()
    for folder in inside(run_dir, FOLDER).glob(f"epoch=*{_SHARDS}"):
        if not folder.with_suffix(".pt").exists():
            shutil.rmtree(folder, ignore_errors=True)


class HashingFile:
    """Passes writes on to a file, and keeps their size, their checksum and the first error."""

    def __init__(self, file: BinaryIO) -> None:
        self.size = 0
        self._digest = hashlib.sha256()
        self._error: OSError | None = None
        self._file = file

    def save(self, value: object) -> None:
        import torch

        target: Any = self
        try:
            torch.save(value, target)
        except RuntimeError as error:  # torch hides a full disk behind "unexpected pos"
            raise self._error or error from None

    def describe(self, path: str) -> StoredFile:
        return StoredFile(path=path, size=self.size, sha256=self._digest.hexdigest())

    def write(self, data: bytes) -> int:
        self._digest.update(data)
        self.size += len(data)
        try:
            return self._file.write(data)
        except OSError as error:
            self._error = self._error or error
            raise

    def flush(self) -> None:
        self._file.flush()
