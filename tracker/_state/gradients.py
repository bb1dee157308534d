"""Gradients that no optimizer has applied yet are part of the loop's state. The others are not."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from tracker._shared.digests import local_part
from tracker._state.objects import gradient_for, parameters_of
from tracker._state.values import Path


class Gradients:
    """Owns, for each optimizer of the process, a few of the gradients of its latest update."""

    def __init__(self) -> None:
        self._applied: weakref.WeakKeyDictionary[Optimizer, list[tuple[Any, int]]]
        self._applied = weakref.WeakKeyDictionary()
        self._hook = register_optimizer_step_post_hook(self._note_update)

    def close(self) -> None:
        self._hook.remove()

    def _note_update(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._applied[optimizer] = [(weakref.ref(g), g._version) for g in _probes(optimizer)]

    def applied(self) -> set[int]:
        """Returns the ids of the parameters whose gradients are as their latest update left them."""
        found: set[int] = set()
        for optimizer, noted in list(self._applied.items()):
            now = [(id(gradient), gradient._version) for gradient in _probes(optimizer)]
            if now == [(id(reference()), version) for reference, version in noted]:
                found.update(map(id, parameters_of(optimizer)))
        return found

    def saved(self, learning: Iterable[tuple[Path, Any]]) -> list[tuple[Path, Any]]:
        """None stands for zeros, since an optimizer treats those differently from no gradient."""
        applied = self.applied()

        def pending(parameter: Any) -> bool:
            gradient = parameter.grad
            if id(parameter) in applied:
                return False
            return type(gradient) is not Tensor or gradient.is_sparse or bool(gradient.any())

        return [(path, each.grad if pending(each) else None) for path, each in learning]


def _probes(optimizer: Optimizer) -> Iterator[Tensor]:
    """Yields each group's first and last gradient. Looking at all would slow each step down."""
    for group in optimizer.param_groups:
        for parameters in (group["params"], reversed(group["params"])):
            for parameter in parameters:
                if (gradient := parameter.grad) is not None:
                    yield gradient
                    break


def put_back(parameter: Any, saved: Any) -> None:
    """Fills the gradient in place if there is one, since a CUDA graph may have captured it."""
    with torch.no_grad(), suppress(NotImplementedError):
        if saved is None and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        elif saved is None:
            local_part(parameter.grad).zero_()
        elif parameter.grad is None or parameter.grad.is_sparse:
            parameter.grad = gradient_for(parameter, saved)
        else:
            parameter.grad.copy_(gradient_for(parameter, saved))
