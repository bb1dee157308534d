"""When a run that exists may be opened again, and how a refusal is worded.

``tracker.start``, ``tracker train`` and the trainer integrations all use these rules.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from tracker._shared.config import flatten
from tracker._shared.upgrade import upgraded
from tracker._shared.urls import location_of
from tracker.errors import ResumeError, ResumeReason, UsageError

_Named = Literal["auto", "must", "restart"]
ResumeOption = bool | _Named

#: The prefix of a score from after a training, which may be of other data or of other weights.
EVALUATION = "evaluation/"
_MOST_LISTED = 20


class Wording(NamedTuple):
    """What the ways on are called in an interface. The defaults are ``tracker.start``'s."""

    force: str = "resume=True"
    forbid: str = "resume=False"
    folder: str = "another folder"
    config: str = "the config"
    #: This is added to a refusal, if the interface can start a folder afresh.
    restart: str = ""


_PYTHON = Wording(restart='. resume="restart" starts it afresh')


class TrainerCheckpoint(NamedTuple):
    """Where another library's trainer goes on from. An integration gives it as ``start``'s step."""

    step: int
    #: The run and the attempt that saved the checkpoint, if it says so.
    run_id: str | None = None
    attempt: int | None = None
    #: Some metrics count something other than steps, so each is rewound when it is logged again.
    own_axis: bool = False


def check_resume_argument(resume: object) -> ResumeOption:
    allowed: tuple[ResumeOption, ...] = (*get_args(_Named), True, False)
    if resume not in allowed:
        raise UsageError(f"resume is {resume!r}; choose from: {', '.join(map(repr, allowed))}")
    return allowed[allowed.index(resume)]


def config_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """Compares two normalised configs, and maps each dotted key that differs to ``old -> new``."""
    before, after = flatten(upgraded(old, new)), flatten(new)

    def show(values: Mapping[str, Any], key: str) -> str:
        return repr(values[key])[:200] if key in values else "(absent)"

    return {
        key: f"{show(before, key)} -> {show(after, key)}"
        for key in sorted(before.keys() | after.keys())
        if key not in before or key not in after or before[key] != after[key]
    }


def list_changes(changes: Mapping[str, str], most: int = _MOST_LISTED) -> str:
    lines = [f"{key}: {change}" for key, change in changes.items()]
    return "; ".join(lines[:most]) + ("; ..." if len(lines) > most else "")


def refusal(
    run_dir: Path,
    reason: ResumeReason,
    changes: Mapping[str, str] | None = None,
    wording: Wording = _PYTHON,
    holder: str = "another process",
) -> ResumeError:
    """Builds the error for a run that may not be opened. ``holder`` is for ``in_use``."""
    force, forbid, folder, config, restart = wording
    run = location_of(run_dir)
    messages = {
        "exists": f"{run} holds a run; use {folder}, or leave out {forbid}",
        "finished": f"the run in {run} is finished; use {folder}, or {force} to go on with it{restart}",
        "missing": f"{run} has nothing to resume from; check its name, or leave out resume='must'",
        "in_use": f"{run} is open in {holder}; stop that, or use {folder}",
        "config_changed": (
            f"{config} differs from that of the run in {run} ({list_changes(changes or {})}); "
            f"pass {force} to go on with the new one, or use {folder}{restart}"
        ),
    }
    return ResumeError(messages[reason], reason=reason, changes=changes)


def refuse_changes(run_dir: Path, changes: Mapping[str, str]) -> None:
    if changes:
        raise refusal(run_dir, "config_changed", changes)
