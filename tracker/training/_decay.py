"""Decoupled weight decay, which is applied after the update and bypasses the optimizer."""

import torch
from torch import nn

from tracker.training._recipe import Recipe
from tracker.training._schedule import batch_scale
from tracker.training._sharding import local


class Decay:
    """Holds the list of weights to decay, which by default leaves out biases and norm layers."""

    def __init__(self, recipe: Recipe, model: nn.Module) -> None:
        self._recipe = recipe
        exempt = set() if recipe.decay_all else _biases_and_norms(model)
        self._weights: list[torch.Tensor] = [
            each for each in model.parameters() if each.requires_grad and id(each) not in exempt
        ]

    @torch.no_grad()
    def apply(self, multiplier: float) -> None:
        recipe, weights = self._recipe, local(self._weights)
        if not weights:
            return
        amount = recipe.decay * batch_scale(recipe) * (multiplier if recipe.decay_scheduled else 1)
        if recipe.decay_kind == "l2":
            torch._foreach_mul_(weights, 1 - amount)
        elif recipe.decay_kind == "l1":
            torch._foreach_add_(weights, torch._foreach_sign(weights), alpha=-amount)
        else:
            roots = torch._foreach_div(weights, recipe.huber_delta)
            torch._foreach_mul_(roots, roots)
            torch._foreach_add_(roots, 1)
            torch._foreach_sqrt_(roots)
            torch._foreach_addcdiv_(weights, weights, roots, value=-amount)


def _biases_and_norms(model: nn.Module) -> set[int]:
    # By class name, which also finds the norm layers that users and libraries write themselves.
    return {
        id(parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if "bias" in name.split("_") or _is_norm(module)
    }


def _is_norm(module: nn.Module) -> bool:
    names = (kind.__name__.rstrip("123dD") for kind in type(module).__mro__)
    return any(name.endswith("Norm") for name in names)
