"""``tracker redo``: training up to a step again, to look at it or to see whether it comes out alike."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from tracker._checkpoints import index, storage
from tracker._log.history import History
from tracker._log.metadata import read_metadata
from tracker._record.resumes import NOT_RESTORED, Difference
from tracker._record.summary import summarise
from tracker._rehearsal import comparison, take
from tracker._rehearsal.comparison import Steps
from tracker._rehearsal.take import DidNotTrain, Take
from tracker._run.branching import copy_up_to
from tracker._shared.rehearsal import Rehearsal
from tracker._shared.urls import location_of, url_of
from tracker.errors import CheckpointError, UsageError
from tracker.events import Checkpoint, Layers

Say = Callable[[str], object]
#: Over this many steps, a timing cannot come out the same twice by chance.
_STEPS_TO_TELL = 5
_MOST_INDICES = 256


def redo(
    run_dir: Path, command: Sequence[str], wanted: Rehearsal, say: Say, *, from_start: bool
) -> bool:
    """``wanted`` has the step and what to do there. Returns whether the record was reproduced."""
    history, last = History(run_dir), wanted.last_step
    metadata, name = read_metadata(history), location_of(run_dir)
    if not metadata.used_loops:
        raise UsageError(f"{name} has made no pass with run.steps, so no step can be trained again")
    reached = max(summarise(run_dir).step, metadata.end.step if metadata.end else 0)
    is_finished = bool(metadata.end and metadata.end.status == "finished")
    if last > reached + (not is_finished):  # the step that crashed may have left no record
        raise UsageError(f"{name} has only reached step {reached:,}; give an earlier one")
    checkpoint = None if from_start else _nearest(history, last)
    first = checkpoint.step if checkpoint else 0
    origin = f"the checkpoint of step {first:,}" if checkpoint else "the beginning"
    count = f"{last - first:,} steps" if last - first > 1 else "one step"
    say(f"Training {count} again, from {origin} to step {last:,}.")
    original = str(url.folder()) if (url := url_of(run_dir)) else str(run_dir)
    wanted = wanted._replace(original=original, name=metadata.start.name if metadata.start else "")

    with tempfile.TemporaryDirectory(prefix="tracker-redo-") as folder:

        def start(rehearsal: Rehearsal, *, quiet: bool) -> tuple[Take, Steps]:
            if checkpoint:
                _copy(history, checkpoint, rehearsal.target)
            try:
                done = take.run(command, rehearsal, quiet=quiet)
            except DidNotTrain as error:
                advice = "; if the checkpoint no longer fits the script, add --from-start"
                raise DidNotTrain(f"{error}{advice * bool(checkpoint)}", error.output) from None
            steps = comparison.read(done.folder, first, rehearsal.last_step)
            if steps.last < rehearsal.last_step:
                raise DidNotTrain(f"the command ended at step {steps.last:,}", done.output)
            return done, steps

        done, again = start(wanted._replace(scratch=f"{Path(folder).resolve()}/first"), quiet=False)
        _describe_step(done, last, say)
        recorded = comparison.read(run_dir, first, last)
        found, values = (
            comparison.in_evidence(recorded, again),
            comparison.in_values(recorded, again),
        )
        timings: list[str] = []
        if values and not found:
            until = min(last, max(each.step for each in values.values()) + _STEPS_TO_TELL)
            say(f"Training to step {until:,} once more, to tell timings from other values.")
            plain = Rehearsal(f"{Path(folder).resolve()}/second", until, 0, original, wanted.name)
            _, control = start(plain, quiet=True)
            if not comparison.in_evidence(again, control):
                timings = sorted(values.keys() & comparison.in_values(again, control).keys())
            found = _first([each for name, each in values.items() if name not in timings])
    return _judge(recorded, again, found, timings, (first + 1, last), say)


def _nearest(history: History, step: int) -> Checkpoint | None:
    kept = history.surviving(index.read_index(history))
    earlier = [each for each in kept if each.step < step and "final" not in each.roles]
    return next((c for c in earlier[::-1] if not storage.damaged_files(history.dir, c)), None)


def _copy(history: History, checkpoint: Checkpoint, target: Path) -> None:
    try:
        copy_up_to(history, checkpoint, target, to_redo=True)
    except OSError as error:
        raise CheckpointError(
            f"cannot copy the checkpoint to {target}: {error}; set TMPDIR to a folder with room"
        ) from None


def _first(differences: Sequence[Difference]) -> Difference | None:
    return min(differences, key=lambda each: each.step, default=None)


def _judge(
    recorded: Steps,
    again: Steps,
    found: Difference | None,
    timings: Sequence[str],
    span: tuple[int, int],
    say: Say,
) -> bool:
    if found:
        difference = f"at step {found.step:,}, {found.text}"
        if lost := [each for each in again.causes if NOT_RESTORED in each]:
            raise UsageError(
                f"{difference}, but {'; '.join(lost)}. Add --from-start to see whether the script "
                "itself gives other numbers"
            )
        say(f"That did not reproduce the record: {difference}.")
        return False
    first, last = span
    compared = [
        step - (not is_after) for step, is_after in recorded.evidence.keys() & again.evidence.keys()
    ]
    for name in recorded.values.keys() - {*timings}:
        compared += recorded.values[name].keys() & again.values.get(name, {}).keys()
    if not compared:
        raise UsageError(
            f"the record has nothing of {_steps(*span)} to compare with; give a later step"
        )
    until = max(compared)
    what = _steps(first, until) if until >= first else f"the beginning of step {first:,}"
    but = f", but for {', '.join(timings)}, which differ from one start to the next" * bool(timings)
    say(f"That reproduced {what} of the record exactly{but}.")
    if until < last:
        say(f"No value of {_steps(until + 1, last)} was logged both times, so none was compared.")
    return True


def _steps(first: int, last: int) -> str:
    return f"steps {first:,}-{last:,}" if first < last else f"step {last:,}"


def _describe_step(done: Take, step: int, say: Say) -> None:
    batches = sorted(
        (each for each in done.notes if "batch" in each), key=lambda each: each["rank"]
    )
    for each in batches:
        rank = f" on rank {each['rank']}" * bool(batches[-1]["rank"])
        line = f"Step {step:,}{rank} has batch {each['batch']:,}"
        line += f" of epoch {each['epoch']:,}" * bool(each["epoch"])
        if indices := each["indices"]:
            more = ", ..." * bool(indices[_MOST_INDICES:])
            line += f", with the samples {', '.join(map(str, indices[:_MOST_INDICES]))}{more}"
        say(f"{line}.")
    if any(each["is_counter"] for each in batches):
        say(
            "That batch is only a number, since the loop fetches its data itself; see it with --pdb."
        )
    for file in dict.fromkeys(each["file"] for each in batches if each["file"]):
        say(f"Wrote it to {file}")
    for event in History(done.folder).events(metrics=False):
        if isinstance(event, Layers) and event.step == step:
            width = max(map(len, [event.name, *event.blocks]))
            say(event.name.ljust(width) + "".join(f"{key:>16}" for key in event.values))
            for block, *numbers in zip(event.blocks, *event.values.values(), strict=True):
                cells = ("-" if each is None else f"{each:.4g}" for each in numbers)
                say(block.ljust(width) + "".join(f"{each:>16}" for each in cells))
