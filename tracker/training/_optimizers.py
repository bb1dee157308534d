"""Sets up torch's optimizers from a recipe."""

from typing import Any

import torch
from torch import nn, optim
from torch.utils.hooks import RemovableHandle

from tracker.errors import UsageError
from tracker.training._recipe import Recipe
from tracker.training._schedule import batch_scale


def make_optimizer(recipe: Recipe, model: nn.Module) -> optim.Optimizer:
    """Includes frozen parameters, so that a saved state fits whichever blocks are frozen."""
    parameters = list(model.parameters())
    lr = recipe.lr * batch_scale(recipe)
    if callable(recipe.optimizer):
        made = recipe.optimizer(parameters, lr=lr)
        if not isinstance(made, optim.Optimizer):
            raise UsageError(f"the recipe's optimizer gave {made!r}; return a torch optimizer")
        return made
    shared: dict[str, Any] = {"lr": lr, "weight_decay": recipe.weight_decay}
    if recipe.optimizer == "rmsprop":
        return optim.RMSprop(
            parameters,
            alpha=recipe.rmsprop_decay,
            momentum=recipe.momentum,
            eps=recipe.eps,
            **shared,
        )
    # A fused optimizer skips an overflowed fp16 update on the device, without telling the host.
    if all(each.is_cuda for each in parameters) and can_fuse(model, recipe.optimizer):
        shared["fused"] = True
    elif _is_small_and_on_cpu(parameters):
        shared["foreach"] = True  # the same bits as torch's default, with fewer temporaries
    if recipe.optimizer == "sgd":
        sgd = optim.SGD(
            parameters, momentum=recipe.momentum, nesterov=recipe.momentum > 0, **shared
        )
        if "fused" in shared and recipe.momentum:
            for each in parameters:  # were its first update skipped, these would stay uninitialised
                sgd.state[each]["momentum_buffer"] = torch.zeros_like(each)
        return sgd
    kind = optim.AdamW if recipe.optimizer == "adamw" else optim.Adam
    return kind(parameters, betas=recipe.betas, eps=recipe.eps, amsgrad=recipe.amsgrad, **shared)


def can_fuse(model: nn.Module, optimizer: str = "adamw") -> bool:
    """torch's fused kernels take neither sparse gradients nor parameters that have no shape yet."""
    # DTensor has sharding rules for fused Adam, and none for fused SGD.
    if optimizer == "sgd" and any(hasattr(each, "placements") for each in model.parameters()):
        return False
    if any(getattr(module, "sparse", False) is True for module in model.modules()):
        return False
    return all(not nn.parameter.is_lazy(p) and p.is_floating_point() for p in model.parameters())


def _is_small_and_on_cpu(parameters: list[nn.Parameter]) -> bool:
    """On a larger model, ``foreach`` is slower because the tensors do not fit in the CPU cache."""
    plain = all(type(each) is nn.Parameter and each.is_cpu for each in parameters)
    return plain and sum(each.nbytes for each in parameters) <= 2**22


def keep_settings(optimizer: optim.Optimizer) -> RemovableHandle:
    """Has a checkpoint restore the moments but not the settings, so that a new rate takes effect.

    Moments of another kind of optimizer are dropped.
    """
    return optimizer.register_load_state_dict_pre_hook(_with_present_settings)


def _with_present_settings(optimizer: optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    present = optimizer.state_dict()
    if list(map(_kind, saved["param_groups"])) != list(map(_kind, present["param_groups"])):
        return present
    return saved | {"param_groups": present["param_groups"]}


def _kind(group: dict[str, Any]) -> tuple[object, ...]:
    """Returns the settings that decide which moments an optimizer keeps."""
    signs = ("betas", "alpha", "nesterov", "rho", "lr_decay", "momentum_decay")
    switches = ("amsgrad", "momentum", "centered")
    return (
        len(group["params"]),
        [key in group for key in signs],
        [bool(group[key]) if key in group else None for key in switches],
    )
