"""Aggregation rules, which turn the clients' updates into the next global weights."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from tracker.errors import UsageError

#: Called with the global weights and a stream of (trained weights, weight in the mean), never empty.
Rule = Callable[
    [Mapping[str, Tensor], Iterable[tuple[Mapping[str, Tensor], float]]], Mapping[str, Tensor]
]


def weighted_mean(
    current: Mapping[str, Tensor], updates: Iterable[tuple[Mapping[str, Tensor], float]]
) -> dict[str, Tensor]:
    """FedAvg, summed in float64 as the updates arrive. If the weights sum to 0, nothing changes."""
    sums = {name: torch.zeros(each.shape, dtype=torch.float64) for name, each in current.items()}
    total = 0.0
    for update, weight in updates:
        for name, each in sums.items():
            each.add_(update[name], alpha=weight)
        total += weight
        del update  # or it would live on while the next client trains
    if total == 0:
        return dict(current)
    return {name: each.div_(total) for name, each in sums.items()}


def check_rule(rule: object, secure: bool) -> None:
    if rule is None or rule is weighted_mean:
        return
    if not callable(rule) or isinstance(rule, type):
        raise UsageError(f"aggregate is {rule!r:.80}; give a function of (current, updates)")
    if secure and not getattr(rule, "accepts_mean", False):
        # A median of one update would be the mean, with none of the robustness it was chosen for.
        raise UsageError(
            "in secure mode an aggregation rule gets the mean as its only update; "
            "if that suits it, set its attribute accepts_mean to True, or else turn secure off"
        )
