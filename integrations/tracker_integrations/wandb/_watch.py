"""``wandb.watch``: histograms of a model's gradients and parameters."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any


def watch(
    model: Any, prefix: str, kinds: set[str], every: int, record: Callable[[str, Any], None]
) -> Iterator[Any]:
    """Yields the handles of its hooks. They are on tensors, so the model can still be pickled."""
    from torch.utils.hooks import unserializable_hook

    def hook_for(name: str, parameter: Any) -> Callable[[Any], None]:
        calls = itertools.count(1)

        def hook(gradient: Any) -> None:
            if next(calls) % every == 0:
                for kind, values in (("gradients", gradient), ("parameters", parameter)):
                    if kind in kinds and values is not None:
                        record(f"{kind}/{prefix}{name}", values.detach())

        return unserializable_hook(hook)  # type: ignore[no-any-return]

    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            yield parameter.register_hook(hook_for(name, parameter))
