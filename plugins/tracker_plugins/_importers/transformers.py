"""``tracker import transformers``: the ``trainer_state.json`` of a ``Trainer``."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click

from tracker import events
from tracker.errors import UsageError
from tracker.plugin import warn
from tracker_plugins._importers import sources as files

_STATE = "trainer_state.json"
_CHECKPOINT = re.compile(r"checkpoint-[0-9]+")
#: The other training arguments are only in a pickle, which is never read.
_SETTINGS = ("max_steps", "num_train_epochs", "train_batch_size", "eval_steps", "logging_steps")


@click.command()
@files.sources_argument
def find_runs(sources: list[str]) -> Iterator[files.Found]:
    """Import the output folders of Transformers' Trainer.

    Each becomes one run, from the trainer_state.json in it or its checkpoints that got furthest.
    """
    for source in sources:
        outputs: dict[Path, list[Path]] = {}
        for path in files.files_in(source, lambda name: name == _STATE):
            is_checkpoint = _CHECKPOINT.fullmatch(path.parent.name)
            outputs.setdefault(path.parents[1] if is_checkpoint else path.parent, []).append(path)
        for folder, paths in outputs.items():
            path = max(paths, key=_progress) if len(paths) > 1 else paths[0]
            yield files.from_text(path, files.name_of(folder, source), partial(_read, path))


def _progress(path: Path) -> tuple[int, int]:
    try:
        state = _state(path, files.read_text(path))
    except UsageError as error:
        warn(str(error))
        return -1, 0
    return state["global_step"], len(state["log_history"])


def _json(path: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON ({error}); restore or remove it") from None


def _state(path: Path, text: str) -> dict[str, Any]:
    match state := _json(path, text):
        case {"global_step": int(), "log_history": list(history)} if all(
            isinstance(row, dict) and isinstance(row.get("step"), int) for row in history
        ):
            return dict(state)
    raise UsageError(f"{path} has no global_step and log_history with steps; give a {_STATE}")


def _read(path: Path, text: str, time: float) -> Iterator[events.Event]:
    state = _state(path, text)
    config = {key: state[key] for key in _SETTINGS if key in state}
    config |= {"trial": state["trial_params"]} if state.get("trial_params") else {}
    if (model := path.with_name("config.json")).is_file():
        config["model"] = _json(model, files.read_text(model))
    yield from files.opening(path, time, config)
    unused: dict[str, None] = {}
    for row in state["log_history"]:
        step = row.pop("step")
        values = {name: value for name, value in row.items() if isinstance(value, int | float)}
        unused |= {name: None for name in row if name not in values}
        if values:
            yield events.Metrics(step=step, time=time, values=values)
    step, last = state["global_step"], state.get("max_steps") or 0
    end = events.End(step=step, time=time, status="finished")
    if step < last and not any("train_runtime" in row for row in state["log_history"]):
        reason = f"the last saved state is from step {step:,} of {last:,}"
        end = events.End(step=step, time=time, status="killed", reason=reason)
    yield from files.closing(files.left_out(path, "which are no numbers", list(unused)), end)
