"""Reduces tensors on their device, a slice at a time, so that a large model is never copied."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from tracker.events import Histogram

SLICE_SIZE = 2**22
#: Each tail begins this many standard deviations out, and holds this share of a Gaussian.
TAILS = {"tail_95": (1.96, 0.05), "tail_99": (2.58, 0.01)}


def _slices(tensor: Tensor, size: int = SLICE_SIZE) -> Iterator[Tensor]:
    tensor = tensor.detach()
    if full := getattr(tensor, "full_tensor", None):
        tensor = full()  # every rank comes here, and only this one tensor is gathered at a time
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if tensor.is_complex():
        tensor = tensor.abs()
    # Doubles are used because the squares of a diverging model overflow single precision.
    wide = torch.float32 if tensor.is_mps else torch.float64
    if tensor.numel():
        for piece in tensor.reshape(-1).split(size):
            yield piece.to(wide)


def _to_host(rows: Sequence[Tensor]) -> list[list[float]]:
    """Copies all rows to the host in one transfer, from whichever devices the model spans."""
    return torch.stack([row.to(rows[0].device) for row in rows]).tolist() if rows else []


def squares(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Returns partial sums of squares, which are still on the device."""
    return [piece.dot(piece) for tensor in tensors for piece in _slices(tensor)]


def gradient_squares(parameters: Iterable[Tensor], optimizer: object) -> list[Tensor]:
    """Leaves out the loss scale, which a fused optimizer undoes only within the update."""
    scaled = squares(p.grad for p in parameters if p.grad is not None)
    if (scale := getattr(optimizer, "grad_scale", None)) is None:
        return scaled
    return [each / scale.to(each).reshape(()) ** 2 for each in scaled]


def norm(partial_sums: Sequence[Tensor]) -> float:
    return math.sqrt(sum(row[0] for row in _to_host([each[None] for each in partial_sums])))


def weight_statistics(parameters: Sequence[Tensor]) -> dict[str, float]:
    """Computes norms over all parameters, and tail scores over matrices and kernels only."""
    rows = _to_host([_row(parameter) for parameter in parameters])
    values = {
        "weights_l1": sum(row[0] for row in rows),
        "weights_l2": math.sqrt(sum(row[1] for row in rows)),
    }
    matrices = [
        (p, row) for p, row in zip(parameters, rows, strict=True) if p.ndim > 1 and row[2] > 0
    ]
    for column, (name, (_, share)) in enumerate(TAILS.items() if matrices else (), start=3):
        values[name] = sum(row[column] / (share * p.numel()) for p, row in matrices) / len(matrices)
    return values


def _row(tensor: Tensor) -> Tensor:
    """Returns the sums of |w| and of w squared, the deviation, and the count in each tail."""

    def summed(rows: Iterable[Sequence[Tensor]]) -> Tensor:
        return torch.stack([torch.stack(list(row)) for row in rows]).sum(0)

    l1, l2, total = summed((w.abs().sum(), w.dot(w), w.sum()) for w in _slices(tensor))
    mean = total / tensor.numel()
    (squared_error,) = summed([(w - mean).square().sum()] for w in _slices(tensor))
    deviation = (squared_error / tensor.numel()).sqrt()
    tails = summed(
        [(w.abs() > edge * deviation).sum() for edge, _ in TAILS.values()] for w in _slices(tensor)
    )
    return torch.cat([torch.stack([l1, l2, deviation]), tails])


def histogram(name: str, tensors: Sequence[Tensor], bins: int, part: int = SLICE_SIZE) -> Histogram:
    """Makes one histogram of all the tensors, reading ``part`` values at a time."""

    def finite_slices() -> Iterator[Tensor]:
        for tensor in tensors:
            for piece in _slices(tensor, part):
                finite = piece.isfinite()
                if len(kept := piece if finite.all() else piece[finite]):
                    yield kept

    size = sum(tensor.numel() for tensor in tensors)
    rows = _to_host([torch.stack([*w.aminmax(), w.sum(), w.dot(w)]) for w in finite_slices()])
    if not rows:
        return Histogram(name=name, edges=[0], counts=[], sum=0, sum_squares=0, non_finite=size)
    lows, highs, sums, sums_of_squares = zip(*rows, strict=True)
    low, high = min(lows), max(highs)
    bins = bins if high > low else 1
    counts = torch.zeros(bins, dtype=torch.long)
    for w in finite_slices():
        places = (w - low) * (bins / ((high - low) or 1))
        counts += places.long().clamp_(0, bins - 1).bincount(minlength=bins).cpu()
    return Histogram(
        name=name,
        edges=[low * (1 - i / bins) + high * (i / bins) for i in range(bins + 1)],
        counts=counts.tolist(),
        sum=sum(sums),
        sum_squares=sum(sums_of_squares),
        non_finite=size - int(counts.sum()),
    )
