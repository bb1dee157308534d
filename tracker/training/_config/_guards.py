"""Checks for faults that would otherwise show only after training has begun, or not at all."""

import math
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

import tracker
from tracker._shared.urls import url_of
from tracker.errors import LogError, ResumeError, UsageError
from tracker.plugin import warn
from tracker.training._blocks import frozen, train_mode
from tracker.training._config._datasets import Data
from tracker.training._devices import choose_device, to_device
from tracker.training._loaders import Batches, check_all_labels
from tracker.training._recipe import Recipe
from tracker.training._schedule import check_without_epochs
from tracker.training._update import Update


def check_freeze(model: nn.Module, recipe: Recipe) -> None:
    with frozen(model, recipe.freeze):
        if recipe.freeze and not any(each.requires_grad for each in model.parameters()):
            raise UsageError("freeze leaves no parameter to train; freeze less of the model")


def try_a_batch(model: nn.Module, train: Any, data: Data, recipe: Recipe) -> None:
    """Runs the first batch forwards and backwards. Do not use the model afterwards."""
    recipe = recipe.model_copy(update={"compile": False, "workers": 0})
    batches, device = Batches(train, recipe), choose_device(recipe, model)
    batches.check_updates()
    if batches.updates is None:
        check_without_epochs(recipe)
    if (batch := next(iter(batches.training(1)), None)) is None:
        raise UsageError("the train data gave no batch; check where it is read from")
    micro_batch = batches.micro_batch(0, batch)
    with frozen(model.to(device), recipe.freeze):
        train_mode(model, recipe.freeze)
        result = Update(model, recipe, device).backward(to_device(batch, device), micro_batch)
    if recipe.step is None:
        splits = {"valid": data.valid, "test": data.test}
        others = {k: Batches(each, recipe) for k, each in splits.items() if each is not None}
        check_all_labels(result.output.shape, batch, train=batches, **others)


def has_begun(folder: Path) -> bool:
    """A run at a URL may have begun on another machine, and then has no folder on this one."""
    if url := url_of(folder):
        with suppress(LogError):
            return bool(tracker.load(str(url)))
    return folder.exists()


def refuse_other_classes(folder: str, config: Mapping[str, Any]) -> None:
    """Refuses a resume with other classes, which would change the meaning of each output."""
    try:
        earlier = tracker.load(folder).config if tracker.checkpoints.kept(folder) else {}
    except LogError:
        return
    for key in ("class_names", "classes"):
        if (old := earlier.get(key)) and (new := config.get(key)) and old != new:
            moved = isinstance(old, list) and _casefolded(old) == _casefolded(new)
            advice = "restore them" + (", list the run's as data.classes" if moved else "")
            raise ResumeError(
                f"the classes differ from those that the run in {folder} has learnt "
                f"({_change(old, new)}); {advice}, or start from its weights in another folder "
                f"(run=FOLDER), with recipe.transfer={folder}"
            )


def _casefolded(names: list[Any]) -> set[str]:
    return {str(name).casefold() for name in names}


def _change(old: Any, new: Any) -> str:
    if isinstance(old, list):
        for label, (was, now) in enumerate(zip(old, new, strict=False)):
            if was != now:
                return f"{reprlib.repr(old)} -> {reprlib.repr(new)}: output {label} was {was!r}"
    return f"{reprlib.repr(old)} -> {reprlib.repr(new)}"


def warn_if_diverged(folder: Path) -> None:
    record = tracker.load(folder)
    for name in ("loss", "valid/loss"):
        if name in record.names:
            steps, _, values = record.metric(name).to_numpy()
            since = len(values)
            while since and not math.isfinite(values[since - 1]):
                since -= 1
            if since < len(values):
                warn(
                    f"{name} has been NaN or infinite since step {steps[since]}; lower recipe.lr, "
                    "set recipe.clip_norm, or check the scale of the data"
                )
                return
