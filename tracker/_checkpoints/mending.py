"""Standing in for a damaged part with the script's own frozen weights.

The second-last checkpoint is no help if both share the part. But a part that has only what the
script began with, such as a pretrained base, is built again by every start of that script.
"""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, contiguous_format

from tracker._checkpoints import storage, tensor_files
from tracker._checkpoints.codec import map_leaves
from tracker._checkpoints.sharing import SharedTensor, digest_of, sample_of
from tracker._checkpoints.snapshot import is_plain
from tracker._shared.digests import local_part
from tracker._shared.files import PARTIAL
from tracker.errors import CheckpointError
from tracker.events import StoredFile


def tensors_of(state: Any) -> list[Tensor]:
    found: list[Any] = []
    map_leaves(state, lambda _, leaf: found.append(leaf), into_tags=True)
    return [each for each in found if isinstance(each, Tensor)]


class LostTensors:
    """Owns the blanks that a checkpoint was opened with, and the parts that are still to be mended."""

    def __init__(self, run_dir: Path, paths: Collection[str], own: Iterable[StoredFile]) -> None:
        """This rank writes its ``own`` files again, which mends the earlier checkpoints too."""
        self.paths = paths
        #: What the checkpoint has in those parts, once it has been opened.
        self.tensors: list[SharedTensor] = []
        self.blanks: dict[int, tuple[Tensor, SharedTensor]] = {}
        self._dir, self._own = run_dir, [*own]
        self._found: dict[str, Tensor] = {}

    def fill_from(self, states: Mapping[str, Any]) -> None:
        samples = {each.sample for each in self.tensors}
        own = filter(is_plain, map(local_part, tensors_of(states)))
        found = {digest_of(each): each for each in own if sample_of(each) in samples}
        for key, (blank, shared) in list(self.blanks.items()):
            if shared.digest in found:
                blank.copy_(found[shared.digest])
                del self.blanks[key]
        self._found |= found
        self._own = [file for file in self._own if not self._write_again(file)]
        self._found = self._found if self._own else {}

    def _write_again(self, file: StoredFile) -> bool:
        """Returns whether all of the file's tensors were there to be tried."""
        digests = {each.offset: each.digest for each in self.tensors if each.path == file.path}
        if not self._found.keys() >= {*digests.values()}:
            return False
        draft = f"{storage.PARTS}/.{Path(file.path).name}{PARTIAL}"
        with suppress(OSError):
            # It is always a copy, since a view would be saved with all the memory that it looks into.
            copies = (
                self._found[digests[at]].to("cpu", copy=True, memory_format=contiguous_format)
                for at in sorted(digests)
            )
            written, _ = tensor_files.write(self._dir, draft, copies)
            if written.sha256 == file.sha256:
                (self._dir / draft).replace(self._dir / file.path)
            (self._dir / draft).unlink(missing_ok=True)
        return True

    def require_filled(self, tensors: Iterable[Tensor] | None = None) -> None:
        """Raises if one of these tensors, or by default any, is still blank."""
        for key in self.blanks.keys() & (self.blanks if tensors is None else {*map(id, tensors)}):
            raise self.error(self.blanks[key][1].path)

    def is_in(self, target: Tensor, path: str, offset: int) -> bool:
        """Whether a sharded tensor already has, on this rank, the shard that was stored there."""
        digests = {each.digest for each in self.tensors if each.span[:2] == (path, offset)}
        return digest_of(local_part(target)) in digests

    def error(self, path: str) -> CheckpointError:
        ranks = " on as many ranks" * storage.is_shard(path)
        return CheckpointError(
            f"{self._dir / path} is damaged, and the script does not build the same frozen weights "
            f"again{ranks}; restore it from a copy, or train from the beginning with rewind_to=0"
        )
