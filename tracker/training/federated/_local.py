"""A client's training in one round: ``fit``'s batches and update, with a fresh optimizer."""

from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from tracker.training._blocks import train_mode
from tracker.training._devices import to_device
from tracker.training._loaders import Batches
from tracker.training._recipe import Recipe
from tracker.training._update import Update


class LocalTraining:
    """Owns a client's optimizer, running means and copy timings for one round."""

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        device: torch.device,
        proximal: float = 0.0,
        clock: Callable[[], float] = perf_counter,
    ) -> None:
        self._model, self._recipe, self._device, self._clock = model, recipe, device, clock
        # The server runs the schedule, the user's own too, and sends its multiplier.
        self._update = Update(model, recipe.model_copy(update={"schedule": "constant"}), device)
        self._adjust = _proximal_step(model, proximal) if proximal else None
        self._totals: dict[str, tuple[Any, Any]] = {}
        self._copy_seconds = 0.0
        self._copy_events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def updates(self, batches: Batches, epochs: Iterable[int], multiplier: float) -> Iterator[None]:
        """Trains, and yields after each update."""
        train_mode(self._model, self._recipe.freeze)
        unchecked = self._recipe.step is None
        for epoch in epochs:
            for index, batch in enumerate(batches.training(epoch)):
                micro_batch = batches.micro_batch(index)
                result = self._update.backward(self._copy(batch), micro_batch)
                if unchecked:
                    batches.check_labels("its data", result.output.shape, batch)
                    unchecked = False
                if micro_batch.last:
                    self._count(*self._update.apply(multiplier, self._adjust))
                    yield

    def means(self) -> dict[str, tuple[float, float]]:
        """Returns each value's mean so far with its weight. This waits for the device."""
        sums = {name: (float(total), float(n)) for name, (total, n) in self._totals.items()}
        return {name: (total / n, n) for name, (total, n) in sums.items() if n > 0}

    def copy_seconds(self) -> float:
        if self._copy_events:
            self._copy_events[-1][1].synchronize()
        return self._copy_seconds + sum(a.elapsed_time(b) for a, b in self._copy_events) / 1000

    def _copy(self, batch: Any) -> Any:
        if self._device.type != "cuda":
            began = self._clock()
            batch = to_device(batch, self._device)
            self._copy_seconds += self._clock() - began
            return batch
        # The copy returns before it is done, so the device keeps the time.
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        batch = to_device(batch, self._device)
        end.record()
        self._copy_events.append((start, end))
        return batch

    def _count(self, values: dict[str, Any], n: Any) -> None:
        n = _as_double(n)
        for name, value in values.items():
            total, weight = self._totals.get(name, (0.0, 0.0))
            self._totals[name] = (total + _as_double(value) * n, weight + n)


def _as_double(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return float(value)
    return value.detach().reshape(()).to(torch.float32 if value.is_mps else torch.float64)


def _proximal_step(model: nn.Module, mu: float) -> Callable[[], None]:
    """Builds FedProx's step, which adds the gradient of mu/2 times the squared distance moved."""
    anchors = [(each, each.detach().clone()) for each in model.parameters() if each.requires_grad]

    def adjust() -> None:
        for weight, anchor in anchors:
            if weight.grad is not None:
                weight.grad.add_(weight.detach() - anchor, alpha=mu)

    return adjust
