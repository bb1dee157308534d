"""An exponential moving average of a model's weights."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tracker._shared.models import unwrap
from tracker.training._sharding import local


class MovingAverage:
    """Owns the averaged copy of a model. Its state has the model's keys, so it loads into the model.

    ``swa_utils.AveragedModel`` would prefix the keys, and reads from the device at each update.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._source = unwrap(model)
        self._decay = decay
        self.model = copy.deepcopy(self._source).requires_grad_(False).eval()

    @torch.no_grad()
    def update(self) -> None:
        means: list[Tensor] = local(self.model.parameters())
        latest: list[Tensor] = local(self._source.parameters())
        for (name, mean), buffer in zip(
            self.model.named_buffers(), self._source.buffers(), strict=True
        ):
            if name.endswith(("running_mean", "running_var")):
                means.append(mean)
                latest.append(buffer)
            else:  # counters and masks have no average: one of -inf would be NaN
                mean.copy_(buffer)
        torch._foreach_lerp_(means, latest, 1 - self._decay)

    def state_dict(self) -> dict[str, Any]:
        return self.model.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict(state)
