"""What ties a run to its trial: its tags, reports for pruning, and its result."""

import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import optuna
from optuna.trial import TrialState

import tracker
from tracker._shared.text import describe, warn
from tracker._sweep.storage import storage_of
from tracker._sweep.study import Outcome
from tracker.errors import LogError
from tracker.events import Event, Metrics, Mode


def pruner_named(name: str | Sequence[int]) -> optuna.pruners.BasePruner | None:
    """Two numbers stand for W&B's early termination: its first comparison, and its factor."""
    if not isinstance(name, str):
        return optuna.pruners.SuccessiveHalvingPruner(name[0], name[1])
    pruners = {"median": optuna.pruners.MedianPruner, "hyperband": optuna.pruners.HyperbandPruner}
    return pruners[name]() if name in pruners else None


def tags_of(folder: Path, sweep_id: str, number: int) -> dict[str, str]:
    return {"sweep": folder.name, "sweep_id": sweep_id, "trial": str(number)}


class Pruning:
    """A callback that reports the watched metric to the trial. It owns the count of those reports."""

    essential = True

    def __init__(self, trial: optuna.Trial, watch: str) -> None:
        self._trial, self._watch = trial, watch
        self._reports = 0
        self._reachable = True

    def state_dict(self) -> dict[str, int]:
        return {"reports": self._reports}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._reports = state["reports"]

    @tracker.hookimpl
    def on_log(self, run: tracker.Run, event: Metrics, phase: str | None) -> None:
        if phase in (None, "train") and self._watch in event.values:
            self._report(run, event.values[self._watch])

    @tracker.hookimpl
    def on_record(self, run: tracker.Run, event: Event) -> None:
        if isinstance(event, Metrics) and self._watch in event.values:
            self._report(run, event.values[self._watch])

    def _report(self, run: tracker.Run, value: float) -> None:
        """Evaluations are counted, not steps, so that trials of any batch size can be compared."""
        self._reports += 1
        if run.rank != 0 or run.stopped or not self._reachable:
            return
        try:
            with warnings.catch_warnings(action="ignore"):  # a resume repeats some reports
                self._trial.report(value, self._reports)
            if not ("pruned" in self._trial.user_attrs or self._trial.should_prune()):
                return
            self._trial.set_user_attr("pruned", True)
        except Exception as error:
            self._reachable = False
            warn(f"the study cannot be reached, so this trial is not pruned: {describe(error)}")
            return
        run.tag("pruned")
        run.request_stop()
        if run.stopped:  # it is outside `epochs` and `steps`, and no boundary will end its loop
            raise TrialOver


def pruning_for(
    folder: Path, pruner: str, watch: str, study: str, storage: str | None, trial_id: int
) -> Pruning:
    """Opens the study from a trial's own process."""
    opened = optuna.Study(study, storage_of(folder, storage), pruner=pruner_named(pruner))
    return Pruning(optuna.Trial(opened, trial_id), watch)


class TrialOver(SystemExit):
    """Ends a pruned loop of plain ``run.log`` calls. As an exit with no code, it finishes the run."""


def ended_run(run_dir: Path) -> tracker.Record | None:
    """Returns the run if it has finished or failed."""
    try:
        record = tracker.load(run_dir)
    except LogError:
        return None
    return record if record.status in ("finished", "failed") else None


def is_finished(run_dir: Path) -> bool:
    """A run that failed before the study heard of it is tried again: the cause may have been ours."""
    return (record := ended_run(run_dir)) is not None and record.status == "finished"


def outcome_of(record: tracker.Record, watch: str, mode: Mode) -> Outcome:
    if record.status == "failed":
        return TrialState.FAIL
    if "pruned" in record.tags:
        return TrialState.PRUNED
    if not watch:
        return 0.0
    if watch not in record.names:
        warn(
            f"{record.dir} has no {watch!r} to be ranked by; set the sweep's watch to one of "
            + ", ".join(record.names[:20])
        )
        return TrialState.FAIL
    values = [value for value in record.metric(watch).values if not math.isnan(value)]
    return (min if mode == "min" else max)(values, default=math.nan)
