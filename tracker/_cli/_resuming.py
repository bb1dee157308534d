"""What ``tracker train`` tells, or refuses, before a changed config replaces that of a run."""

import os
from typing import TYPE_CHECKING, Any

import tracker
from tracker._cli._common import say
from tracker._log.history import History
from tracker._shared.config import normalise
from tracker._shared.resume_policy import config_changes
from tracker.errors import CheckpointError, LogError, ResumeError
from tracker.events import Checkpoint, EpochEnd

if TYPE_CHECKING:
    from tracker.training._config._experiment import Experiment

_OPTIONAL_SECTIONS = ("data", "augment", "federated")
#: A run that has done its steps and is yet to finish may need these changed in order to.
_TO_FINISH = (
    "root:",
    "plugins",
    "recipe.device:",
    "recipe.workers:",
    "recipe.epochs:",
    "federated.rounds:",
)


def vet_resume(
    experiment: "Experiment", resume: bool | None, rewind_to: int | None, config: dict[str, Any]
) -> None:
    try:
        record = tracker.load(experiment.dir)
    except LogError:
        return
    finished = record.status == "finished" and rewind_to is None
    if resume is False or record.status == "running" or (finished and not resume):
        return  # tracker.start refuses these
    old = {k: v for k, v in record.config.items() if k in config or k in _OPTIONAL_SECTIONS}
    changes = (
        [f"{k}: {v}" for k, v in config_changes(old, normalise(config)).items()] if old else []
    )
    credited = [each for each in changes if finished or not each.startswith(_TO_FINISH)]
    if credited and (cure := _cure_if_spent(experiment, record, rewind_to)):
        raise ResumeError(
            f"nothing left to train; {cure}, or use another folder. The run in {experiment.dir} "
            f"keeps its config (not {'; '.join(credited[:5])})"
        )
    if resume and os.environ.get("RANK", "0") == "0":
        for change in changes:
            say(f"Changed {change}")


def _cure_if_spent(experiment: "Experiment", record: tracker.Record, rewind_to: int | None) -> str:
    try:
        last = tracker.checkpoints.find(record.dir, "last" if rewind_to is None else rewind_to)
    except CheckpointError:
        return ""  # it trains from the beginning
    key, epochs = "recipe.epochs", experiment.recipe.epochs
    if experiment.federated and experiment.federated.rounds is not None:
        key, epochs = "federated.rounds", experiment.federated.rounds
    return f"raise {key} above {last.epoch}" if _is_past(record, last, epochs) else ""


def _is_past(record: tracker.Record, last: Checkpoint, epochs: int) -> bool:
    """A checkpoint's epoch is the one that it was taken in, which may not be over."""
    if last.epoch != epochs:
        return last.epoch > epochs
    events = History(record.dir).events(metrics=False)
    ends = (event for event in events if isinstance(event, EpochEnd))
    return any(end.epoch == epochs and end.step <= last.step for end in ends)
