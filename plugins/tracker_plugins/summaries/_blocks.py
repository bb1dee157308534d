"""Finds a model's blocks."""

from torch import Tensor, nn

from tracker.plugin import block_of


def parameters_of(model: nn.Module) -> dict[str, Tensor]:
    named = model.named_parameters()
    return {name: p for name, p in named if not nn.parameter.is_lazy(p) and p.numel()}


def blocks_of(model: nn.Module, depth: int) -> dict[str, list[Tensor]]:
    """Groups parameters by the module ``depth`` levels down."""
    modules = dict(model.named_modules())
    blocks: dict[str, list[Tensor]] = {}
    for name, parameter in parameters_of(model).items():
        blocks.setdefault(block_of(name, modules, depth), []).append(parameter)
    return blocks
