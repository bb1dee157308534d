"""Files that hold tensors one after another, each as ``torch.save`` writes it. DCP's are like that."""

import ctypes
import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tracker._checkpoints import storage
from tracker._shared.files import fsync_path, inside
from tracker.events import StoredFile

_compare = ctypes.CDLL(None).memcmp
_compare.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


class Span(NamedTuple):
    """Where one tensor is. The path is relative to the run folder."""

    path: str
    offset: int
    length: int


def write(run_dir: Path, path: str, tensors: Iterable[Tensor]) -> tuple[StoredFile, list[Span]]:
    """A file that a kill leaves unfinished does no harm, since no index lists it."""
    folder, _, name = path.rpartition("/")
    target, spans = inside(run_dir, folder) / name, []
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        hashing = storage.HashingFile(file)
        for tensor in tensors:
            offset = hashing.size
            hashing.save(tensor)
            spans.append(Span(path, offset, hashing.size - offset))
        file.flush()
        os.fsync(file.fileno())
    fsync_path(target.parent)
    return hashing.describe(path), spans


def read(file: io.BufferedIOBase, span: Span) -> Tensor:
    file.seek(span.offset)
    tensor: Tensor = torch.load(io.BytesIO(file.read(span.length)), "cpu", weights_only=True)
    return tensor


def have_same_bytes(one: Tensor, other: Tensor) -> bool:
    """Compares tensors on the CPU. Unlike ``torch.equal``, it tells 0 from -0 and takes NaN for NaN."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    one, other = (each.resolve_conj().resolve_neg().contiguous() for each in (one, other))
    addresses = one.data_ptr(), other.data_ptr()
    return not one.nbytes or addresses[0] == addresses[1] or not _compare(*addresses, one.nbytes)
