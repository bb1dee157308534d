"""Gradients that a loop has accumulated by hand and not yet applied are part of its state."""

import sys
from collections.abc import Mapping
from typing import Any

from tracker._run.recording.counter import StepCounter


def is_optimizer(item: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(item, torch.optim.Optimizer)


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Gradients:
    """Owns the record of when each attached optimizer last made an update."""

    def __init__(self, counter: StepCounter) -> None:
        #: Whether an optimizer has let a step go by without an update.
        self.accumulated_by_hand = False
        self._counter = counter
        self._optimizers: dict[str, Any] = {}
        self._updated_at: dict[str, int] = {}

    def follow(self, name: str, optimizer: Any) -> None:
        def note(*_: object) -> None:
            step = self._counter.value
            self.accumulated_by_hand |= step > self._updated_at.get(name, step) + 1
            self._updated_at[name] = step

        # A wrapper that never called Optimizer.__init__, as Accelerate's, cannot take hooks.
        if "_optimizer_step_post_hooks" in vars(optimizer):
            optimizer.register_step_post_hook(note)
            self._optimizers[name] = optimizer

    def pending(self, *, sharded: bool) -> dict[str, list[Any]]:
        """Returns the gradients of each optimizer of that kind that has not run in this step."""
        from tracker._shared.models import is_dtensor

        return {
            name: [parameter.grad for parameter in _parameters(optimizer)]
            for name, optimizer in self._optimizers.items()
            if self._updated_at.get(name) != self._counter.value
            and any(map(is_dtensor, _parameters(optimizer))) == sharded
        }

    def restore(self, saved: Mapping[str, list[Any]]) -> None:
        from tracker._checkpoints.state import gradient_for

        for name in saved.keys() & self._optimizers.keys():
            parameters = _parameters(self._optimizers[name])
            for parameter, gradient in zip(parameters, saved[name], strict=False):
                parameter.grad = None if gradient is None else gradient_for(parameter, gradient)
