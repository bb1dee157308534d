"""Deciding from a folder how the next attempt begins, or refusing. Nothing is written here."""

import os
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tracker._checkpoints.index import at_step, is_whole, read_index
from tracker._log.history import History
from tracker._log.metadata import RunMetadata, read_metadata
from tracker._log.reader import attempt_numbers
from tracker._shared.resume_policy import config_changes, refusal, refuse_changes
from tracker._shared.text import warn
from tracker.errors import CheckpointError
from tracker.events import Checkpoint, Position

Resume = bool | Literal["auto"]


@dataclass
class Plan:
    dir: Path
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    attempt: int = 1
    step: int = 0
    metadata: RunMetadata = field(default_factory=RunMetadata)
    #: The checkpoint's packed contents.
    saved: dict[str, Any] | None = None
    from_position: Position | None = None
    from_step: int | None = None
    supersedes: bool = False
    #: What the checkpoint knows of repeats still holds: it was not followed by a finished run.
    interrupted: bool = False
    may_change_config: bool = True
    #: Taken at the end of an attempt that then failed to finish.
    useless: list[Checkpoint] = field(default_factory=list)


def check_config(plan: Plan, old: dict[str, Any], new: dict[str, Any]) -> None:
    if not plan.may_change_config:
        refuse_changes(plan.dir, config_changes(old, new))


def make_plan(
    run_dir: Path,
    config: dict[str, Any] | None,
    resume: Resume,
    rewind_to: int | None,
    step: int | None,
) -> Plan:
    if not attempt_numbers(run_dir):
        if rewind_to is not None:
            raise no_run(run_dir)
        return Plan(run_dir, step=step or 0)
    history = History(run_dir)
    metadata = read_metadata(history)
    plan = Plan(run_dir, attempt=history.end.attempt + 1, metadata=metadata)
    if metadata.start is None and not history.damage.messages:
        plan.step = step or 0
        return plan  # killed before its first event: there is no run yet
    if resume is False:
        raise refusal(run_dir, "exists")
    if (
        resume == "auto"
        and rewind_to is None
        and metadata.end
        and metadata.end.status == "finished"
    ):
        raise refusal(run_dir, "finished")
    plan.run_id = metadata.start.run_id if metadata.start else plan.run_id
    just_forked = bool(metadata.start and metadata.start.parent)
    plan.may_change_config = resume is True or just_forked or not metadata.has_config
    if config is not None:
        old, new = (
            {key: value for key, value in each.items() if key not in metadata.later_config}
            for each in (metadata.config, config)
        )
        check_config(plan, old, new)

    if step is not None:
        plan.step, plan.from_step, plan.supersedes = step, step, True
    elif rewind_to is not None:
        _go_on_from(plan, at_step(history, rewind_to), None)
    elif checkpoint := _newest_usable(plan, history):
        _go_on_from(plan, checkpoint, metadata.finished_at)
    else:
        plan.supersedes = True
    return plan


def no_run(run_dir: Path) -> CheckpointError:
    return CheckpointError(f"{run_dir} holds no run to rewind; check the folder's name")


def _newest_usable(plan: Plan, history: History) -> Checkpoint | None:
    """A final checkpoint comes after code that a rerun repeats, so it serves only a finished run."""
    metadata = plan.metadata
    candidates: list[Checkpoint] = []
    for checkpoint in history.surviving(read_index(history)):
        finished = metadata.finished_at is not None and metadata.finished_at >= checkpoint.position
        chosen = metadata.start is not None and metadata.start.from_position == checkpoint.position
        usable = "final" not in checkpoint.roles or finished or chosen
        (candidates if usable else plan.useless).append(checkpoint)
    for checkpoint in reversed(candidates):
        if is_whole(plan.dir, checkpoint):
            return checkpoint
        warn(f"{plan.dir / checkpoint.path} is damaged; looking for an earlier checkpoint")
    if candidates:
        raise CheckpointError(
            f"every checkpoint of {plan.dir} is damaged; restore one from a copy, or remove "
            f"{plan.dir / 'checkpoints'}{os.sep} to train from the beginning"
        )
    return None


def _go_on_from(plan: Plan, checkpoint: Checkpoint, finished_at: Position | None) -> None:
    from tracker._checkpoints.state import read_checkpoint

    plan.saved = read_checkpoint(plan.dir, checkpoint)
    plan.step = checkpoint.step
    # What a finished attempt recorded after its last checkpoint, such as test scores, stays.
    plan.from_position = max(checkpoint.position, finished_at or checkpoint.position)
    plan.interrupted = plan.from_position == checkpoint.position and "final" not in checkpoint.roles
    plan.supersedes = plan.saved["repeats"]["supersedes"] or not plan.interrupted
