"""Each block's gradient norm, update ratio and activations, and which block turned non-finite."""

import math
from collections import deque
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tracker.events import Layers
from tracker.plugin import tensors_in
from tracker_plugins.summaries import _reductions as reductions
from tracker_plugins.summaries._blocks import blocks_of

#: A loss on a device arrives some steps late, so this many steps' activations are remembered.
_REMEMBERED_STEPS = 128
_MOST_CALLS = 4096


class LayerReadings:
    """Owns hooks on one model's blocks, and what they have seen. Nothing is read before it is due."""

    def __init__(self, attached: nn.Module, model: nn.Module, depth: int) -> None:
        self.attached, self.model, self._depth = attached, model, depth
        #: For each step: every call of a block, with the norm and the size of its output.
        self._outputs: deque[tuple[int, list[tuple[str, Tensor, int]]]] = deque(
            maxlen=_REMEMBERED_STEPS
        )
        self._gradients: dict[str, list[Tensor]] = {}
        self._before: dict[str, list[tuple[Tensor, Tensor]]] = {}
        self._probing = False
        modules = dict(model.named_modules())
        self._handles = [
            modules[block].register_forward_hook(_Hook(self, block))
            for block in blocks_of(model, depth)
            if block in modules
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def begin_step(self, step: int) -> None:
        if not self._outputs or self._outputs[-1][0] != step:
            self._outputs.append((step, []))

    @property
    def saw_forward(self) -> bool:
        return bool(self._outputs and self._outputs[-1][1])

    def note_output(self, block: str, output: Any) -> None:
        """An evaluation, or a generated sample, is no part of the training step."""
        tensor = next((t for t in tensors_in(output) if t.is_floating_point()), None)
        counts = self._probing or torch.is_grad_enabled()
        if counts and tensor is not None and len(calls := self._outputs[-1][1]) < _MOST_CALLS:
            with suppress(
                Exception
            ):  # an odd tensor, such as one inside vmap, must not end training
                local: Any = tensor.detach()
                local = local.to_local() if hasattr(local, "to_local") else local
                wide = torch.promote_types(local.dtype, torch.float32)
                calls.append((block, torch.linalg.vector_norm(local, dtype=wide), local.numel()))

    def run_uncompiled(self, example: Tensor | None) -> None:
        """Hooks do not fire in compiled code, so the model runs once more, if it takes that input."""
        device = next(self.model.parameters()).device
        self._probing = True
        with suppress(Exception), torch.compiler.set_stance("force_eager"):
            self.model(example if example is None else example.to(device))
        self._probing = False
        for module in self.model.modules():
            getattr(module, "reshard", bool)()

    def before_update(self, optimizer: Optimizer) -> None:
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for block, parameters in blocks_of(self.model, self._depth).items():
            if own := [p for p in parameters if id(p) in stepped and p.grad is not None]:
                squares = reductions.gradient_squares(own, optimizer)
                self._gradients.setdefault(block, []).extend(squares)
                self._before.setdefault(block, []).extend((p, p.detach().clone()) for p in own)

    def event(self, name: str) -> Layers:
        blocks, calls = list(blocks_of(self.model, self._depth)), self._outputs[-1][1]
        gradients, before, self._gradients, self._before = self._gradients, self._before, {}, {}

        def gradient_norm(block: str) -> float | None:
            return reductions.norm(gradients[block]) if block in gradients else None

        def update_ratio(block: str) -> float | None:
            pairs = before.get(block, [])
            size = reductions.norm(reductions.squares(old for _, old in pairs))
            change = reductions.norm(reductions.squares(new.detach() - old for new, old in pairs))
            return change / size if size else None

        def activation_rms(block: str) -> float | None:
            own = [(norm, size) for each, norm, size in calls if each == block]
            count = sum(size for _, size in own)
            return math.hypot(*(float(norm) for norm, _ in own)) / count**0.5 if count else None

        readings = (gradient_norm, update_ratio, activation_rms)
        values = {reading.__name__: list(map(reading, blocks)) for reading in readings}
        names = [f"{block}.".replace("_orig_mod.", "").rstrip(".") for block in blocks]
        return Layers(name=name, blocks=names, values=values)

    def first_non_finite(self, step: int) -> str | None:
        calls = next((calls for each, calls in self._outputs if each == step), [])
        return next((block for block, norm, _ in calls if not norm.isfinite()), None)


class _Hook:
    """A copy of it does nothing, so the model can still be copied or pickled."""

    def __init__(self, readings: LayerReadings | None = None, block: str = "") -> None:
        self._readings, self._block = readings, block

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and self._readings is not None:
            self._readings.note_output(self._block, output)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()
