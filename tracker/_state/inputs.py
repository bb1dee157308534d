"""What the script made before its loops, and may make differently when it is run again.

Two such things do too much harm to be left to the check of a resume. A split that is drawn again
puts trained samples into validation. A copy of the attached model, made after ``attach``, is a copy
of the trained model on a resume. Both are saved although they never change, or else refused.
"""

from collections.abc import Container, Iterable
from functools import cache
from typing import Any, TypedDict

from torch import Tensor
from torch.utils.data import Subset

from tracker._shared.digests import sample_of
from tracker._state import marks, values
from tracker._state.baseline import CONTENTS, Baseline, Elsewhere, Known
from tracker._state.values import Path, label
from tracker.errors import CheckpointError

MOST_COPIED_BYTES = 2**29
_MOST_LISTED, _MOST_ITEMS = 300, 200_000


class Inputs(TypedDict):
    #: The path and the length of each ``Subset``'s indices.
    splits: list[tuple[Path, int]]
    #: The path and a checksum of each copy of a weight, if together they are too large to save.
    copies: list[tuple[Path, int]]
    #: The path, a checksum and perhaps a total of the nearest arrays and lists.
    data: list[tuple[Path, Any, Any]]


def describe(baseline: Baseline, weights: Iterable[Any], elsewhere: Elsewhere) -> Inputs:
    """Also marks the splits and the copies of ``weights`` as changed, so that they are saved."""
    inputs = Inputs(splits=[], copies=[], data=[])
    copies = _copies(baseline, [w for w in weights if isinstance(w, Tensor) and values.is_dense(w)])
    if sum(baseline.objects[known].nbytes for known in copies) > MOST_COPIED_BYTES:
        inputs["copies"] = [(known.path, _checksum(baseline.objects[known])) for known in copies]
    else:
        for known in copies:
            known.changed.add(CONTENTS)
    for known, value in baseline.objects.items():
        if issubclass(known.type, Subset) and type(indices := known.parts.get("indices")) is Known:
            indices.changed.add(CONTENTS)
            inputs["splits"].append((indices.path, len(value.indices)))
        elif len(inputs["data"]) < _MOST_LISTED and id(value) not in elsewhere.contents:
            if isinstance(mark := known.mark, marks.Mark):
                total = marks.total_of(value) if mark.whole else None
                inputs["data"].append((known.path, mark[1:], total))
            elif (
                type(value) is list
                and len(value) <= _MOST_ITEMS
                and (total := marks.total_of(value))
            ):
                inputs["data"].append((known.path, total.sum, total))
    return inputs


def _checksum(tensor: Tensor) -> int:
    return marks.mark_of(tensor, whole=False).checksum


def _copies(baseline: Baseline, weights: list[Tensor]) -> list[Known]:
    def signature(tensor: Tensor, dtype: Any) -> bytes:
        return bytes(marks.bytes_of(sample_of(tensor, 16).to(dtype)))

    @cache
    def signatures(shape: Any, dtype: Any) -> set[bytes]:
        return {signature(each, dtype) for each in weights if each.shape == shape}

    shapes = {each.shape for each in weights}
    return [
        known
        for known, value in baseline.objects.items()
        if issubclass(known.type, Tensor) and known.mark and values.is_dense(value)
        if value.shape in shapes
        and signature(value, value.dtype) in signatures(value.shape, value.dtype)
    ]


def other_splits(then: Inputs, now: Inputs) -> set[Path]:
    """A split of another length is one that the script has changed, and so the script wins."""
    return {path for path, length in then["splits"] if (path, length) not in now["splits"]}


def check(then: Inputs, now: Inputs, baseline: Baseline, restored: Container[Path]) -> list[str]:
    """Raises for the two harmful differences. Returns the names of the other data that differs."""
    for path, checksum in then["copies"]:
        if isinstance(copy := baseline.get(path), Tensor) and _checksum(copy) != checksum:
            raise CheckpointError(
                f"{label(path[:2])!r} was a copy of the model as it began, and now has other "
                "weights; make the copy before run.attach, from weights that are the same each time"
            )
    present = {path: rest for path, *rest in now["data"]}
    totals, differing = {}, []
    for path, checksum, total in then["data"]:
        if path in present and path not in restored and checksum != present[path][0]:
            differing.append(label(path))
            if total and present[path][1]:
                totals[label(path)] = marks.Total(*total), marks.Total(*present[path][1])
    if names := marks.dealt_differently(totals):
        raise CheckpointError(
            f"{', '.join(map(repr, names))} divide the same items in another way than before, which "
            "would mix trained samples with held-out ones; draw the split as it was, with a fixed "
            "seed, or use a new folder. A torch Subset, as random_split gives, is saved for you"
        )
    return differing
