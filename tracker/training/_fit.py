"""``fit``: the built-in loop, on one device or on every rank of a ``torchrun`` job."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from math import inf
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, IterableDataset

from tracker import Run, plugin
from tracker.errors import UsageError
from tracker.training._average import MovingAverage
from tracker.training._blocks import frozen, train_mode
from tracker.training._data import MicroBatch
from tracker.training._devices import choose_device, seed_all, to_device
from tracker.training._distributed import gathered, join_group, share_buffers
from tracker.training._evaluation import evaluate, set_goal
from tracker.training._loaders import Batches, check_all_labels, check_data
from tracker.training._optimizers import keep_settings
from tracker.training._recipe import Recipe
from tracker.training._schedule import check_warmup, check_without_epochs, multiplier
from tracker.training._sharding import check_sharding, is_sharded, shard, share_weights
from tracker.training._snapshot import best_weights, restoring
from tracker.training._task import class_count
from tracker.training._tracing import Trace, test_drive
from tracker.training._transfer import carry_curve, load_weights
from tracker.training._unused import warn_of_unused
from tracker.training._update import Update

#: For each open run, the recipe of each call so far.
_calls: WeakKeyDictionary[Run, list[Recipe]] = WeakKeyDictionary()


def fit(
    run: Run,
    model: nn.Module,
    train: Any,
    valid: Any = None,
    recipe: Recipe = Recipe(),  # noqa: B008 (it is frozen)
    *,
    test: Any = None,
    optimizer: Optimizer | None = None,
    scheduler: LRScheduler | None = None,
) -> None:
    """Trains ``model`` on a dataset, a stream or a ``DataLoader``, from wherever the run left off.

    Afterwards the model is on the device, in eval mode, with its last weights; ``run.load_best()``
    gives it the best ones.

    Args:
        valid: Scored as often as the recipe says, and after the last step.
        test: Scored once at the end, with the best checkpoint's weights if there is one.
        optimizer: Your own, in place of the recipe's.
        scheduler: Your own for that optimizer, in place of the recipe's schedule.
    """
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    _check(run, model, recipe, optimizer, scheduler)
    given = {"train": train, "valid": valid, "test": test}
    given = {name: each for name, each in given.items() if each is not None or name == "train"}
    for name, each in given.items():
        check_data(name, each)
    given |= _further_evaluations(given, recipe)
    data = {k: Batches(each, recipe, run.rank, run.world_size) for k, each in given.items()}
    data["train"].check_updates()
    if data["train"].updates is None:
        check_without_epochs(recipe)
    if run.rank == 0:
        check_warmup(
            recipe, *((recipe.steps, "steps") if recipe.steps else (recipe.epochs, "epochs"))
        )
        only_loaders = all(isinstance(each, DataLoader) for each in given.values())
        warn_of_unused(recipe, optimizer, scheduler, only_loaders=only_loaders)

    with frozen(model, recipe.freeze), ExitStack() as afterwards:
        if optimizer is not None and scheduler is None and not callable(recipe.schedule):
            afterwards.enter_context(keep_settings(optimizer))
        training = _Training(run, model, data, recipe, optimizer, scheduler)
        training.loop()
        # A checkpoint from beyond the last epoch is a later call's: this one was scored before it.
        if test is not None and run.epoch <= max(recipe.epochs, training.first_epoch - 1):
            training.test()
    model.zero_grad()
    model.eval()


def _further_evaluations(given: Mapping[str, Any], recipe: Recipe) -> dict[str, Any]:
    """Returns the data of the passes that the recipe adds, by phase."""
    further = {}
    if recipe.evaluate_train:
        train = further["train_eval"] = given["train"]
        if isinstance(train.dataset if isinstance(train, DataLoader) else train, IterableDataset):
            raise UsageError(
                "evaluate_train would disturb a stream that is being read; leave it out"
            )
    if recipe.test_every_epochs:
        if "test" not in given:
            raise UsageError("test_every_epochs needs test data; give some, or leave it out")
        further["periodic_test"] = given["test"]
    return further


def check_arguments(run: object, model: object, recipe: object) -> None:
    for name, given, kind, advice in (
        ("run", run, Run, "what tracker.start returns"),
        ("model", model, nn.Module, "a torch.nn.Module"),
        ("recipe", recipe, Recipe, "Recipe(...)"),
    ):
        if not isinstance(given, kind):
            raise UsageError(f"{name} is a {type(given).__name__}; give {advice}")


def _check(
    run: Run, model: nn.Module, recipe: Recipe, optimizer: object, scheduler: object
) -> None:
    check_arguments(run, model, recipe)
    needs_shapes = run.world_size > 1 or recipe.ema or recipe.test_drive or recipe.freeze
    if needs_shapes and any(map(nn.parameter.is_lazy, model.parameters())):
        raise UsageError("the model has lazy layers with no shape yet; call it on a batch first")
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise UsageError(
            f"optimizer is {optimizer!r}; give a torch optimizer, or set it in the recipe"
        )
    if scheduler is not None:
        if optimizer is None or getattr(scheduler, "optimizer", optimizer) is not optimizer:
            raise UsageError(
                "scheduler needs the optimizer it was made for; give that as optimizer"
            )
        if recipe.schedule != "constant" or recipe.warmup_epochs or recipe.warmup_steps:
            raise UsageError("both scheduler and the recipe set the learning rate; leave one out")
    if earlier := _calls.get(run):
        _check_later_call(earlier[-1], recipe)
    if run.world_size > 1:
        check_sharding(model, recipe, own_optimizer=optimizer is not None)


def _check_later_call(earlier: Recipe, recipe: Recipe) -> None:
    for name in ("steps", "shard"):
        if getattr(earlier, name) or getattr(recipe, name):
            raise UsageError(
                f"a run with {name} takes only one fit; start another run for the next stage, with "
                "Recipe(transfer=...)"
            )
    if recipe.epochs <= earlier.epochs:
        raise UsageError(
            f"an earlier fit took this run to epoch {earlier.epochs}, and epochs counts from the "
            f"run's start; for {recipe.epochs} more, give epochs={earlier.epochs + recipe.epochs}"
        )


@dataclass
class _Position:
    """Counts the batches of the pass that has had the latest one. Checkpoints hold it.

    It is an iterator, so whatever puts the weights back and leaves the data alone leaves it too.
    """

    epoch: int = 0
    batches: int = 0
    restored: bool = False

    def __next__(self) -> int:
        self.batches += 1
        return self.batches - 1

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "batches": self.batches}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.epoch, self.batches, self.restored = state["epoch"], state["batches"], True


class _Training:
    """Owns one call of ``fit``: its device, update, moving average and position in the epoch."""

    def __init__(
        self,
        run: Run,
        model: nn.Module,
        data: Mapping[str, Batches],
        recipe: Recipe,
        optimizer: Optimizer | None,
        scheduler: LRScheduler | None,
    ) -> None:
        self._run, self._model, self._recipe = run, model, recipe
        self._data, self._batches = data, data["train"]
        self._device = device = choose_device(recipe, model, run.world_size)
        calls = _calls.setdefault(run, [])
        run.update_config({f"recipe_{len(calls) + 1}" if calls else "recipe": recipe})
        set_goal(run, recipe)
        if run.world_size > 1:
            join_group(device)

        self._position = _Position()
        sharding = recipe.shard and run.world_size > 1 and not is_sharded(model)
        if not sharding:
            run.attach(model=model.to(device))
        run.attach(fit_position=self._position)
        resuming = self._position.restored
        self.first_epoch = recipe.transfer.start_epoch if recipe.transfer else 1
        self._first_step = None if resuming else self._transfer()
        if sharding:
            if not resuming:
                share_weights(model, device)
            self._average = MovingAverage(model, recipe.ema) if recipe.ema else None
            for each in (model, self._average.model) if self._average else (model,):
                shard(each, device)
            run.attach(model=model)

        self._update = update = Update(
            model,
            recipe,
            device,
            world_size=run.world_size,
            optimizer=optimizer,
            scheduler=scheduler,
        )
        if optimizer is None and update.scheduler is None:
            keep_settings(update.optimizer)
        if not sharding:  # only now does every rank have rank 0's weights
            self._average = MovingAverage(model, recipe.ema) if recipe.ema else None
        parts = {
            "optimizer": update.optimizer,
            "scheduler": update.scheduler,
            "scaler": update.scaler,
            "ema": self._average,
        }
        run.attach(**{name: part for name, part in parts.items() if part is not None})

        if recipe.test_drive and not resuming:
            self._test_drive()
        first, last = recipe.trace_steps or (0, 0)
        self._trace = Trace(run, f"steps-{first}-{last}", first, last)
        self._unchecked = recipe.step is None
        calls.append(recipe)
        seed_all(recipe.seed, run.rank, len(calls))  # a resume puts the saved state in its place

    def loop(self) -> None:
        try:
            if steps := self._recipe.steps:
                self._loop_by_steps(steps)
            else:
                self._loop_by_epochs()
            self._trace.keep()
        finally:
            self._trace.stop()
        if self._run.world_size > 1:
            share_buffers(self._model)

    def _loop_by_epochs(self) -> None:
        run, recipe, position = self._run, self._recipe, self._position
        for epoch in run.epochs(recipe.epochs, first=self.first_epoch, first_step=self._first_step):
            self._pass(epoch)
            if self._valid_due(epoch):
                self._validate()
            if recipe.test_every_epochs and epoch % recipe.test_every_epochs == 0:
                self._evaluate("periodic_test")
            self._update.advance_scheduler("epoch")
        if recipe.epochs and not (position.epoch or position.restored) and run.rank == 0:
            plugin.warn(f"fit trained nothing: the run had stopped, at epoch {run.epoch}")

    def _loop_by_steps(self, steps: int) -> None:
        """This uses no epochs, so that a run that is made longer goes on within the same pass."""
        run, every = self._run, self._recipe.valid_every_steps
        for number in count(1):
            self._pass(number)
            # After a resume, the passes before the saved one are empty.
            if number >= self._position.epoch and (run.step >= steps or run.stopped):
                break
            self._update.advance_scheduler("epoch")
        if not every or run.step % every:
            self._validate()

    def _pass(self, epoch: int) -> None:
        run, recipe, batches, position = self._run, self._recipe, self._batches, self._position
        trace, tracing, every = self._trace, bool(recipe.trace_steps), recipe.valid_every_steps
        train_mode(self._model, recipe.freeze)
        data = batches.training(epoch)
        for batch in run.steps(data, accumulate=batches.accumulate, until=recipe.steps):
            if tracing:
                trace.before(run.step)
            if position.epoch != epoch:
                position.epoch, position.batches = epoch, 0
            micro_batch = batches.micro_batch(next(position), batch)
            # The data has run out in mid-update, or a resume has changed how batches are cut.
            if micro_batch.last != run.update_due:
                micro_batch = micro_batch._replace(last=run.update_due)
            result = self._update.backward(to_device(batch, self._device), micro_batch)
            if self._unchecked:
                self._check_classes(batch, result.output)
            if not micro_batch.last:
                continue
            values, n = self._apply(epoch, micro_batch)
            run.log(values, n=n)
            if tracing:
                trace.after(run.step)
            if every and run.step % every == 0:
                self._validate()
        if position.epoch < epoch and not run.stopped and run.step < (recipe.steps or inf):
            raise _no_batch(epoch)

    def _check_classes(self, batch: Any, logits: Tensor) -> None:
        """Checks the labels before the first update, once the model's output shows their range."""
        self._unchecked = False
        check_all_labels(logits.shape, batch, **self._data)
        if "classes" not in self._run.config:
            self._run.update_config({"classes": class_count(logits)})

    def _apply(self, epoch: int, micro_batch: MicroBatch) -> tuple[dict[str, Any], Any]:
        recipe, per_epoch = self._recipe, self._batches.updates
        if per_epoch and not recipe.steps:
            update = (epoch - 1) * per_epoch + micro_batch.update
        else:
            update = max(0, self._run.step - 1)
        means = self._update.apply(multiplier(recipe, update, per_epoch or 1, recipe.epochs))
        if self._average:
            self._average.update()
        return means

    def _valid_due(self, epoch: int) -> bool:
        recipe = self._recipe
        if recipe.valid_every_steps:
            return epoch == recipe.epochs and self._run.step % recipe.valid_every_steps != 0
        return epoch == recipe.epochs or epoch % recipe.valid_every_epochs == 0

    def _evaluate(self, phase: str) -> dict[str, float]:
        average = self._average if self._recipe.evaluate_ema else None
        model = average.model if average else self._model
        return evaluate(self._run, model, self._data[phase], self._recipe, self._device, phase)

    def _validate(self) -> None:
        if "train_eval" in self._data:
            self._evaluate("train_eval")
        if "valid" in self._data:
            self._update.report_score(self._evaluate("valid").get(self._run.goal.name))
        if self._data.keys() & {"train_eval", "valid"}:
            train_mode(self._model, self._recipe.freeze)

    def test(self) -> None:
        with best_weights(self._run):
            self._evaluate("test")

    def _transfer(self) -> int | None:
        """Loads the recipe's weights. Returns the first step, if training starts at a later epoch."""
        run, transfer = self._run, self._recipe.transfer
        if transfer is None:
            return None
        done = (transfer.start_epoch - 1) * (self._batches.updates or 0)
        if run.rank == 0:  # other nodes may not have the source, and rank 0 hands the weights on
            load_weights(run, self._model, transfer)
            done = carry_curve(run, transfer) if transfer.carry_curve else done
        return gathered(done, run.world_size)[0] + 1

    def _test_drive(self) -> None:
        batches = self._batches

        def endless() -> Iterator[tuple[int, Any]]:
            for epoch in count(1):
                index = -1
                for index, batch in enumerate(batches.training(epoch)):
                    yield index, batch
                if index < 0:
                    raise _no_batch(epoch)

        def take_step() -> None:
            for index, batch in stream:
                micro_batch = batches.micro_batch(index, batch)
                self._update.backward(to_device(batch, self._device), micro_batch)
                if micro_batch.last:
                    self._apply(self.first_epoch, micro_batch)
                    return

        stream = endless()
        train_mode(self._model, self._recipe.freeze)
        with restoring(self._run.attached.values()):
            test_drive(self._run, take_step, self._recipe.test_drive, self._device)


def _no_batch(number: int) -> UsageError:
    cure = "check where it is read from" if number == 1 else "have its __iter__ begin again"
    return UsageError(f"train gave no batch in pass {number}; {cure}")
