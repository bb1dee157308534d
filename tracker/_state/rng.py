"""The random state of a process."""

import random
from collections.abc import Mapping
from typing import Any

from tracker._shared.foreign import loaded

#: The state of each global generator, by library.
RandomState = Mapping[str, Any]


def capture() -> RandomState:
    """Returns the state of Python's, NumPy's and torch's global generators, importing nothing."""
    state: dict[str, Any] = {"python": random.getstate()}
    if numpy := loaded("numpy"):
        state["numpy"] = numpy.random.get_state(legacy=False)
    if torch := loaded("torch"):
        state["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state_all()
            state["cuda_in_use"] = _device_in_use(torch)
        elif torch.backends.mps.is_available():
            state["mps"] = torch.mps.get_rng_state()
    return state


def _device_in_use(torch: Any) -> int:
    """It is the one that holds the most memory, since a script need not make it the current one."""
    devices = [torch.cuda.current_device(), *range(torch.cuda.device_count())]
    return int(max(devices, key=torch.cuda.memory_reserved)) if len(devices) > 2 else 0


def restore(state: RandomState) -> None:
    import numpy
    import torch

    random.setstate(state["python"])
    if "numpy" in state:
        numpy.random.set_state(state["numpy"])
    if "torch" in state:
        torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
        if "cuda_in_use" in state:  # the run may have moved to a device with another index
            torch.cuda.set_rng_state(state["cuda"][state["cuda_in_use"]], _device_in_use(torch))
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])
