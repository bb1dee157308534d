"""Selects parts of a model by name, and freezes their weights or their running statistics."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from tracker._shared.models import unwrap
from tracker._shared.text import choices
from tracker.errors import UsageError


def within(name: str, blocks: Iterable[str]) -> bool:
    return any(fnmatchcase(name, block) or fnmatchcase(name, f"{block}.*") for block in blocks)


def check_blocks(model: nn.Module, blocks: Iterable[str], setting: str) -> None:
    names = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    everything = [*names, *model.state_dict()]
    for block in blocks:
        if not any(within(name, [block]) for name in everything):
            advice = choices(block, names or everything)
            raise UsageError(f"{setting} names {block!r}, which is not in the model; {advice}")


def keeps_statistics(module: nn.Module) -> bool:
    return bool(getattr(module, "track_running_stats", False))


@contextmanager
def frozen(model: nn.Module, blocks: Sequence[str]) -> Iterator[None]:
    """Turns the blocks' gradients off, and on again afterwards."""
    model = unwrap(model)
    check_blocks(model, blocks, "freeze")
    named = model.named_parameters(remove_duplicate=False)
    chosen = {name: each for name, each in named if each.requires_grad and within(name, blocks)}
    for each in chosen.values():
        each.requires_grad, each.grad = False, None
    try:
        yield
    finally:
        for name in chosen:  # by name, since sharding replaces the parameters
            model.get_parameter(name).requires_grad = True


def train_mode(model: nn.Module, frozen_blocks: Sequence[str]) -> None:
    """Calls ``model.train()``, but leaves the running statistics of frozen blocks fixed."""
    model.train()
    if frozen_blocks:
        for name, module in unwrap(model).named_modules():
            if keeps_statistics(module) and within(name, frozen_blocks):
                module.eval()


@contextmanager
def using_running_statistics(model: nn.Module, *, always: bool) -> Iterator[None]:
    """Makes batch norm use its running statistics, always or if it has one value per channel."""
    with ExitStack() as undo:

        def switch_to_eval(module: nn.Module, inputs: tuple[Any, ...]) -> None:
            if always or inputs[0].numel() == inputs[0].shape[1]:
                module.eval()

        for module in model.modules():
            # The other ranks wait for this one in a SyncBatchNorm.
            if keeps_statistics(module) and not isinstance(module, nn.SyncBatchNorm):
                undo.callback(module.train, module.training)
                undo.enter_context(module.register_forward_pre_hook(switch_to_eval))
        yield
