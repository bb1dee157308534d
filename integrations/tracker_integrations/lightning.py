"""A Lightning logger: ``Trainer(logger=TrackerLogger("runs/digits"))``."""

from __future__ import annotations

import inspect
import math
import os
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, cast

from lightning.fabric.loggers.logger import rank_zero_experiment
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from torch.multiprocessing.spawn import ProcessRaisedException

import tracker
from tracker._shared.resume_policy import ResumeOption
from tracker._shared.urls import location_of
from tracker.events import Horizon, Score
from tracker_integrations._adapters.other_ranks import join_rank_zero
from tracker_integrations._run_proxy import RunProxy
from tracker_integrations._trainer_run import ATTEMPT, TrainerRun
from tracker_integrations._values import flat_values

__all__ = ["TrackerLogger"]

_OWN_AXIS = "tracker_own_step_axis"
_ORIGIN = "tracker_origin"
_ONCE_AN_EPOCH = ("on_train_start", "on_train_epoch_start", "on_train_epoch_end")


class TrackerLogger(Logger):
    """Records ``fit``, ``validate`` and ``test`` as one run in ``dir``.

    Args:
        config: Recorded beside the model's hyperparameters.
        plugins: As in ``tracker.start``. None means its defaults, without console and checkpoint.
        resume: ``"auto"`` refuses a changed config, and to train from the beginning over a finished
            run. True allows both. False refuses any earlier training.
        secret_keys: More config keys whose text is masked.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str],
        *,
        config: Mapping[str, Any] | None = None,
        plugins: Iterable[object] | None = None,
        resume: ResumeOption = "auto",
        secret_keys: Iterable[str] = (),
    ) -> None:
        super().__init__()
        self._run = TrainerRun(dir, config, plugins, resume, secret_keys)
        self._stage: _Stage | None = None

    # Lightning puts its checkpoints in save_dir/name/version, and its CLI a config.yaml in save_dir.

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        # Lightning writes to a URL by itself, and can then resume from there on any machine.
        return location_of(self._run.dir / "lightning")

    @property
    def log_dir(self) -> str:
        return self.save_dir

    @property
    def experiment(self) -> tracker.Run:
        """The run, for images, text, tags and the rest. On other ranks every call does nothing."""
        join_rank_zero(with_output=False)
        return cast(tracker.Run, self._experiment())

    @rank_zero_experiment
    def _experiment(self) -> tracker.Run:
        # Lightning reads this as it sets up each stage. It never tells a logger which stage that
        # is, or where a resume begins, so a callback is added here to find out.
        if self._stage is None and (trainer := _calling_trainer(self)):
            self._stage = _Stage(self._run, trainer)
            trainer.callbacks.insert(0, self._stage)  # type: ignore[attr-defined]
        return cast(tracker.Run, RunProxy(self._run, self._position))

    def _position(self) -> tuple[int | None, bool]:
        return (self._stage.step, self._stage.evaluating) if self._stage else (None, False)

    @rank_zero_only
    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        if self._stage is not None:
            self._stage.note_best(checkpoint_callback)

    @rank_zero_only
    def log_hyperparams(
        self, params: dict[str, Any] | Namespace, *args: Any, **kwargs: Any
    ) -> None:
        values = dict(params if isinstance(params, Mapping) else vars(params))
        self._run.hyperparameters |= values
        if self._run.training or (self._stage is None and self._run.has_trained):
            self._run.update_config(values)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self._stage is None:
            self._run.log(metrics, step)
        else:
            self._stage.log(metrics, step)

    @rank_zero_only
    def finalize(self, status: str) -> None:
        if status == "finished":
            return  # from the SLURM signal handler, in mid-step: the job is being requeued
        stage, self._stage = self._stage, None
        error = None if status == "success" else sys.exception() or RuntimeError(status)
        if stage is not None:
            stage.detach()
        elif isinstance(error, ProcessRaisedException):
            self._run.record_worker_error(error)  # under ddp_spawn, only the parent is told of it
        self._run.end(error)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stage": None}


class _Stage(Callback):
    """Owns the logging state of one ``fit``, ``validate``, ``test`` or ``predict``, on rank 0."""

    def __init__(self, run: TrainerRun, trainer: Trainer) -> None:
        self._run = run
        self._trainer = trainer
        #: Some value was logged against a count that runs ahead of Lightning's, such as samples.
        self._own_axis = False
        self._origin: dict[str, Any] | None = None
        #: The values that were logged for the batches of the evaluation in progress, if any.
        self._batches: dict[str, list[Any]] | None = None
        self._saw_epoch_begin = False
        #: Scores are logged at this step, though Lightning's count moves on before an epoch ends.
        self._last_batch_step = 0
        #: The means that cover only the part of this epoch after a resume.
        self._partial: set[str] = set()

    @property
    def step(self) -> int:
        # This is the step that Lightning gives loggers. `global_step` counts each optimizer's.
        return self._trainer.fit_loop.epoch_loop._batches_that_stepped

    @property
    def evaluating(self) -> bool:
        return self._trainer.state.fn != "fit"

    def detach(self) -> None:
        callbacks = self._trainer.callbacks  # type: ignore[attr-defined]
        callbacks[:] = [each for each in callbacks if each is not self]

    def log(self, metrics: Mapping[str, Any], step: int | None) -> None:
        if self._batches is not None:
            for name, value in flat_values(metrics):
                self._batches[name].append(value)
            return
        step = self.step if step is None else step
        self._own_axis |= step > self.step + 1
        metrics = {ATTEMPT + k if k in self._partial else k: v for k, v in metrics.items()}
        self._run.log(metrics, step, keep_open=self.evaluating)
        self._stop_if_asked()

    def note_best(self, saver: Any) -> None:
        # Without a monitor, Lightning calls its latest checkpoint the best.
        if saver == self._trainer.checkpoint_callback and saver.monitor and saver.best_model_path:
            score = Score(name=saver.monitor, mode=saver.mode, value=float(saver.best_model_score))
            self._run.note_best(saver.best_model_path, score, self._last_batch_step)

    def _stop_if_asked(self) -> None:
        if self._run.must_stop(self._trainer.world_size):
            self._trainer.should_stop = True

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._stop_if_asked()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._last_batch_step = self.step
        if batch_idx == 0:
            self._saw_epoch_begin, self._partial = True, set()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._saw_epoch_begin:
            return
        # A checkpoint does not hold the sums behind the means. Only Lightning's private record says
        # which values are means, and a change to that must not end the training.
        with suppress(AttributeError):
            logged = (result.meta for result in trainer.fit_loop._results.values())
            means = (meta for meta in logged if meta.on_epoch and meta.fx not in _ONCE_AN_EPOCH)
            self._partial = {meta.forked_name(on_step=False) for meta in means}

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, pl_module)
        if 0 < (total := trainer.estimated_stepping_batches) < math.inf:
            with self._run.attempt() as run:
                run.emit(Horizon(last_step=int(total) - 1))

    def _begin(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run.training:
            return
        self._last_batch_step = max(self.step - 1, 0)
        run = self._run.begin_training(self.step, pl_module, self._origin, own_axis=self._own_axis)
        checkpointer: Any = trainer.checkpoint_callback
        if getattr(checkpointer, "monitor", None):
            run.set_goal(checkpointer.monitor, checkpointer.mode)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._batches = defaultdict(list)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning numbers these by a count of their own, which a resume sets back to 0.
        batches, self._batches = self._batches or {}, None
        if not trainer.sanity_checking:
            self.log({name: _summary(values) for name, values in batches.items()}, None)

    on_test_start = on_validation_start
    on_test_epoch_end = on_validation_epoch_end

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._run.training:
            checkpoint[_ORIGIN] = self._run.origin
        if self._own_axis:
            checkpoint[_OWN_AXIS] = True

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._own_axis = _OWN_AXIS in checkpoint
        self._origin = checkpoint.get(_ORIGIN)


def _summary(values: list[Any]) -> Any:
    texts = [value for value in values if isinstance(value, str)]
    return "\n".join(texts) if texts else sum(values) / len(values)


def _calling_trainer(logger: Logger) -> Trainer | None:
    """Finds the trainer that is running a stage with this logger, in either Lightning package."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_qualname.startswith("Trainer."):
            trainer: Any = frame.f_locals.get("self")
            if logger in getattr(trainer, "loggers", ()) and trainer.state.status == "running":
                return cast(Trainer, trainer)
    return None
