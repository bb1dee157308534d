"""Tensors that do not change are written once, to a part that later checkpoints refer to.

A few sampled numbers only pick out the tensors that are worth a closer look. What is shared is
decided by the SHA-256 of all of a tensor's bytes.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tracker._checkpoints import tensor_files
from tracker._checkpoints.snapshot import SMALL_BYTES, Buffer, is_plain
from tracker._checkpoints.tensor_files import Span
from tracker._shared.digests import Digest
from tracker.events import StoredFile

#: A checkpoint stays one plain file unless this many bytes, and this share of it, can be left out.
LEAST_BYTES, _LEAST_SHARE = 2**21, 0.2


class SharedTensor(NamedTuple):
    sample: str
    digest: str
    path: str
    offset: int
    length: int

    @property
    def span(self) -> Span:
        return Span(self.path, self.offset, self.length)


def sample_of(tensor: Tensor) -> str:
    return Digest(str(tensor.dtype), tensor, sampled=True).hex(8)


def digest_of(tensor: Tensor) -> str:
    digest = hashlib.sha256(repr((tuple(tensor.shape), str(tensor.dtype))).encode())
    digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


class KnownFiles:
    """Owns the files that may be used again, and notices one that has gone or changed since."""

    def __init__(self) -> None:
        self._files: dict[str, tuple[StoredFile, tuple[int, int]]] = {}

    def add(self, run_dir: Path, file: StoredFile) -> None:
        with suppress(OSError):
            self._files[file.path] = file, (file.size, (run_dir / file.path).stat().st_mtime_ns)

    def intact(self, run_dir: Path) -> dict[str, StoredFile]:
        for path, (_, stamp) in list(self._files.items()):
            try:
                status = (run_dir / path).stat()
            except OSError:
                status = None
            if not status or (status.st_size, status.st_mtime_ns) != stamp:
                del self._files[path]
        return {path: file for path, (file, _) in self._files.items()}


class Sharing:
    """Owns what the parts hold, and the step since which each tensor has looked the same."""

    def __init__(self) -> None:
        self._files = KnownFiles()
        self._stored: dict[str, SharedTensor] = {}
        self._since: dict[str, int] = {}

    def note(self, tensors: Iterable[Tensor], step: int) -> None:
        """Takes a look before training, so that even the first save knows what is frozen."""
        for tensor in tensors:
            if is_plain(tensor) and tensor.nbytes >= SMALL_BYTES:
                self._since.setdefault(sample_of(tensor), step)

    def adopt(
        self, run_dir: Path, files: Iterable[StoredFile], tensors: Iterable[SharedTensor]
    ) -> None:
        """Goes on using the parts of the checkpoint that the run resumes from."""
        self._stored = {each.digest: each for each in tensors}
        for file in files:
            self._files.add(run_dir, file)

    def share(
        self, run_dir: Path, buffers: Sequence[Buffer], step: int, new_path: Callable[[bool], str]
    ) -> tuple[Mapping[int, SharedTensor], list[StoredFile]]:
        """Returns where tensors are that need not be written, by their ids, and those files.

        ``new_path`` is told whether a new part has only what the script itself began with. It
        returns an empty string if no later checkpoint would use the part.
        """
        files = self._files.intact(run_dir)
        self._stored = {key: each for key, each in self._stored.items() if each.path in files}
        samples = {
            each: sample_of(each.tensor) for each in buffers if each.tensor.nbytes >= SMALL_BYTES
        }
        known, before = {each.sample for each in self._stored.values()}, self._since
        self._since = {
            v: step if k.has_changed else before.get(v, step) for k, v in samples.items()
        }
        _fill_in_digests(each for each, sample in samples.items() if sample in known)
        old = [each for each in samples if each.digest in self._stored]
        new = [
            k for k, v in samples.items() if k.digest not in self._stored and self._since[v] < step
        ]
        path = new_path(not any(self._since[samples[each]] for each in new))
        new = new if path and _size(new) >= LEAST_BYTES else []
        if _size(old + new) < max(LEAST_BYTES, _LEAST_SHARE * _size(buffers)):
            return {}, []
        if new:
            _fill_in_digests(new)
            distinct = {each.digest: each for each in new}
            files[path], spans = tensor_files.write(
                run_dir, path, (b.tensor for b in distinct.values())
            )
            self._files.add(run_dir, files[path])
            for (digest, buffer), span in zip(distinct.items(), spans, strict=True):
                self._stored[digest] = SharedTensor(samples[buffer], digest, *span)
        places = {id(each.tensor): self._stored[each.digest] for each in old + new}
        return places, [files[path] for path in sorted({each.path for each in places.values()})]

    def tensors_in(self, files: Iterable[StoredFile]) -> list[SharedTensor]:
        """Those that are no longer used count too, since a part can be mended only as a whole."""
        paths = {each.path for each in files}
        return [each for each in self._stored.values() if each.path in paths]


def _fill_in_digests(buffers: Iterable[Buffer]) -> None:
    for buffer in buffers:
        buffer.digest = buffer.digest or digest_of(buffer.tensor)


def _size(buffers: Iterable[Buffer]) -> int:
    return sum(each.tensor.nbytes for each in buffers)
