"""Takes one summary of the objects attached to a run, without changing any of them."""

import random
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.optim.swa_utils import AveragedModel

from tracker import Run, plugin
from tracker.events import Graph, GraphNode, Metrics
from tracker.plugin import tensors_in, unwrap
from tracker_plugins.summaries import _reductions as reductions
from tracker_plugins.summaries._blocks import blocks_of, parameters_of
from tracker_plugins.summaries._graph import describe_graph
from tracker_plugins.summaries._layers import LayerReadings
from tracker_plugins.summaries._options import SummariesOptions


class Inspector:
    """Owns an optimizer hook, what it saw before each update, and the parts that have failed."""

    def __init__(self, run: Run, options: SummariesOptions, is_due: Callable[[], bool]) -> None:
        self._run = run
        self._options = options
        self._is_due = is_due
        #: For each optimizer: the step, rates and squared gradients from just before its update.
        self._updates: dict[int, tuple[int, list[float], list[Tensor]]] = {}
        self._failed: set[str] = set()
        self._layers: dict[str, LayerReadings] = {}
        # The hook is for all optimizers, since none is attached yet and the very next step may be due.
        before_update = weakref.WeakMethod(self._before_update)
        handle = register_optimizer_step_pre_hook(
            lambda optimizer, *_: hook(optimizer) if (hook := before_update()) else None
        )
        self._remove_hook = weakref.finalize(self, handle.remove)

    def close(self) -> None:
        self._remove_hook()
        for readings in self._layers.values():
            readings.close()

    def begin_step(self) -> None:
        """Follows the blocks of the models that are attached by now."""
        attached = self._run.attached
        if self._layers and all(attached.get(k) is v.attached for k, v in self._layers.items()):
            models = {}  # which is the usual case, and must stay cheap
        else:
            models = self.models() if self.takes_part() else {}
        for name, model in models.items():
            if earlier := self._layers.get(name):
                earlier.close()
            self._layers[name] = LayerReadings(attached[name], model, self._options.depth)
        for readings in self._layers.values():
            readings.begin_step(self._run.step)

    def first_non_finite_block(self, step: int) -> str | None:
        for name, readings in self._layers.items():
            if (block := readings.first_non_finite(step)) is not None:
                return f"{name}.{block}" if len(self._layers) > 1 else block
        return None

    def models(self) -> dict[str, nn.Module]:
        """Returns the attached modules that have parameters, without averages and duplicates."""
        found: dict[nn.Module, str] = {}
        for name, item in self._run.attached.items():
            if isinstance(item, nn.Module) and not isinstance(item, AveragedModel):
                found.setdefault(unwrap(item), name)
        return {name: model for model, name in found.items() if parameters_of(model)}

    def is_sharded(self) -> bool:
        models = self.models().values()
        return any(
            hasattr(each, "to_local") or _is_fsdp(model)
            for model in models
            for each in model.parameters()
        )

    def takes_part(self) -> bool:
        """Rank 0 records the summaries. The other ranks help only to put sharded tensors together."""
        return self._run.rank == 0 or self.is_sharded()

    def _optimizers(self) -> dict[str, Optimizer]:
        return {k: item for k, item in self._run.attached.items() if isinstance(item, Optimizer)}

    def _before_update(self, optimizer: Optimizer) -> None:
        # By the end of the step, the gradient may be cleared and the rate may be the next step's.
        if torch.compiler.is_compiling() or not self._is_due() or not self.takes_part():
            return
        if "gradient" in self._failed or optimizer not in self._optimizers().values():
            return
        with self._guarded("gradient"):
            parameters = (p for group in optimizer.param_groups for p in group["params"])
            squares = reductions.gradient_squares(parameters, optimizer)
            self._updates[id(optimizer)] = (self._run.step, _rates(optimizer), squares)
            for readings in self._layers.values():
                readings.before_update(optimizer)

    def record_step(self, batch: Any, *, graph: bool) -> None:
        # An extra forward pass would leave some of a sharded model's weights gathered.
        example = None if self.is_sharded() else next(tensors_in(batch), None)
        self.record_weights(graph=graph, example=example)
        self._record_update()
        for name, readings in self._layers.items() if "layers" not in self._failed else ():
            with self._guarded("layers"):
                if not readings.saw_forward:
                    with _forked_rng(), _evaluating([readings.model]):
                        readings.run_uncompiled(next(tensors_in(batch), None))
                self._run.emit(readings.event(name))
        if self._options.images and (images := _images_in(batch)) is not None:
            self._record_images("input", images)
            augment = self._run.attached.get("augment")
            if callable(augment) and "augment" not in self._failed:
                with self._guarded("augment"), _forked_rng():
                    self._record_images("augmented", augment(images.clone()))
        models = list(self.models().values())
        if self._options.debug and models and "debug" not in self._failed:
            with self._guarded("debug"), _forked_rng(), _evaluating(models):
                self._record_debug(self._options.debug(models[0], batch) or {})

    def record_weights(self, *, graph: bool, example: Tensor | None = None) -> None:
        models = self.models()
        nodes: list[GraphNode] = []
        for name, model in models.items():
            prefix = f"{name}/" if len(models) > 1 else ""
            statistics = reductions.weight_statistics(list(parameters_of(model).values()))
            self._record({prefix + key: value for key, value in statistics.items()})
            blocks = blocks_of(model, self._options.depth) if self._options.histograms else {}
            for block, tensors in blocks.items():
                self._record_histogram(f"weights/{prefix}{block}", tensors)
            if graph:
                with _forked_rng():
                    text, own_nodes = describe_graph(name, model, example)
                self._run.log_text(f"graph/{name}", text)
                nodes += own_nodes
        if nodes:
            self._run.emit(Graph(nodes=nodes))

    def _record_update(self) -> None:
        optimizers = self._optimizers()
        values: dict[str, float] = {}
        for name, optimizer in optimizers.items():
            prefix = f"{name}/" if len(optimizers) > 1 else ""
            step, rates, squares = self._updates.pop(id(optimizer), (None, [], []))
            if step != self._run.step:  # a loss scaler skipped this update
                rates, squares = _rates(optimizer), []
            values |= {f"{prefix}lr{f'_{i}' if i else ''}": rate for i, rate in enumerate(rates)}
            if squares:
                values[f"{prefix}gradient_l2"] = reductions.norm(squares)
        if not optimizers:
            parameters = (p for model in self.models().values() for p in model.parameters())
            if squares := reductions.squares(p.grad for p in parameters if p.grad is not None):
                values["gradient_l2"] = reductions.norm(squares)
        self._record(values)

    def _record_debug(self, values: Mapping[str, Any]) -> None:
        numbers = {}
        for key, value in values.items():
            name = f"debug/{key}"
            if isinstance(value, str):
                self._run.log_text(name, value)
            elif hasattr(value, "savefig") or hasattr(value, "getbands"):  # a figure or a PIL image
                self._run.log_image(name, value)
            elif (tensor := torch.as_tensor(value)).numel() == 1:
                numbers[name] = float(tensor if isinstance(value, Tensor) else np.ravel(value)[0])
            elif (images := _images_in(tensor[None] if tensor.ndim == 3 else tensor)) is not None:
                self._record_images(name, images)
            else:
                self._record_histogram(name, [tensor])
        self._record(numbers, prefix="")

    def _record_images(self, name: str, batch: Tensor) -> None:
        if not (count := self._options.images):
            return
        images = batch[:count].detach()
        self._record_histogram(f"{name}/values", [images])
        if images.dtype != torch.uint8:
            images = images.float().nan_to_num(0, 0, 0)
            low, high = images.aminmax()
            if low < 0 or high > 1:  # normalised inputs: stretch them to what can be seen
                images = (images - low) / (high - low).clamp_min(1e-12)
        for index, image in enumerate(images.cpu()):
            self._run.log_image(f"{name}/{index}", image)

    def _record_histogram(self, name: str, tensors: list[Tensor]) -> None:
        self._run.emit(reductions.histogram(name, tensors, self._options.bins))

    def _record(self, values: Mapping[str, float], prefix: str = "summary/") -> None:
        if values:  # emitted, not logged, so that they stay out of the pass's means
            self._run.emit(Metrics(values={prefix + name: v for name, v in values.items()}))

    @contextmanager
    def _guarded(self, part: str) -> Iterator[None]:
        """Switches off a part that raises, so that training and the other parts go on."""
        try:
            yield
        except Exception as error:
            self._failed.add(part)
            plugin.warn(
                f"summaries: {part} raised and is left out: {type(error).__name__}: {error}"
            )


def _is_fsdp(model: nn.Module) -> bool:
    """Between a forward and a backward pass, such a model's parameters may be plain tensors."""
    return hasattr(model, "reshard")


def _rates(optimizer: Optimizer) -> list[float]:
    """Returns each group's learning rate, or a single rate if they are all the same."""
    rates = [float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
    return rates[:1] if len(set(rates)) == 1 else rates


def _images_in(batch: Any) -> Tensor | None:
    shaped = (t for t in tensors_in(batch) if t.ndim == 4 and t.numel() and not t.is_complex())
    return next((t for t in shaped if t.shape[1] in (1, 3, 4)), None)


@contextmanager
def _forked_rng() -> Iterator[None]:
    """Users' code may draw random numbers here without changing those that training gets."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # Only this process's GPU is forked: asking another for its state would start a context there.
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices), torch.no_grad():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _evaluating(models: list[nn.Module]) -> Iterator[None]:
    """Switches to eval mode, so BatchNorm's statistics do not move, then restores each mode."""
    modes = {module: module.training for model in models for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, training in modes.items():
            module.training = training
