"""Finds the settings that have no effect, given a recipe's other choices."""

from tracker.plugin import warn
from tracker.training._recipe import Recipe

_OF_OPTIMIZER = {
    "momentum": ("sgd", "rmsprop"),
    "rmsprop_decay": ("rmsprop",),
    "betas": ("adam", "adamw"),
    "eps": ("adam", "adamw", "rmsprop"),
    "amsgrad": ("adam", "adamw"),
    "weight_decay": ("adam", "adamw", "sgd", "rmsprop"),
}
_OF_SCHEDULE = {
    "factor": ("step", "exponential"),
    "every": ("exponential",),
    "power": ("polynomial",),
    "restarts": ("cosine",),
}


def warn_of_unused(
    recipe: Recipe,
    optimizer: object = None,
    scheduler: object = None,
    *,
    only_loaders: bool = False,
    federated: bool = False,
) -> None:
    """These are warnings, not errors, because a sweep over optimizers shares the other settings."""
    reasons: dict[str, str] = {}
    for key, own, used_by in (
        ("optimizer", optimizer, _OF_OPTIMIZER),
        ("schedule", scheduler, _OF_SCHEDULE),
    ):
        choice = getattr(recipe, key) if own is None else None
        reason = f"with {key} {choice}" if isinstance(choice, str) else f"with your own {key}"
        reasons |= {name: reason for name, among in used_by.items() if choice not in among}
    if optimizer is not None:
        reasons |= dict.fromkeys(("optimizer", "lr"), "with your own optimizer")
    if scheduler is None and not callable(recipe.schedule):
        reasons["scheduler_interval"] = "without a scheduler of your own"
    if not recipe.decay:
        names = ("decay_kind", "huber_delta", "decay_scheduled", "decay_all")
        reasons |= dict.fromkeys(names, "without decay")
    elif recipe.decay_kind != "pseudo_huber":
        reasons["huber_delta"] = f"with decay_kind {recipe.decay_kind}"
    if recipe.steps:
        reasons["epochs"] = "with steps"
    if only_loaders:
        of_data = ["shuffle", "drop_last", "workers", "collate"]
        of_data += [] if recipe.linear_scaling else ["batch_size"]
        reasons |= dict.fromkeys(of_data, "with a DataLoader, which has its own")
    if federated:
        reasons |= dict.fromkeys(("evaluate_train", "test_every_epochs"), "in a federated run")
    if not recipe.save_predictions:
        reasons["max_predictions"] = "without save_predictions"
    if not recipe.ema:
        reasons["evaluate_ema"] = "without ema"

    for name, reason in reasons.items():
        if getattr(recipe, name) != Recipe.model_fields[name].default:
            warn(f"recipe.{name} has no effect {reason}")
