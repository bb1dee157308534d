"""Small readings of a step's batches and of the state after it, by which a resume is checked.

A reading has a checksum, which tells whether two runs differ, and two sums, which tell by how much.
It takes a sample of a few arrays, so its cost does not grow with the model.
"""

import zlib
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import data

from tracker._shared.digests import Digest, is_readable, local_part, sample_of
from tracker._state import values
from tracker._state.objects import parameters_of
from tracker._state.settings import settings_of

#: A checksum, the sum of the numbers' sizes, and their sum with alternating signs.
Reading = tuple[int, float, float]
_MOST_ARRAYS, _MOST_NUMBERS = 8, 64


def of_exact(digest: Digest) -> Reading:
    """This is for values that no rounding can change, so it has no sums."""
    return int(digest.hex(4), 16), 0.0, 0.0


def of_generators() -> dict[str, Reading]:
    return {f"the {k} generator": of_exact(each) for k, each in Digest.of_generators().items()}


def of_arrays(arrays: Sequence[Any]) -> Reading:
    spread = [*arrays[:: 1 + len(arrays) // _MOST_ARRAYS], *arrays[-1:]]
    samples = [sample for each in spread if (sample := _sample(each)) is not None]
    on_host = [each.float().cpu().numpy() if isinstance(each, Tensor) else each for each in samples]
    with np.errstate(all="ignore"):
        numbers = np.concatenate([np.zeros(0), *on_host])
        finite = np.nan_to_num(numbers, posinf=0.0, neginf=0.0)
        signed = float(finite[::2].sum() - finite[1::2].sum())
        return zlib.crc32(numbers.tobytes()), float(np.abs(finite).sum()), signed


def _sample(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return sample_of(array, _MOST_NUMBERS) if array.dtype.kind in "biuf" else None
    if not isinstance(array, Tensor) or nn.parameter.is_lazy(array):
        return None
    if not is_readable(array := local_part(array)) or not array.numel():
        return None
    return sample_of(array, _MOST_NUMBERS).real


def of_weights(objects: Mapping[str, Any]) -> dict[str, Reading]:
    found = {}
    for name, item in objects.items():
        with suppress(Exception):  # an odd object goes unchecked, and must not end the run
            modules = values.instances_in(item, nn.Module)
            parameters = [each for module in modules for each in module.parameters()]
            if trained := _trained(parameters):
                found[f"the weights of {name!r}"] = of_arrays(trained)
            if len(trained) < len(parameters):
                frozen = [each for each in parameters if not each.requires_grad]
                found[f"the frozen weights of {name!r}"] = of_arrays(frozen)
    return found


def _trained(parameters: list[Any]) -> list[Any]:
    """A sample of all of a fine-tune's parameters would have only frozen ones."""
    return [each for each in parameters if each.requires_grad] or parameters


def of_other_state(objects: Mapping[str, Any], applied: Container[int]) -> dict[str, Reading]:
    """``applied`` has the ids of the parameters whose gradients no longer matter."""
    found = {}
    for name, item in objects.items():
        with suppress(Exception):
            modules, optimizers = (values.instances_in(item, k) for k in (nn.Module, Optimizer))
            buffers = [each for module in modules for each in module.buffers()]
            if arrays := [*buffers, *islice(_arrays_in(item), 100)]:
                found[f"the state of {name!r}"] = of_arrays(arrays)
            if optimizers:
                found |= _of_optimizers(name, optimizers, applied)
    return found


def _arrays_in(item: Any) -> Iterator[Any]:
    """A loader is left out, since its workers fetch ahead by as much as they have time for."""
    closed = (nn.Module, Optimizer, data.DataLoader, data.Dataset)
    roots = {"": [vars(item) if values.hides_state(item) and hasattr(item, "__dict__") else item]}
    parts = islice(values.walk(roots, lambda part: isinstance(part, closed)), 500)
    return (part for _, _, part in parts if isinstance(part, Tensor | np.ndarray))


def _of_optimizers(name: str, optimizers: list[Any], applied: Container[int]) -> dict[str, Reading]:
    owned = [
        (each, parameter) for each in optimizers for parameter in _trained(parameters_of(each))
    ]
    arrays = []
    for optimizer, parameter in owned[:: 1 + len(owned) // 3]:
        moments = optimizer.state.get(parameter) or {}
        arrays += [parameter, *(moments[key] for key in sorted(moments) if key != "step")]
    pending = [p.grad for _, p in owned if p.grad is not None and id(p) not in applied]
    rates = [settings_of(group).get("lr") for each in optimizers for group in each.param_groups]
    found = {
        f"the weights or moments in {name!r}": of_arrays(arrays),
        f"the rate of {name!r}": of_exact(Digest(rates)),
    }
    return found | ({f"the gradients of {name!r}": of_arrays(pending)} if pending else {})


def combined(by_rank: Sequence[Mapping[str, Reading]]) -> dict[str, Reading]:
    found = {}
    for name in dict.fromkeys(name for each in by_rank for name in each):
        checksums, sizes, signed = zip(
            *(each[name] for each in by_rank if name in each), strict=True
        )
        found[name] = zlib.crc32(repr(checksums).encode()), sum(sizes), sum(signed)
    return found
