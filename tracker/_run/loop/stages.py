"""Training in stages, where a script replaces its optimizer or gives it more parameters."""

from collections.abc import Mapping
from typing import Any, TypedDict


class SavedStage(TypedDict):
    """What an attached name stood for when a checkpoint was taken."""

    #: How many different objects had been attached under it.
    generation: int
    kind: str
    #: For an optimizer that the script had changed, the names of each group's parameters.
    groups: list[list[tuple[str, str]]] | None


def parameter_names(models: Mapping[str, Any]) -> dict[tuple[str, str], Any]:
    return {
        (name, path): p for name, model in models.items() for path, p in model.named_parameters()
    }


def groups_of(optimizer: Any, models: Mapping[str, Any]) -> list[list[tuple[str, str]]] | None:
    """Returns None if the optimizer has a parameter that is in no attached model."""
    names = {id(parameter): name for name, parameter in parameter_names(models).items()}
    try:
        return [[names[id(each)] for each in group["params"]] for group in optimizer.param_groups]
    except KeyError:
        return None


def rebuild(optimizer: Any, stage: SavedStage, models: Mapping[str, Any]) -> None:
    """Makes the script's optimizer into the one that an epoch which was skipped had made of it."""
    import torch

    parameters = parameter_names(models)
    if stage["groups"] and all(name in parameters for group in stage["groups"] for name in group):
        groups = [{"params": [parameters[name] for name in group]} for group in stage["groups"]]
        optimizer.param_groups = [optimizer.defaults | group for group in groups]
        optimizer.state.clear()
    kind = getattr(torch.optim, stage["kind"], None)
    if type(optimizer).__name__ != stage["kind"] and isinstance(kind, type):
        # The script's variable holds this object, so it must change in place. A scheduler has
        # wrapped the old class's step.
        optimizer.__class__ = kind
        vars(optimizer).pop("step", None)
