"""The learning rate of each round. A round is one step and one epoch of the schedule."""

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from tracker.errors import UsageError
from tracker.training._recipe import Recipe
from tracker.training._schedule import batch_scale, check_warmup, multiplier


class LearningRate:
    """Owns the server's learning rate, and the user's scheduler if there is one."""

    def __init__(self, model: nn.Module, recipe: Recipe, rounds: int) -> None:
        if recipe.steps or recipe.warmup_steps:
            raise UsageError(
                "a federated run counts rounds; give rounds and warmup_epochs in place of steps "
                "and warmup_steps"
            )
        check_warmup(recipe, rounds, "rounds")
        self._recipe, self._rounds = recipe, rounds
        self._base = recipe.lr * batch_scale(recipe)
        #: It trains nothing. Clients' optimizers last one round, so this one carries the rate, for
        #: the user's scheduler to set and for plugins to read.
        self.optimizer = torch.optim.SGD(model.parameters(), lr=self._base)
        self.scheduler: LRScheduler | None = None
        if callable(recipe.schedule):
            self.scheduler = recipe.schedule(self.optimizer)

    def multiplier(self, number: int) -> float:
        group = self.optimizer.param_groups[0]
        if self.scheduler is not None:
            return float(group["lr"]) / self._base if self._base else 0.0
        value = multiplier(self._recipe, number - 1, 1, self._rounds)
        group["lr"] = self._base * value
        return value

    def advance(self, score: float | None) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            if score is not None:
                self.scheduler.step(score)
        elif self.scheduler is not None:
            self.optimizer.zero_grad()
            self.optimizer.step()  # or torch warns that the scheduler is ahead of it
            self.scheduler.step()
