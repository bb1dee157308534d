"""What ``tracker train`` and the Flower server check and say when a folder already holds a run."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tracker
from tracker._shared.config import normalise
from tracker._shared.resume_policy import Wording, config_changes, list_changes, refusal
from tracker._shared.urls import location_of
from tracker.errors import CheckpointError, LogError, ResumeError
from tracker.events import Checkpoint, EpochEnd
from tracker.training._config._experiment import Experiment

_OPTIONAL_SECTIONS = ("data", "augment", "federated")
#: A run that has done all its steps but has not finished may need these changed in order to finish.
_NEEDED_TO_FINISH = {
    "root",
    "recipe.device",
    "recipe.workers",
    "recipe.epochs",
    "recipe.steps",
    "federated.rounds",
}
_FLAGS = Wording(force="--resume", forbid="--no-resume", folder="another folder (run=FOLDER)")


def in_flags(error: ResumeError, run_dir: Path) -> ResumeError:
    """Words a refusal by ``tracker.start`` with this command's flags in place of its arguments."""
    if error.reason is None or error.reason == "in_use":  # these messages name no argument
        return error
    what = "the data or the config" if "data_found" in error.changes else "the config"
    return refusal(run_dir, error.reason, error.changes, _FLAGS._replace(config=what))


def check_resume(
    experiment: Experiment,
    say: Callable[[str], object],
    resume: bool | None,
    rewind_to: int | None,
    config: dict[str, Any],
) -> None:
    """Refuses a changed config that leaves nothing to train, and otherwise prints the changes."""
    try:
        record = tracker.load(location_of(experiment.dir))
    except LogError:
        return
    finished = record.status == "finished" and rewind_to is None
    if resume is False or record.status == "running" or (finished and not resume):
        return  # tracker.start refuses these
    old = {k: v for k, v in record.config.items() if k in config or k in _OPTIONAL_SECTIONS}
    changes = config_changes(old, normalise(config)) if old else {}
    # Accepting these with nothing left to train would record settings that trained nothing.
    unused = {key: text for key, text in changes.items() if finished or _affects_training(key)}
    if unused and (advice := _how_to_train_more(experiment, record, rewind_to)):
        raise ResumeError(
            f"nothing left to train; {advice}, or use {_FLAGS.folder}. The run in "
            f"{location_of(experiment.dir)} keeps its config (not {list_changes(unused, 5)})",
            changes=unused,
        )
    if resume and os.environ.get("RANK", "0") == "0":
        for key, change in changes.items():
            say(f"Changed {key}: {change}")


def _affects_training(key: str) -> bool:
    return key not in _NEEDED_TO_FINISH and key.partition(".")[0] != "plugins"


def _how_to_train_more(
    experiment: Experiment, record: tracker.Record, rewind_to: int | None
) -> str:
    """Returns advice if the run has done all its epochs or steps, or else an empty string."""
    try:
        last = tracker.checkpoints.find(record.dir, "last" if rewind_to is None else rewind_to)
    except CheckpointError:
        return ""  # it trains from the beginning
    if steps := experiment.recipe.steps:
        return f"raise recipe.steps above {last.step}" if last.step >= steps else ""
    key, epochs = "recipe.epochs", experiment.recipe.epochs
    if experiment.federated and experiment.federated.rounds is not None:
        key, epochs = "federated.rounds", experiment.federated.rounds
    return f"raise {key} above {last.epoch}" if _has_done_epochs(record, last, epochs) else ""


def _has_done_epochs(record: tracker.Record, last: Checkpoint, epochs: int) -> bool:
    """A checkpoint's epoch is the one that it was taken in, which may not be over."""
    if last.epoch != epochs:
        return last.epoch > epochs
    ends = (event for event in record.events() if isinstance(event, EpochEnd))
    return any(end.epoch == epochs and end.step <= last.step for end in ends)
