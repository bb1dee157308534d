"""Looking at a model through DDP, ``DataParallel`` and ``torch.compile`` wrappers."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from tracker._shared.foreign import loaded
from tracker.events import Parameters

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_COMPILED = "_orig_mod"


def layers_of_wrapping(model: nn.Module) -> Iterator[nn.Module]:
    """Yields the model and then what each wrapper holds, from the outside in."""
    yield model
    if isinstance(model, _PARALLEL):
        yield from layers_of_wrapping(model.module)
    elif (inner := model._modules.get(_COMPILED)) is not None:
        yield from layers_of_wrapping(inner)


def unwrap(model: nn.Module) -> nn.Module:
    """Returns the model inside all of its wrappers."""
    return list(layers_of_wrapping(model))[-1]


def without_compile_prefix(key: str) -> str:
    """Returns a state dict's key as it would be if no part of the model were compiled."""
    return key.replace(f"{_COMPILED}.", "")


def plain_keys(model: nn.Module, keys: Iterable[str]) -> list[str]:
    """Returns the keys of the model's state as they would be with no wrapper at any depth."""
    wrapped = [name for name, module in model.named_modules() if isinstance(module, _PARALLEL)]
    plain = list(keys)
    for name in sorted(wrapped, key=len, reverse=True):
        outer = f"{name}." if name else ""
        inner = f"{outer}module."
        plain = [outer + key[len(inner) :] if key.startswith(inner) else key for key in plain]
    return [without_compile_prefix(key) for key in plain]


def is_dtensor(value: object) -> bool:
    """Tells a sharded tensor without importing its class, which takes a second."""
    module = loaded("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


#: For each dimension, where a shard begins and its size. It is empty for a whole tensor.
Region = tuple[tuple[int, int], ...]


def region_of(tensor: Any) -> Region:
    """Returns the part of a tensor that this rank holds."""
    if not is_dtensor(tensor):
        return ()
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(zip(chunk.offsets, chunk.sizes, strict=True))


def part_in(whole: Any, region: Region) -> Any:
    return whole[tuple(slice(first, first + size) for first, size in region)]


def count_parameters(models: Iterable[nn.Module]) -> Parameters:
    """Counts a shared parameter once, and leaves out lazy ones, which have no size yet."""
    distinct = {
        id(parameter): parameter
        for model in models
        for parameter in model.parameters()
        if not nn.parameter.is_lazy(parameter)
    }.values()
    trainable = sum(parameter.numel() for parameter in distinct if parameter.requires_grad)
    return Parameters(trainable=trainable, total=sum(parameter.numel() for parameter in distinct))


def block_of(key: str, modules: Mapping[str, nn.Module], depth: int) -> str:
    """Names the module ``depth`` levels down that holds a tensor. A list of layers is not a level."""
    parts, end = key.split("."), 0
    for _ in range(depth):
        end += 1
        while isinstance(modules.get(".".join(parts[:end])), nn.ModuleList | nn.ModuleDict):
            end += 1
    return ".".join(parts[: min(end, max(1, len(parts) - 1))])


def tensors_in(value: object) -> Iterator[Tensor]:
    """Yields the tensors in a batch, an output or a state."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
