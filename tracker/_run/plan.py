"""Deciding from a folder how the next attempt begins, or refusing. Nothing is written here."""

import uuid
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from tracker._checkpoints import storage
from tracker._checkpoints.contents import Contents
from tracker._checkpoints.index import at_step, read_index, recorded
from tracker._log.history import History
from tracker._log.liveness import DIED
from tracker._log.metadata import RunMetadata, config_at, read_metadata
from tracker._log.reader import attempt_numbers, read_events
from tracker._record.summary import summarise
from tracker._run.recording.earlier import EarlierAttempts
from tracker._run.recording.rerun import Rerun
from tracker._shared.resume_policy import (
    ResumeOption,
    TrainerCheckpoint,
    config_changes,
    refusal,
    refuse_changes,
)
from tracker._shared.urls import location_of
from tracker.errors import CheckpointError
from tracker.events import Checkpoint, Config, End, Position


@dataclass(frozen=True)
class Plan:
    """How an attempt begins. Rank 0 makes it and sends it to the other ranks."""

    dir: Path
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    attempt: int = 1
    metadata: RunMetadata = field(default_factory=RunMetadata)
    #: Whether the folder held a run already, and whether that used ``epochs`` or training passes.
    reopened: bool = False
    used_loops: bool = False
    may_change_config: bool = True
    #: The step that the attempt begins at, and the one that training passes count on from.
    step: int = 0
    loops_start: int = 0
    #: The checkpoint to go on from.
    checkpoint: Checkpoint | None = None
    #: Its damaged parts, which the script's own frozen weights are to stand in for.
    lost_parts: Sequence[str] = ()
    #: The history goes on from this place in the log, or after this step. The rest is abandoned.
    from_position: Position | None = None
    from_step: int | None = None
    #: How the run had ended. It is None if the caller asked for a step to go back to.
    earlier_end: End | None = None
    #: The checkpoints that are on disk: in the history that goes on, and on abandoned branches.
    kept: list[Checkpoint] = field(default_factory=list)
    abandoned: list[Checkpoint] = field(default_factory=list)
    #: Final checkpoints of an attempt that then failed. They go once training has moved on.
    stale: list[Checkpoint] = field(default_factory=list)
    #: The refusal to train, if the run had checkpoints and none can be used any more.
    lost_checkpoints: CheckpointError | None = None
    #: What the user should know about the checkpoint that was chosen.
    warning: str = ""
    #: A rate that the script sets by hand after ``attach`` takes effect.
    may_change_rates: bool = False
    #: After a rewind, this is the config that trained the checkpoint.
    rewound_config: Config | None = None
    #: The attempt only adds to a run that has ended.
    edit: bool = False


def make_plan(
    run_dir: Path,
    config: dict[str, Any] | None,
    resume: ResumeOption,
    rewind_to: int | None,
    step: int | TrainerCheckpoint | None,
    damaged: Mapping[str, str],
) -> Plan:
    """``damaged`` has a damaged file of each checkpoint that earlier plans chose, by its path."""
    origin = None
    if isinstance(step, TrainerCheckpoint):
        origin, step = step, None if step.own_axis else step.step
    new_run = Plan(run_dir, step=step or 0, loops_start=step or 0)
    if not attempt_numbers(run_dir):
        if rewind_to is not None:
            raise nothing_to_rewind(run_dir)
        return _unless_from_nothing(new_run, resume)
    history = History(run_dir)
    metadata = read_metadata(history)
    plan = replace(new_run, attempt=history.end.attempt + 1, metadata=metadata)
    if metadata.start is None and not history.damage.messages:
        return _unless_from_nothing(plan, resume)  # the process was killed before its first event
    plan = replace(
        plan,
        run_id=metadata.start.run_id if metadata.start else plan.run_id,
        reopened=metadata.start is not None,
        used_loops=metadata.used_loops,
    )
    _check_reopening(run_dir, metadata, resume, rewind_to)
    listed = read_index(history)
    if rewind_to == 0 and not any(each.step == 0 and each.path not in damaged for each in listed):
        step = 0  # the beginning needs no checkpoint
    if step is not None:
        plan = replace(plan, from_step=step)
    elif resume == "restart" and rewind_to is None:
        plan = replace(plan, from_position=Position(min(history.attempts), 0))
    elif rewind_to is not None:
        if (checkpoint := at_step(history, rewind_to)).path in damaged:
            raise storage.damaged(run_dir, damaged[checkpoint.path])
        plan = _going_on_from(plan, checkpoint, checkpoint.position)
    else:
        plan = _going_on(plan, history, history.surviving(listed), damaged)
        if plan.lost_checkpoints and resume is not True:
            # With resume=True the script may only add a tag, so there `attach` raises it.
            raise plan.lost_checkpoints
        if plan.used_loops and not plan.checkpoint and not metadata.finished_at:
            _unless_from_nothing(plan, resume)
    if origin and origin.step and origin.run_id in (None, plan.run_id) and not plan.checkpoint:
        plan = replace(plan, from_position=_end_of_branch(history, origin))
    if rewind_to is not None and plan.checkpoint:
        plan = replace(plan, rewound_config=config_at(history, plan.checkpoint.position))
    # A fork's config is free until the fork has trained.
    forked = bool(metadata.parent) and not metadata.has_trained
    may_change = resume in (True, "restart") or forked or not metadata.has_config
    if config is not None and not may_change:
        _check_config(plan, config)
    inherited = bool(
        metadata.parent and plan.checkpoint and plan.checkpoint.time < (metadata.started or 0)
    )
    plan = replace(plan, may_change_config=may_change, may_change_rates=resume is True or inherited)
    if origin or plan.from_step is not None:
        plan = replace(plan, used_loops=False)  # the script has said where its training goes on
    listed = [each for each in listed if each not in plan.stale]
    kept = history.surviving(listed, at=plan.from_position, last_step=plan.from_step)
    return replace(plan, kept=kept, abandoned=[each for each in listed if each not in kept])


def plan_edit(run_dir: Path) -> Plan:
    """Plans an attempt that abandons nothing, and that ends as the run had ended."""
    history = History(run_dir)
    metadata, summary, listed = read_metadata(history), summarise(run_dir), read_index(history)
    died = End(step=summary.step, time=summary.updated or 0, status="killed", reason=DIED)
    kept = history.surviving(listed)
    return Plan(
        run_dir,
        summary.id,
        history.end.attempt + 1,
        metadata,
        reopened=True,
        step=(metadata.end or died).step or summary.step,
        earlier_end=metadata.end or died,
        kept=kept,
        abandoned=[each for each in listed if each not in kept],
        edit=True,
    )


def _unless_from_nothing(plan: Plan, resume: ResumeOption) -> Plan:
    if resume == "must":
        raise refusal(plan.dir, "missing")
    return plan


def nothing_to_rewind(run_dir: Path) -> CheckpointError:
    return CheckpointError(
        f"{location_of(run_dir)} holds no run to rewind; check the folder's name"
    )


def _check_reopening(
    run_dir: Path, metadata: RunMetadata, resume: ResumeOption, rewind_to: int | None
) -> None:
    if resume is False:
        raise refusal(run_dir, "exists")
    if resume == "auto" and rewind_to is None and metadata.status(alive=False) == "finished":
        raise refusal(run_dir, "finished")


def _check_config(plan: Plan, config: dict[str, Any]) -> None:
    """After a rewind, the config that trained the checkpoint is as good as the latest."""
    metadata, rewound = plan.metadata, plan.rewound_config
    latest, earlier, new = (
        {key: value for key, value in each.items() if key not in metadata.later_config}
        for each in (metadata.config, rewound.values if rewound else metadata.config, config)
    )
    refuse_changes(plan.dir, config_changes(earlier, new) and config_changes(latest, new))


def _going_on(
    plan: Plan, history: History, surviving: list[Checkpoint], damaged: Container[str]
) -> Plan:
    """Goes on from the newest checkpoint that is usable and intact, if there is one."""
    metadata, finished_at = plan.metadata, plan.metadata.finished_at

    def is_usable(checkpoint: Checkpoint) -> bool:
        """A final checkpoint comes after code that a rerun repeats, so it serves a finished run."""
        finished = finished_at is not None and finished_at >= checkpoint.position
        chosen = metadata.start is not None and metadata.start.from_position == checkpoint.position
        return "final" not in checkpoint.roles or finished or chosen

    end = metadata.end or End(status="killed", reason=DIED)
    plan = replace(plan, earlier_end=end, stale=[c for c in surviving if not is_usable(c)])
    usable = list(filter(is_usable, surviving))
    intact = [each for each in usable if each.path not in damaged]
    # A copy of a live folder can have a checkpoint that is ahead of its log.
    covered = [each for each in intact if history.reaches(each.position)]
    known = [each for each in recorded(history, bool(intact)) if is_usable(each)]
    if checkpoint := next(reversed(covered or intact), None):
        if not covered or checkpoint != intact[-1]:
            outcome = (
                f"going on from step {checkpoint.step}" if covered else "the curves have a gap"
            )
            warning = f"the log ends before the checkpoint of step {intact[-1].step}; {outcome}"
            plan = replace(plan, warning=warning)
        elif known and known[-1].position > checkpoint.position and known[-1].path not in damaged:
            plan = replace(
                plan, warning=f"{known[-1].path} is missing; going on from step {checkpoint.step}"
            )
        # What a finished attempt recorded after its last checkpoint, such as test scores, stays.
        position = max(checkpoint.position, finished_at or checkpoint.position)
        return _going_on_from(plan, checkpoint, position)
    if usable or known:
        lost = CheckpointError(
            f"every checkpoint of {location_of(plan.dir)} is damaged or missing; restore one from a "
            "copy, use another folder, or train from the beginning with rewind_to=0 (--rewind-to 0)"
        )
        plan = replace(plan, lost_checkpoints=lost)
    # Loops begin again without a checkpoint. A script that only counts its calls goes on counting.
    return replace(plan, step=end.step if end.status == "finished" and not plan.used_loops else 0)


def _going_on_from(plan: Plan, checkpoint: Checkpoint, position: Position) -> Plan:
    step = checkpoint.step
    return replace(plan, checkpoint=checkpoint, from_position=position, step=step, loops_start=step)


def _end_of_branch(history: History, origin: TrainerCheckpoint) -> Position | None:
    """Returns where the history that led to the checkpoint ends, or None if that is the log's end.

    A trainer logs a step's values after it has saved, so the branch is taken whole and cut by step.
    """
    last = history.attempts.get(origin.attempt or _newest_to_reach(history, origin.step))
    while last and (later := history.attempts.get(last.number + 1)):
        if later.start and (later.start.step < origin.step or later.start.from_position):
            return Position(last.number, last.size)
        last = later
    return None


def _newest_to_reach(history: History, step: int) -> int:
    """Finds the attempt that came nearest to the step from below. Lightning logs one step behind."""
    reached = {}
    for attempt in reversed(history.attempts.values()):
        if attempt.start and attempt.start.step < step:
            lines = read_events(attempt.path, 0, attempt.size, history.damage)
            reached[attempt.number] = max(event.step for _, _, event in lines)
            if reached[attempt.number] >= step - 1:
                break
    return max(reached, key=reached.__getitem__, default=0)


def plan_rerun(plan: Plan, contents: Contents | None, rank: int) -> Rerun:
    """Says how the attempt's events relate to those of the earlier attempts."""
    end, checkpoint = plan.earlier_end, plan.checkpoint
    if plan.edit and end:
        earlier = EarlierAttempts(plan.dir, used_loops=False)
        is_trained = partial(earlier.was_logged_by, end.time)
        return Rerun(finished_step=plan.step, history=earlier, is_trained=is_trained)
    # An unfinished run that never used the loops is rerun from its first call, so nothing is added.
    may_add = end is not None and (plan.used_loops or end.status == "finished")
    history = EarlierAttempts(plan.dir, plan.used_loops) if may_add and rank == 0 else None
    if checkpoint is None or contents is None:
        finished_step = end.step if end and end.status == "finished" else None
        return Rerun(supersedes=plan.reopened, finished_step=finished_step, history=history)
    if plan.from_position != checkpoint.position or "final" in checkpoint.roles:
        return Rerun(supersedes=True, finished_step=plan.step, history=history)
    return Rerun(contents["ranks"][0]["names"]["supersedes"], may_add, history=history)
