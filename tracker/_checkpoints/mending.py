"""Standing in for a damaged part with the script's own frozen weights.

The second-last checkpoint is no help if both share the part. But a part that has only what the
script began with, such as a pretrained base, is built again by every start of that script.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from tracker._checkpoints import tensor_files
from tracker._checkpoints.codec import map_leaves
from tracker._checkpoints.sharing import SharedTensor, digest_of, sample_of
from tracker._checkpoints.snapshot import is_plain
from tracker._checkpoints.storage import PARTS
from tracker._shared.files import PARTIAL
from tracker.errors import CheckpointError
from tracker.events import StoredFile


def tensors_of(state: Any) -> list[Tensor]:
    found: list[Any] = []
    map_leaves(state, lambda _, leaf: found.append(leaf), into_tags=True)
    return [each for each in found if isinstance(each, Tensor)]


class LostTensors:
    """Owns the blanks that a checkpoint was opened with, until each has been filled."""

    def __init__(self, run_dir: Path, files: Iterable[StoredFile]) -> None:
        """``files`` are written again once they can be, which mends the earlier checkpoints too."""
        self._dir, self._files = run_dir, files
        self._filled: dict[SharedTensor, Tensor] = {}
        self.blanks: dict[int, tuple[Tensor, SharedTensor]] = {}

    def fill_from(self, states: Mapping[str, Any]) -> None:
        samples = {shared.sample for _, shared in self.blanks.values()}
        own = (each for each in tensors_of(states) if is_plain(each) and sample_of(each) in samples)
        found = {digest_of(each): each.detach() for each in own}
        for key, (blank, shared) in list(self.blanks.items()):
            if shared.digest in found:
                self._filled[shared] = blank.copy_(found[shared.digest])
                del self.blanks[key]
        if not self.blanks:
            for file in self._files if self._filled else ():
                self._write_again(file)
            self._filled = {}

    def _write_again(self, file: StoredFile) -> None:
        own = sorted(
            (each for each in self._filled if each.path == file.path), key=lambda e: e.offset
        )
        draft = f"{PARTS}/.mended{PARTIAL}"
        with suppress(OSError):
            written, _ = tensor_files.write(self._dir, draft, map(self._filled.__getitem__, own))
            if written.sha256 == file.sha256:
                (self._dir / draft).replace(self._dir / file.path)
            (self._dir / draft).unlink(missing_ok=True)

    def require_filled(self, tensors: Iterable[Tensor] | None = None) -> None:
        """Raises if one of these tensors, or by default any, is still blank."""
        for key in self.blanks.keys() & (self.blanks if tensors is None else {*map(id, tensors)}):
            raise CheckpointError(
                f"{self._dir / self.blanks[key][1].path} is damaged, and the script does not build "
                "the same frozen weights again; restore it from a copy, or train from the beginning "
                "with rewind_to=0"
            )
