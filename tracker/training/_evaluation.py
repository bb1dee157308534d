"""Evaluates a dataset: its means, a score over the whole set, predictions and Monte Carlo dropout."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from tracker import Run
from tracker._shared.models import unwrap
from tracker._shared.text import choices
from tracker.errors import UsageError
from tracker.events import Metrics
from tracker.training._blocks import keeps_statistics
from tracker.training._devices import autocast, to_device
from tracker.training._distributed import gathered, share_buffers
from tracker.training._loaders import Batches
from tracker.training._predictions import save_predictions
from tracker.training._recipe import Recipe
from tracker.training._task import Result, as_result, classify


def set_goal(run: Run, recipe: Recipe) -> None:
    """Has the checkpointer and early stop watch the recipe's score, if it has one."""
    if recipe.score is not None:
        name = "score" if callable(recipe.score) else recipe.score.removeprefix("valid/")
        run.set_goal(f"valid/{name}", recipe.score_mode or ("min" if name == "loss" else "max"))


def evaluate(
    run: Run,
    model: nn.Module,
    batches: Batches,
    recipe: Recipe,
    device: torch.device,
    phase: str = "valid",
) -> dict[str, float]:
    """Records and returns ``<phase>/<name>`` over all ranks. The model is left in eval mode."""
    model = unwrap(model).eval()
    if run.world_size > 1:
        share_buffers(model)
    step = recipe.step or classify
    collects = recipe.save_predictions or callable(recipe.score)
    columns: dict[str, list[Tensor]] = defaultdict(list)
    spreads: list[Tensor] = []
    sampling = (
        _monte_carlo(model, recipe.mc_dropout, spreads) if recipe.mc_dropout else nullcontext()
    )
    with torch.no_grad(), sampling:
        for batch in run.steps(loader := batches.evaluation(), phase):
            spreads.clear()
            with autocast(recipe, device):
                result = as_result(step(model, to_device(batch, device)))
            if not (samples := loader.samples_in(batch)):
                continue  # a dummy, which only keeps this rank in step with the others
            if spreads:
                result.values["spread"] = spreads[-1].mean()
            run.log(result.values, n=samples if result.n is None else result.n)
            if collects:
                _collect(columns, result, spreads)
    assert run.last_pass is not None
    if not run.last_pass.steps:
        raise UsageError(f"{phase} gave no batch; check where it is read from, and any drop_last")
    means = {f"{phase}/{name}": mean for name, mean in run.last_pass.means.items()}
    if collects:
        joined = _joined(columns, run.world_size)
        means |= _use_predictions(run, joined, recipe, phase, batches.ordered_dataset)
    if isinstance(recipe.score, str) and phase == "valid" and run.goal.name not in means:
        advice = choices(recipe.score, run.last_pass.means)
        raise UsageError(
            f"score is {recipe.score!r}, which the step function does not give; {advice}"
        )
    return means


@contextmanager
def _monte_carlo(model: nn.Module, passes: int, spreads: list[Tensor]) -> Iterator[None]:
    """Makes the model return the mean of several passes with dropout on, and records their spread."""
    forward, own = model.forward, vars(model).get("forward")
    norms = [module for module in model.modules() if keeps_statistics(module)]

    def sample(*args: Any, **kwargs: Any) -> Tensor:
        model.train()  # which also reaches functional dropout, and that inside attention and RNNs
        for module in norms:
            module.eval()
        outputs = [forward(*args, **kwargs) for _ in range(passes)]
        model.eval()
        if not isinstance(outputs[0], Tensor):
            raise UsageError("mc_dropout averages the model's output; have it return one tensor")
        spread, mean = torch.std_mean(torch.stack(outputs).float(), dim=0)
        spreads.append(spread)
        return mean

    model.forward = sample
    try:
        yield
    finally:
        del model.forward
        if own:
            model.forward = own


def _collect(columns: dict[str, list[Tensor]], result: Result, spreads: list[Tensor]) -> None:
    if not isinstance(result.output, Tensor):
        raise UsageError(
            "a score function and save_predictions need the predictions; "
            "have the step function return them as a tensor under 'output'"
        )
    found = {"output": result.output, "target": result.target, "spread": spreads and spreads[-1]}
    for name, tensor in found.items():
        if isinstance(tensor, Tensor):
            # On the host, since a whole set's outputs may not fit on the device. NumPy has no bf16.
            half = tensor.dtype in (torch.bfloat16, torch.float16)
            columns[name].append(
                tensor.to("cpu", torch.float32 if half else tensor.dtype, copy=True)
            )


def _joined(columns: dict[str, list[Tensor]], world_size: int) -> dict[str, Tensor]:
    """Joins all ranks' predictions in the dataset's order. The batches went to them in turn."""
    ranks = gathered(dict(columns), world_size)

    def in_order(name: str) -> list[Tensor]:
        rows = zip_longest(*(each.get(name, ()) for each in ranks))
        return [tensor for row in rows for tensor in row if tensor is not None]

    try:
        return {name: torch.cat(in_order(name)) for name in ranks[0]}
    except RuntimeError as error:
        raise UsageError(
            f"the batches' predictions cannot be joined ({error}); "
            "pad or flatten 'output' and 'target' so that only their first dimension varies"
        ) from None


def _use_predictions(
    run: Run, columns: dict[str, Tensor], recipe: Recipe, phase: str, dataset: Any
) -> dict[str, float]:
    step = run.last_pass.step if run.last_pass else run.step  # a test has the best checkpoint's
    if recipe.save_predictions and run.rank == 0:
        name = f"predictions/{phase}-step-{step}.npz"
        save_predictions(run, name, step, columns, dataset, recipe.max_predictions)
    if not callable(recipe.score):
        return {}
    score = recipe.score(columns["output"], columns.get("target"))
    try:
        values = {f"{phase}/score": float(score)}
    except (TypeError, ValueError, RuntimeError):
        name = getattr(recipe.score, "__name__", type(recipe.score).__name__)
        shape = getattr(score, "shape", None)
        what = repr(score)[:80] if shape is None else f"values of shape {tuple(shape)}"
        raise UsageError(
            f"the score function {name} gave {what}; return one number, by which the best "
            "checkpoint is chosen"
        ) from None
    run.emit(Metrics(step=step, values=values))  # run.log would add it to a pass's means
    return values
