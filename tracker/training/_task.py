"""The step function's contract, and classification, which is the default one.

``step(model, batch)`` gets a batch that is on the device. It returns the batch's mean loss, or a
mapping with ``loss`` and any other means. Three keys are not metrics: ``n``, what the means are
over if that is not the samples, and ``output`` and ``target``, for scores and saved predictions.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tracker.errors import UsageError
from tracker.training._labels import check_labels


class Result(NamedTuple):
    #: ``loss`` and the other means.
    values: dict[str, Any]
    n: Any
    output: Any
    target: Any


def as_result(returned: Any) -> Result:
    """Checks what a step function gave."""
    values = dict(returned) if isinstance(returned, (dict, Mapping)) else {"loss": returned}
    if "loss" not in values:
        raise UsageError(f"the step function gave {list(values)} and no 'loss'; add that key")
    loss = values["loss"]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        what = f"of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)[:80]
        raise UsageError(
            f"the step function's loss is {what}; return the batch's mean loss as a one-element "
            "tensor, alone or under 'loss' in a dict"
        )
    return Result(
        values, values.pop("n", None), values.pop("output", None), values.pop("target", None)
    )


def classify(model: nn.Module, batch: Any) -> dict[str, Any]:
    """Scores logits against class numbers or probabilities. One logit means two classes."""
    if not isinstance(batch, (list, tuple)) or len(batch) != 2 or not isinstance(batch[1], Tensor):
        raise UsageError(
            "classification needs samples that are (input, class number) pairs; "
            "for other data, give Recipe(step=...)"
        )
    inputs, target = batch
    logits = model(inputs)
    if not isinstance(logits, Tensor):
        raise UsageError(
            f"the model gave a {type(logits).__name__}, and classification needs a tensor of "
            "logits; give Recipe(step=...)"
        )
    shape, given = logits.shape, target.shape
    if len(shape) == 1 or shape[1] == 1:
        truth = target.reshape(shape)
        loss = functional.binary_cross_entropy_with_logits(logits, truth.float())
        hits = (logits > 0) == (truth > 0.5)
    elif given == shape:
        loss = functional.cross_entropy(logits, target.float())
        hits = logits.argmax(1) == target.argmax(1)
    else:
        labels = target.squeeze(1) if len(given) == len(shape) else target
        labels = labels if labels.dtype is torch.int64 else labels.long()
        try:
            loss = functional.cross_entropy(logits, labels)
        except IndexError:
            check_labels("a batch", target, shape)
            raise
        hits = logits.argmax(1) == labels
    return {"loss": loss, "accuracy": _true_fraction(hits), "output": logits, "target": target}


def _true_fraction(hits: Tensor) -> Tensor | float:
    if hits.is_cpu and not torch.compiler.is_compiling():
        flags = hits.numpy().tobytes()  # exact, and quicker than mean
        return flags.count(1) / len(flags)
    return hits.mean(dtype=torch.float32)


def class_count(logits: Tensor) -> int:
    return max(2, logits.shape[1]) if logits.ndim > 1 else 2
