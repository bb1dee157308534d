"""Seeds the global generators, from which augmentation draws, and puts them back afterwards."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_SPARE = np.random.MT19937(0)


def seed_host(*keys: int) -> int:
    """Seeds Python's, NumPy's and torch's CPU generator, and returns torch's seed.

    Other keys give unrelated draws.
    """
    python, numpy, own = np.random.SeedSequence(keys).generate_state(3).tolist()
    random.seed(python)
    np.random.seed(numpy)
    torch.default_generator.manual_seed(own)
    return int(own)


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Whatever the block seeds or draws on the host, the code after it draws as if it had not."""
    python, own = random.getstate(), torch.default_generator.get_state()
    numpy: Any = np.random
    bits, state = numpy.get_bit_generator(), numpy.get_state(legacy=False)
    numpy.set_bit_generator(_SPARE)
    try:
        yield
    finally:
        random.setstate(python)
        torch.default_generator.set_state(own)
        numpy.set_bit_generator(bits)
        if state["has_gauss"]:  # the quick swap loses only this, the second of a pair of normals
            numpy.set_state(state)
