"""Schedules that depend only on the update's number, and so have no state to restore."""

import math

from tracker import plugin
from tracker.errors import UsageError
from tracker.training._recipe import Recipe


def batch_scale(recipe: Recipe) -> float:
    return recipe.batch_size / 256 if recipe.linear_scaling else 1.0


def check_warmup(recipe: Recipe, length: int, unit: str) -> None:
    """Warns of a warm-up longer than the run. It is no error, as a short trial may want that."""
    name = "warmup_steps" if unit == "steps" else "warmup_epochs"
    if (warmup := getattr(recipe, name)) > length > 0:
        plugin.warn(
            f"{name} is {warmup:g} and {unit} is {length}, so the learning rate never reaches lr; "
            f"lower {name} or raise {unit}"
        )


def check_without_epochs(recipe: Recipe) -> None:
    """Refuses the settings that need the length of an epoch, for data that does not tell it."""
    schedule = f"the {recipe.schedule} schedule"
    for needs_it, what, cure in (
        (recipe.warmup_epochs, "warmup_epochs", "give warmup_steps"),
        (recipe.schedule in ("step", "exponential"), schedule, "choose cosine or polynomial"),
        (recipe.schedule in ("cosine", "polynomial") and not recipe.steps, schedule, "give steps"),
        (recipe.transfer and recipe.transfer.start_epoch > 1, "start_epoch", "leave it out"),
    ):
        if needs_it:
            raise UsageError(f"{what} needs the length of an epoch, and train is a stream; {cure}")


def multiplier(recipe: Recipe, update: int, per_epoch: int, epochs: int) -> float:
    """Returns the factor for the learning rate at ``update``, which counts from 0."""
    if recipe.schedule == "constant" and not recipe.warmup_epochs and not recipe.warmup_steps:
        return 1.0
    warmup = recipe.warmup_steps or round(recipe.warmup_epochs * per_epoch)
    if update < warmup:
        return (update + 1) / warmup
    since, span = update - warmup, max(1, (recipe.steps or per_epoch * epochs) - warmup)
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
