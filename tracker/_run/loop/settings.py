"""The state of attached models that their state dicts leave out.

A script may unfreeze a layer or change a dropout rate at some epoch, and a resume skips that epoch.
Only such changes are saved, so a setting that the script itself now gives another value keeps it.
"""

from collections.abc import Iterator, Mapping
from typing import Any

#: For each attached name, values by the path of a submodule or parameter and the attribute there.
Settings = dict[str, dict[tuple[str, str], Any]]

_SCALARS = (bool, int, float, str)


def settings_of(model: Any) -> dict[tuple[str, str], Any]:
    found = {
        (path, name): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if type(value) in _SCALARS and not name.startswith("_")
    }
    return found | {
        (path, "requires_grad"): p.requires_grad for path, p in model.named_parameters()
    }


def metric_states(model: Any) -> Iterator[tuple[tuple[str, str], Any]]:
    """Yields what torchmetrics objects have accumulated on this rank."""
    for path, module in model.named_modules():
        if _is_metric(module):
            for name in (*module._defaults, "_update_count"):
                yield (path, name), getattr(module, name)


def apply(model: Any, settings: Mapping[tuple[str, str], Any]) -> None:
    modules, parameters = dict(model.named_modules()), dict(model.named_parameters())
    for (path, name), value in settings.items():
        if name == "requires_grad" and path in parameters:
            parameters[path].requires_grad_(value)
        elif (module := modules.get(path)) is not None:
            if _is_metric(module):
                value, module._computed = _moved(value, module.device), None
            setattr(module, name, value)


def _is_metric(module: Any) -> bool:
    return "_defaults" in vars(module) and "_update_count" in vars(module)


def _moved(value: Any, device: Any) -> Any:
    if isinstance(value, list):
        return [_moved(each, device) for each in value]
    return value.to(device) if hasattr(value, "to") else value
