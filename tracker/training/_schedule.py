"""Schedules that depend only on the update's number, and so have no state to restore."""

import math

from tracker import plugin
from tracker.training._recipe import Recipe


def batch_scale(recipe: Recipe) -> float:
    return recipe.batch_size / 256 if recipe.linear_scaling else 1.0


def check_warmup(recipe: Recipe, length: int, unit: str) -> None:
    """Warns of a warm-up longer than the run. It is no error, as a short trial may want that."""
    if recipe.warmup_epochs > length > 0:
        plugin.warn(
            f"warmup_epochs is {recipe.warmup_epochs:g} and {unit} is {length}, so the learning "
            f"rate never reaches lr; lower warmup_epochs or raise {unit}"
        )


def multiplier(recipe: Recipe, update: int, per_epoch: int, epochs: int) -> float:
    """Returns the factor for the learning rate at ``update``, which counts from 0."""
    if recipe.schedule == "constant" and not recipe.warmup_epochs:
        return 1.0
    warmup = round(recipe.warmup_epochs * per_epoch)
    if update < warmup:
        return (update + 1) / warmup
    since, span = update - warmup, max(1, per_epoch * epochs - warmup)
    match recipe.schedule:
        case "step":
            epoch = update // per_epoch + 1
            return (recipe.factor or 0.1) ** sum(each < epoch for each in recipe.milestones)
        case "exponential":
            return math.pow(recipe.factor or 0.94, since / per_epoch / recipe.every)
        case "polynomial":
            return math.pow(max(0.0, 1 - since / span), recipe.power)
        case "cosine":
            # In integers, so that a restart falls exactly on its step.
            return (1 + math.cos(math.pi * ((recipe.restarts + 1) * since % span) / span)) / 2
    return 1.0
