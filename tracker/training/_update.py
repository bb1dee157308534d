"""One update of the weights: precision, accumulation, clipping, the optimizer and decay."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from tracker.errors import UsageError
from tracker.training._blocks import keeps_statistics, using_running_statistics
from tracker.training._data import MicroBatch
from tracker.training._decay import Decay
from tracker.training._devices import autocast
from tracker.training._distributed import parallel, share_buffers
from tracker.training._optimizers import make_optimizer
from tracker.training._recipe import Recipe
from tracker.training._sharding import local
from tracker.training._task import Result, as_result, classify

_CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")


class Update:
    """Owns the optimizer, scheduler, loss scaler and accumulated gradients of a model.

    Call ``backward`` for each micro-batch and then ``apply``. Neither waits for the device.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        device: torch.device,
        *,
        world_size: int = 1,
        optimizer: Optimizer | None = None,
        scheduler: LRScheduler | None = None,
    ) -> None:
        self._trainable = [each for each in model.parameters() if each.requires_grad]
        if not self._trainable:
            raise UsageError("the model has no parameter to train; freeze less of it")
        self._model, self._recipe, self._device = model, recipe, device
        self._world_size = world_size

        self.optimizer = optimizer or make_optimizer(recipe, model)
        if scheduler is None and callable(recipe.schedule):
            scheduler = recipe.schedule(self.optimizer)
        self.scheduler = scheduler
        for group in self.optimizer.param_groups:
            group.setdefault("initial_lr", float(group["lr"]))
        self.scaler: torch.amp.GradScaler | None = None
        if recipe.precision == "fp16" or recipe.loss_scale:
            self.scaler = torch.amp.GradScaler(device.type, recipe.loss_scale or 2.0**16)
        self._decay = Decay(recipe, model) if recipe.decay else None

        step: Callable[..., Any] = recipe.step or classify
        if recipe.compile:
            step = torch.compile(step, mode=None if recipe.compile is True else recipe.compile)
        self._step: Any = partial(step, model)
        # FSDP sums each micro-batch's gradient at once, or every rank would hold all of it.
        self._ddp = world_size > 1 and not recipe.shard
        if self._ddp:
            self._step = parallel(model, self._step, recipe)
        # DDP shares the running statistics itself.
        sharded = world_size > 1 and recipe.shard
        self._shares_buffers = sharded and any(map(keeps_statistics, model.modules()))
        self._graphs = device.type == "cuda" and recipe.compile in _CUDA_GRAPH_MODES

        #: The means of this update's micro-batches so far, each with its weight.
        self._micro_batches: list[tuple[dict[str, Any], Any]] = []
        #: The update's samples, if they are an estimate or the step function counts something else.
        self._samples_to_rescale = 0

    def backward(self, batch: Any, micro_batch: MicroBatch) -> Result:
        """Adds the gradient of a batch that is on the device."""
        first = not self._micro_batches
        if first:
            self._clear_gradients(accumulating=not micro_batch.last)
        if self._graphs:
            torch.compiler.cudagraph_mark_step_begin()
        if micro_batch.samples > 1 and (micro_batch.last or not self._ddp):
            return self._backward(batch, micro_batch, alone=first and micro_batch.last)
        with ExitStack() as stack:
            if self._ddp and not micro_batch.last:
                stack.enter_context(self._step.no_sync())
            if micro_batch.samples <= 1:
                stack.enter_context(
                    using_running_statistics(self._model, always=not micro_batch.samples)
                )
            return self._backward(batch, micro_batch, alone=first and micro_batch.last)

    def _clear_gradients(self, *, accumulating: bool) -> None:
        # Gradients are cleared this late so that callbacks can inspect the previous update's.
        for each in self._trainable:
            # A gradient that is adopted from a CUDA graph is overwritten by its next replay.
            each.grad = torch.zeros_like(each) if self._graphs and accumulating else None

    def _backward(self, batch: Any, micro_batch: MicroBatch, *, alone: bool) -> Result:
        with autocast(self._recipe, self._device):
            result = as_result(self._step(batch))
        loss = result.values["loss"]
        n = micro_batch.samples if result.n is None or not micro_batch.samples else result.n
        if not alone or self._world_size > 1:
            # DDP takes the plain mean over ranks; this makes it the mean over the whole batch.
            loss = loss.float() * (n * (self._world_size / micro_batch.total))
            known = result.n is None and not micro_batch.estimated
            self._samples_to_rescale = 0 if known else micro_batch.total
        (self.scaler.scale(loss) if self.scaler else loss).backward()
        if alone:
            self._micro_batches.append((result.values, n))
        else:
            self._micro_batches.append(
                ({k: _detached_copy(v) for k, v in result.values.items()}, _detached_copy(n))
            )
        return result

    def apply(
        self, multiplier: float = 1.0, adjust: Callable[[], None] | None = None
    ) -> tuple[dict[str, Any], Any]:
        """Updates the weights, and returns this rank's means over the batch with their ``n``.

        ``adjust`` may change the true gradients before they are clipped.
        """
        recipe, optimizer, scaler = self._recipe, self.optimizer, self.scaler
        values, n = self._means()
        if self.scheduler is None:
            for group in optimizer.param_groups:
                group["lr"] = group["initial_lr"] * multiplier
        elif self._decay and (first := optimizer.param_groups[0])["initial_lr"]:
            multiplier = float(first["lr"] / first["initial_lr"])

        if scaler:
            scaler.unscale_(optimizer)
        if self._samples_to_rescale:
            self._weigh_by_count(n)
        if adjust:
            adjust()
        if recipe.clip_norm:
            nn.utils.clip_grad_norm_(self._trainable, recipe.clip_norm)
        if scaler:
            scaler.step(optimizer)
            scaler.update(recipe.loss_scale)
        else:
            optimizer.step()
        if self._decay:
            self._decay.apply(multiplier)
        if self._shares_buffers:
            share_buffers(self._model)
        self.advance_scheduler("step")
        return values, n

    def _means(self) -> tuple[dict[str, Any], Any]:
        parts, self._micro_batches = self._micro_batches, []
        if len(parts) == 1:
            return parts[0]
        means = {}
        for name in dict.fromkeys(name for values, _ in parts for name in values):
            having = [(values[name], n) for values, n in parts if name in values]
            weight = _nonzero(sum(n for _, n in having))
            means[name] = sum(value * n for value, n in having) / weight
        return means, sum(n for _, n in parts)

    def _weigh_by_count(self, n: Any) -> None:
        """Rescales gradients from a mean over samples to a mean over the step function's ``n``."""
        n = n.reshape(()) if isinstance(n, Tensor) else n
        count = torch.zeros((), device=self._device) + n
        if self._world_size > 1:
            dist.all_reduce(count)
        gradients = local(each.grad for each in self._trainable if each.grad is not None)
        torch._foreach_mul_(gradients, self._samples_to_rescale / _nonzero(count))
        self._samples_to_rescale = 0

    def advance_scheduler(self, interval: str) -> None:
        """Tells the user's own scheduler that a ``step`` or an ``epoch`` is over."""
        scheduler, due = self.scheduler, interval == self._recipe.scheduler_interval
        if scheduler is not None and due and not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()

    def report_score(self, score: float | None) -> None:
        """Tells a plateau scheduler of an evaluation."""
        if isinstance(self.scheduler, ReduceLROnPlateau) and score is not None:
            self.scheduler.step(score)


def _detached_copy(value: Any) -> Any:
    """Makes a copy that outlives the autograd graph and the next replay of a CUDA graph."""
    if not isinstance(value, Tensor):
        return value
    return value.detach().to(torch.promote_types(value.dtype, torch.float32), copy=True)


def _nonzero(count: Any) -> Any:
    return count + (count == 0)
