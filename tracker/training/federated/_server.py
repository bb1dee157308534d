"""The server's loop over rounds. It knows its clients only through a ``Transport``."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np
from torch import Tensor, nn

from tracker import Run
from tracker._shared.models import unwrap
from tracker.errors import ClientError, UsageError
from tracker.events import Costs, RoundEnd
from tracker.training._average import MovingAverage
from tracker.training._blocks import frozen
from tracker.training._devices import choose_device, seed_all
from tracker.training._evaluation import evaluate, set_goal
from tracker.training._loaders import Batches
from tracker.training._recipe import Recipe
from tracker.training._snapshot import best_weights
from tracker.training._tracing import Trace
from tracker.training._transfer import carry_curve, load_weights
from tracker.training._unused import warn_of_unused
from tracker.training.federated import _weights
from tracker.training.federated._costs import sum_costs
from tracker.training.federated._messages import TrainRequest, Transport, Weights
from tracker.training.federated._rate import LearningRate
from tracker.training.federated._round import Round
from tracker.training.federated._rules import Rule, check_rule
from tracker.training.federated._settings import Options

_MOST_NAMED = 3


def serve(
    run: Run,
    model: nn.Module,
    transport: Transport,
    valid: Any,
    recipe: Recipe,
    options: Options,
    *,
    test: Any = None,
    rule: Rule | None = None,
    clock: Callable[[], float] = perf_counter,
) -> None:
    """Runs the rounds, from wherever the run left off."""
    model = unwrap(model)
    check_rule(rule, options.secure)
    if run.world_size > 1:
        raise UsageError("a federated run is one process; start it without torchrun or --nproc")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UsageError("the model has lazy layers; call it on one batch before federating it")
    with frozen(model, recipe.freeze):
        server = _Server(run, model, transport, recipe, options, rule, clock)
        server.loop(valid)
        if test is not None:
            server.test(test)
    model.zero_grad()
    model.eval()


@dataclass
class _TotalCosts:
    """Holds the total costs for checkpoints, and a round that is aggregated but not yet validated."""

    total: Costs = field(default_factory=Costs)
    unvalidated: RoundEnd | None = None
    restored: bool = False

    def state_dict(self) -> dict[str, Any]:
        end = self.unvalidated
        return {"total": self.total.model_dump(), "end": end and end.model_dump(exclude_unset=True)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.total, self.restored = Costs(**state["total"]), True
        self.unvalidated = state["end"] and RoundEnd(**state["end"])


class _Server:
    """Owns the global model's device, learning rate, moving average and total costs."""

    def __init__(
        self,
        run: Run,
        model: nn.Module,
        transport: Transport,
        recipe: Recipe,
        options: Options,
        rule: Rule | None,
        clock: Callable[[], float],
    ) -> None:
        self._run, self._model, self._transport = run, model, transport
        self._recipe, self._options, self._rule, self._clock = recipe, options, rule, clock
        self._rounds = recipe.epochs if options.rounds is None else options.rounds
        self._device = choose_device(recipe, model)
        if not any(each.requires_grad for each in model.parameters()):
            raise UsageError("the model has no parameter to train; freeze less of it")
        set_goal(run, recipe)

        self._costs = _TotalCosts()
        run.attach(model=model.to(self._device), federation=self._costs)
        self._first = recipe.transfer.start_epoch if recipe.transfer else 1
        if recipe.transfer and not self._costs.restored:
            load_weights(run, model, recipe.transfer)
        self._first_step = self._first
        if recipe.transfer and recipe.transfer.carry_curve and not self._costs.restored:
            self._first_step = carry_curve(run, recipe.transfer) + 1
        warn_of_unused(recipe, federated=True)
        self._rate = LearningRate(model, recipe, self._rounds)
        self._average = MovingAverage(model, recipe.ema) if recipe.ema else None
        parts = {
            "optimizer": self._rate.optimizer,
            "scheduler": self._rate.scheduler,
            "ema": self._average,
            "aggregate": rule if hasattr(rule, "state_dict") else None,
        }
        run.attach(**{name: part for name, part in parts.items() if part is not None})

    def loop(self, valid: Any) -> None:
        run, recipe = self._run, self._recipe
        first, last = recipe.trace_steps or (0, 0)
        trace = Trace(run, f"steps-{first}-{last}", first, last)
        every = recipe.valid_every_steps or recipe.valid_every_epochs
        try:
            for number in run.epochs(self._rounds, first=self._first, first_step=self._first_step):
                for _ in run.steps([None]):
                    trace.before(run.step)
                    self._run_round(number)
                    trace.after(run.step)
                began, score = self._clock(), None
                if valid is not None and (number % every == 0 or number == self._rounds):
                    score = self._evaluate(valid, "valid").get(run.goal.name)
                self._rate.advance(score)
                self._end_round(self._clock() - began)
            trace.keep()
        finally:
            trace.stop()

    def _sample_clients(self, number: int) -> list[str]:
        """The draw depends on the seed and the round alone, so a resumed run makes the same one."""
        names, count = self._transport.names, self._options.clients_per_round
        if count is None:
            return list(names)
        generator = np.random.default_rng((self._recipe.seed, number, 2**32 - 1))
        return [
            names[index] for index in sorted(generator.choice(len(names), count, replace=False))
        ]

    def _run_round(self, number: int) -> None:
        run, model, options = self._run, self._model, self._options
        began = self._clock()
        weights = _weights.copy_of(model)
        fixed = _weights.fixed_names(model, self._recipe.freeze)
        request = TrainRequest(round=number, multiplier=self._rate.multiplier(number), fixed=fixed)
        round_ = Round(self._transport, options, request, weights, self._clock)
        ledger = round_.ledger
        ledger.shared_seconds += self._clock() - began
        drawn = self._sample_clients(number)
        try:
            result = round_.run(drawn, self._rule)
        finally:
            _weights.load(model, weights)  # clients in this process have trained in it
        if result is not None:
            loading = self._clock()
            self._load_aggregate(result, round_.current)
            ledger.shared_seconds += self._clock() - loading

        shown = options.client_metrics
        for event in ledger.client_events(not self._transport.remote if shown is None else shown):
            run.emit(event)
        if result is None and options.min_clients:
            raise ClientError(_too_few(number, round_, len(drawn))) from ledger.first_error
        examples = sum(update.examples for update in ledger.updates.values())
        run.log(round_.means, n=examples)
        self._costs.unvalidated = RoundEnd(
            clients=len(ledger.updates),
            failed=len(ledger.failures),
            examples=examples,
            secure=options.secure,
            costs=ledger.costs(self._clock() - began),
            total=self._costs.total,
        )

    def _load_aggregate(self, result: Weights, current: Weights) -> None:
        for name, own in current.items():
            given = result.get(name) if isinstance(result, Mapping) else None
            if not isinstance(given, Tensor) or given.shape != own.shape:
                raise UsageError(
                    f"the aggregation rule gave no {name!r} of shape {list(own.shape)}; "
                    "return a tensor for each of the current weights"
                )
        _weights.load(self._model, {name: result[name].detach() for name in current})
        if self._average:
            self._average.update()

    def _end_round(self, validation_seconds: float) -> None:
        costs_so_far = self._costs
        if end := costs_so_far.unvalidated:
            costs = sum_costs([end.costs, Costs(seconds=validation_seconds)])
            costs_so_far.total, costs_so_far.unvalidated = (
                sum_costs([costs_so_far.total, costs]),
                None,
            )
            self._run.emit(end.model_copy(update={"costs": costs, "total": costs_so_far.total}))

    def _evaluate(self, dataset: Any, phase: str) -> dict[str, float]:
        # Whatever clients in this process drew, the server draws what it would across hosts.
        seed_all(self._recipe.seed, 0, self._run.epoch, 2)
        average = self._average if self._recipe.evaluate_ema else None
        model = average.model if average else self._model
        return evaluate(
            self._run, model, Batches(dataset, self._recipe), self._recipe, self._device, phase
        )

    def test(self, dataset: Any) -> None:
        with best_weights(self._run):
            self._evaluate(dataset, "test")


def _too_few(number: int, round_: Round, drawn: int) -> str:
    failures = round_.ledger.failures
    named = [f"client {name!r}: {each.reason}" for name, each in failures.items()]
    more = f"; and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
    left, other = drawn - len(failures), ""
    if left >= round_.fewest:
        other = f", or lower min_clients to {left}"
    elif left:
        other = f"; secure aggregation never sums fewer than {round_.fewest}"
    return (
        f"too few clients in round {number}: it needs {round_.needed} and {len(failures)} failed "
        f"({'; '.join(named[:_MOST_NAMED])}{more}). Fix them and run again to resume{other}"
    )
