"""A Transformers callback: ``Trainer(..., callbacks=[TrackerCallback("runs/bert")])``."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, cast

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from tracker import Run
from tracker._shared.resume_policy import ResumeOption
from tracker.events import Horizon, Mode, Score
from tracker_integrations._adapters.other_ranks import join_rank_zero
from tracker_integrations._adapters.session import rank
from tracker_integrations._run_proxy import RunProxy, SilentRun
from tracker_integrations._trainer_run import ATTEMPT, TrainerRun, is_taken

__all__ = ["TrackerCallback"]

_PHASES = {"train": "train", "eval": "valid", "test": "test"}
_PREFIXED = re.compile(rf"({'|'.join(_PHASES)})_(.+)", re.DOTALL)
#: The trainer counts these from the call of ``train``, so after a resume they are not the run's.
_PER_ATTEMPT = re.compile(r"train_(loss|runtime|\w+_per_second|mem_\w+)")
#: They describe a launch, not the experiment. Saving a model fills in the last three.
_PER_LAUNCH = {
    *("output_dir", "logging_dir", "run_name", "resume_from_checkpoint", "local_rank"),
    *("disable_tqdm", "transformers_version", "architectures", "dtype", "torch_dtype"),
}


class TrackerCallback(TrainerCallback):
    """Records ``train``, ``evaluate`` and ``predict`` as one run in ``dir``.

    Args:
        config: Recorded beside the training arguments and the model's config.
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
        self._run = TrainerRun(dir, config, plugins, resume, secret_keys)
        self._dir = self._run.dir
        self._first_step = 0
        #: The trainer's own state, which it keeps up to date while it trains.
        self._state: TrainerState | None = None

    @property
    def run(self) -> Run:
        """The run, for samples, images, tags and the rest. On other ranks every call does nothing."""
        writes = self._state.is_world_process_zero if self._state else rank() == 0
        return cast(Run, RunProxy(self._run, self._position) if writes else SilentRun())

    def _position(self) -> tuple[int | None, bool]:
        return self._state.global_step if self._state and self._run.training else None, False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._state = state
        if not state.is_world_process_zero:
            join_rank_zero(with_output=False)
            return
        self._run.dir = self._dir
        if state.is_hyper_param_search:
            folders = (self._dir / f"trial-{number}" for number in itertools.count(1))
            self._run.dir = next(folder for folder in folders if not is_taken(folder))
        self._first_step = state.global_step
        self._run.hyperparameters = _hyperparameters(args, state, kwargs.get("model"))
        # The trainer saves this mapping. Under the class's name it would try to rebuild the callback.
        saved: Any = state.stateful_callbacks
        run = self._run.begin_training(state.global_step, kwargs.get("model"), saved.get("tracker"))
        saved["tracker"] = self._run.origin
        run.emit(Horizon(last_step=state.max_steps))
        if args.metric_for_best_model:
            run.set_goal(*_goal(args))

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        saved = re.search(r"checkpoint-(\d+)$", folder := state.best_model_checkpoint or "")
        if not saved or state.best_metric is None or not args.metric_for_best_model:
            return
        # The best score may be from an evaluation at which nothing was saved.
        if getattr(state, "best_global_step", None) in (None, step := int(saved[1])):
            name, mode = _goal(args)
            self._run.note_best(folder, Score(name=name, mode=mode, value=state.best_metric), step)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        logs = kwargs.get("logs") or {}
        closing = "total_flos" in logs
        if closing or "loss" in logs:  # else `train_` is an evaluation's own prefix
            logs = {_attempt_name(str(key)): value for key, value in logs.items()}
        # Resumed from its last step, a trainer does nothing and reports a mean loss of 0.
        if not closing or state.global_step > self._first_step:
            self._log(args, state, kwargs.get("model"), logs)
        if self._run.must_stop(args.world_size):
            control.should_training_stop = True

    def on_predict(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: Mapping[str, Any],
        **kwargs: Any,
    ) -> None:
        self._log(args, state, kwargs.get("model"), metrics)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._run.end()

    def _log(
        self, args: TrainingArguments, state: TrainerState, model: object, logs: Mapping[str, Any]
    ) -> None:
        if state.is_world_process_zero:
            if not self._run.hyperparameters:
                self._run.hyperparameters = _hyperparameters(args, state, model)
            self._run.log({_metric_name(str(k)): v for k, v in logs.items()}, state.global_step)


def _goal(args: TrainingArguments) -> tuple[str, Mode]:
    name = _metric_name(f"eval_{str(args.metric_for_best_model).removeprefix('eval_')}")
    return name, "max" if args.greater_is_better else "min"


def _attempt_name(key: str) -> str:
    match = _PER_ATTEMPT.fullmatch(key)
    return ATTEMPT + match[1] if match else key


def _metric_name(key: str) -> str:
    """Turns ``eval_loss`` into ``valid/loss``, which is what any other run calls it."""
    match = _PREFIXED.fullmatch(key)
    return f"{_PHASES[match[1]]}/{match[2]}" if match else key


def _hyperparameters(args: TrainingArguments, state: TrainerState, model: object) -> dict[str, Any]:
    values = _settings(args) | {"model": _settings(getattr(model, "config", None))}
    return values | ({"trial": state.trial_params} if state.trial_params else {})


def _settings(holder: Any) -> dict[str, Any]:
    values = holder.to_dict() if hasattr(holder, "to_dict") else {}
    return {key: value for key, value in values.items() if key not in _PER_LAUNCH}
