"""Adds up costs. It does not import torch, so that a Flower app without torch can use it."""

from collections import Counter
from collections.abc import Iterable

from tracker.events import Costs


def sum_costs(costs: Iterable[Costs]) -> Costs:
    total: Counter[str] = Counter()
    for each in costs:
        total.update(each.model_dump())
    return Costs.model_validate(dict(total))
