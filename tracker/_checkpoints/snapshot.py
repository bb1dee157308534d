"""Copying tensors to host memory quickly, which is the only part of a save that holds the loop."""

import mmap
import os
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tracker._checkpoints.codec import pack, unsupported_sharding
from tracker._checkpoints.tensor_files import have_same_bytes
from tracker._shared.digests import Digest
from tracker._shared.models import is_dtensor

#: A buffer's size and type, and whether it is pinned.
_Shape = tuple[torch.Size, torch.dtype, bool]
#: A smaller tensor is never shared between checkpoints.
SMALL_BYTES = 2**13
_LARGE, _WORTH_THREADS, _MOST_THREADS = 2**20, 2**25, 4
_MADV_WIPEONFORK = 18


@dataclass(eq=False)
class Buffer:
    """The host copy of one tensor, and how that tensor compared with it at the latest save."""

    tensor: torch.Tensor
    #: Neither is true if it held something else before.
    has_changed: bool = False
    is_unchanged: bool = False
    #: The SHA-256 of its contents, once someone has needed that.
    digest: str = ""
    #: For a GPU's tensor, a digest of all that was copied, which is computed on the GPU.
    device_digest: str = ""
    #: Someone else holds it as a copy, so it must never be written again.
    is_lent: bool = False


class Snapshot:
    """Owns the host buffers. They serve every save, since filling fresh memory is much slower."""

    def __init__(self) -> None:
        self._used: dict[tuple[Any, ...], Buffer] = {}
        self._spare: dict[_Shape, list[torch.Tensor]] = defaultdict(list)
        self._events: list[torch.cuda.Event] = []
        self._reserving: threading.Thread | None = None

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(self._used.values()))

    def reserve(self, tensors: Iterable[torch.Tensor]) -> None:
        """Allocates the buffers that a snapshot of such tensors would still need."""
        if self._reserving and self._reserving.is_alive():
            return
        distinct = {_identity(t): t for t in tensors if is_plain(t)}.values()
        wanted = Counter(_shape(t) for t in distinct if t.is_cuda or t.nbytes >= _LARGE)
        wanted -= Counter({shape: len(buffers) for shape, buffers in self._spare.items()})
        wanted -= Counter(identity[0] for identity in self._used)

        def allocate(pinned: bool) -> None:
            with suppress(OSError, RuntimeError):  # if memory is short, the save says so
                for shape in wanted.elements():
                    if shape[2] == pinned:
                        self._spare[shape].append(_allocate(*shape, touch=True))

        allocate(pinned=True)  # on another thread, pinning could spoil a CUDA graph capture
        if wanted:
            thread = threading.Thread(None, allocate, "tracker-reserve", (False,), daemon=True)
            thread.start()
            self._reserving = thread

    def lend(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a host copy. For a frozen tensor, that is the buffer which has its bytes already."""
        buffer = self._used.get(_identity(tensor)) if is_plain(tensor) else None
        if buffer and buffer.digest and _holds(buffer, tensor):
            buffer.is_lent = True
            return buffer.tensor
        return tensor.to("cpu", copy=True)

    def take(self, state: Any) -> Any:
        """Returns a packed copy. The previous one must be on disk, as its buffers are reused."""
        if self._reserving:
            self._reserving.join()
        before, self._used = self._used, {}
        # A tensor that was made anew takes another's buffer, but never one whose contents are shared.
        free: dict[_Shape, list[tuple[Any, ...]]] = defaultdict(list)
        for identity in (key for key, buffer in before.items() if not buffer.digest):
            free[identity[0]].append(identity)
        # Tied weights stay tied. Each source is held so that its address cannot be used again.
        work: list[tuple[torch.Tensor, Buffer, bool]] = []

        lent = {each.tensor.data_ptr(): each for each in before.values() if each.is_lent}

        def memory_for(shape: _Shape) -> torch.Tensor:
            while free[shape] and not self._spare[shape]:
                if other := before.pop(free[shape].pop(), None):
                    return other.tensor
            return self._spare[shape].pop() if self._spare[shape] else _allocate(*shape)

        def place(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor.detach()
            if is_dtensor(tensor):
                raise unsupported_sharding("a tensor that is saved")
            if not is_plain(tensor):
                return tensor.to("cpu", copy=True)
            if (identity := _identity(tensor)) not in self._used:
                own = before.pop(identity, None) or lent.get(tensor.data_ptr())
                if own and own.is_lent and _holds(own, tensor):
                    self._used[identity], own.is_unchanged, own.has_changed = own, True, False
                else:
                    own = None if own and own.is_lent else own
                    self._used[identity] = buffer = own or Buffer(memory_for(identity[0]))
                    work.append((tensor, buffer, own is not None))
            return self._used[identity].tensor

        try:
            packed = pack(state, place, "the state")
            self._spare.clear()
            _fill_on_host([each for each in work if each[0].is_cpu])
            _fill_from_devices([each for each in work if not each[0].is_cpu])
        except BaseException:
            self._used = {}
            raise
        # The copies are queued ahead of the next step's kernels, so only the writer has to wait.
        devices = {source.device for source, _, _ in work if source.is_cuda}
        self._events = [torch.cuda.current_stream(device).record_event() for device in devices]
        return packed

    def wait(self) -> None:
        """Returns once the copies from devices have arrived."""
        for event in self._events:
            event.synchronize()


def _holds(buffer: Buffer, tensor: torch.Tensor) -> bool:
    if tensor.is_cpu:
        return have_same_bytes(tensor, buffer.tensor)
    return bool(buffer.device_digest) and Digest(tensor).hex(16) == buffer.device_digest


def _update(tensor: torch.Tensor, buffer: Buffer, is_known: bool, is_same: bool) -> None:
    buffer.is_unchanged, buffer.has_changed = is_same, is_known and not is_same
    if not is_same:
        buffer.digest = ""
        buffer.tensor.copy_(tensor, non_blocking=tensor.is_cuda)


def _fill_on_host(work: list[tuple[torch.Tensor, Buffer, bool]]) -> None:
    """Every byte is compared, since a change through ``.data`` or NumPy leaves no other trace."""

    def is_same(item: tuple[torch.Tensor, Buffer, bool]) -> bool:
        return item[2] and have_same_bytes(item[0], item[1].tensor)

    answers = None
    if sum(tensor.nbytes for tensor, buffer, _ in work if buffer.digest) >= _WORTH_THREADS:
        threads = min(_MOST_THREADS, os.cpu_count() or 1)
        with suppress(RuntimeError), ThreadPoolExecutor(threads) as pool:  # none start at the exit
            answers = list(pool.map(is_same, work))
    for item, answer in zip(work, answers or map(is_same, work), strict=True):
        _update(*item, answer)


def _fill_from_devices(work: list[tuple[torch.Tensor, Buffer, bool]]) -> None:
    """A tensor that is shared is checked where it lies. Any other is simply copied."""
    digests = [Digest(tensor) if buffer.digest else None for tensor, buffer, _ in work]
    for (tensor, buffer, _), pending in zip(work, digests, strict=True):
        digest = pending.hex(16) if pending else ""
        is_same, is_known = (
            bool(digest) and digest == buffer.device_digest,
            bool(buffer.device_digest),
        )
        _update(tensor, buffer, is_known, is_same)
        buffer.device_digest = digest


def is_plain(tensor: torch.Tensor) -> bool:
    dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return dense and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)


def _shape(tensor: torch.Tensor) -> _Shape:
    return tensor.shape, tensor.dtype, tensor.is_cuda


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    return _shape(tensor), tensor.device, tensor.data_ptr(), tensor.stride()


def _allocate(
    shape: torch.Size, dtype: torch.dtype, pinned: bool, *, touch: bool = False
) -> torch.Tensor:
    size = shape.numel() * dtype.itemsize
    with torch.inference_mode(False):  # or a later save outside that mode could not refill it
        if pinned or size < _LARGE:
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            # Shared with forked DataLoader workers, every page would be faulted in again.
            for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
                with suppress(OSError):
                    memory.madvise(advice)
        array = np.frombuffer(memory, np.uint8)
        if touch:
            array.fill(0)
        return torch.from_numpy(array).view(dtype).view(shape)
