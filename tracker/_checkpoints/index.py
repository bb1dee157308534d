"""The list of a run's complete checkpoints. A file that it does not name does not count."""

from collections.abc import Sequence
from pathlib import Path

from tracker._checkpoints.storage import FOLDER
from tracker._log.history import History
from tracker._log.reader import read_events
from tracker._shared.files import inside, read_small, write_atomically
from tracker._shared.urls import location_of, url_of
from tracker.errors import CheckpointError
from tracker.events import Checkpoint, Model

INDEX = f"{FOLDER}/index.json"


class _Index(Model):
    checkpoints: list[Checkpoint]


def read_index(history: History) -> list[Checkpoint]:
    """Returns the checkpoints whose files are there, oldest first, on abandoned branches too.

    For a run at a URL, they may be there and not yet in the local folder.
    """
    if not inside(history.dir, FOLDER).is_dir():
        return []
    try:
        listed = _listed(history.dir)
        if url_of(history.dir):
            return listed
    except (OSError, ValueError):
        listed = _from_log(history)
    return [entry for entry in listed if inside(history.dir, entry.path).is_file()]


def missing_files(history: History) -> list[str]:
    """Returns the listed files that are missing. Raises ``ValueError`` for a damaged index."""
    there = read_index(history)
    return [entry.path for entry in listed_in(history.dir) if entry not in there]


def recorded(history: History, index_only: bool) -> list[Checkpoint]:
    """Returns the surviving history's checkpoints that were saved, even if their files have gone.

    The index tells, unless it has gone too. Then the log is searched, unless ``index_only``.
    """
    try:
        listed = listed_in(history.dir)
    except (OSError, ValueError):
        listed = []
    # At a URL the log may be ahead of the files, and a checkpoint that never arrived is not lost.
    if not (listed or index_only or url_of(history.dir)):
        # A file that is there and not listed comes from a save that was killed at its very end.
        listed = [c for c in _from_log(history) if not (history.dir / c.path).exists()]
    return history.surviving(listed)


def listed_in(run_dir: Path) -> list[Checkpoint]:
    """Returns the index as it is written. Raises ``ValueError`` if it is damaged."""
    return _listed(run_dir) if inside(run_dir, INDEX).exists() else []


def _listed(run_dir: Path) -> list[Checkpoint]:
    return parse(inside(run_dir, INDEX))


def parse(path: Path) -> list[Checkpoint]:
    return _Index.model_validate_json(read_small(path)).checkpoints


def _from_log(history: History) -> list[Checkpoint]:
    by_path = {
        event.path: event
        for attempt in history.attempts.values()
        for _, _, event in read_events(attempt.path, 0, attempt.size, history.damage, metrics=False)
        if isinstance(event, Checkpoint)
    }
    return sorted(by_path.values(), key=lambda entry: entry.position)


def write_index(run_dir: Path, checkpoints: Sequence[Checkpoint]) -> None:
    text = _Index(checkpoints=sorted(checkpoints, key=lambda each: each.position)).model_dump_json(
        indent=1
    )
    write_atomically(inside(run_dir, INDEX), text.encode() + b"\n", durable=True)


def ranked(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Sorts those with a score of the latest watched name, best first. The earlier wins a tie."""
    scored = [(c.score, c) for c in checkpoints if c.score]
    # A score from before there were several candidates must not stand in for the one to be chosen.
    since = min((c.position for c in checkpoints if c.candidates), default=None)
    scored = [(score, c) for score, c in scored if since is None or c.position >= since]
    if not scored:
        return []
    latest = scored[-1][0]
    candidates = [
        (score.value if score.mode == "min" else -score.value, order, checkpoint)
        for order, (score, checkpoint) in enumerate(scored)
        if (score.name, score.mode) == (latest.name, latest.mode) and score.beats(None)
    ]
    return [checkpoint for _, _, checkpoint in sorted(candidates)]


def best_of(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    return next(iter(ranked(checkpoints)), None)


def at_step(history: History, step: int) -> Checkpoint:
    """Looks in the surviving history first, and then on the abandoned branches."""
    everything = read_index(history)
    for candidates in (history.surviving(everything), everything):
        if found := [checkpoint for checkpoint in candidates if checkpoint.step == step]:
            # The final one was taken after the loops, so going on from it would repeat what follows.
            return next((c for c in reversed(found) if "final" not in c.roles), found[-1])
    raise not_found(history.dir, f"at step {step}", everything)


def no_best(run_dir: Path, there: Sequence[Checkpoint]) -> CheckpointError:
    if names := dict.fromkeys(repr(score.name) for each in there for score in each.candidates):
        return CheckpointError(
            f"{location_of(run_dir)} has several scores to choose the best checkpoint by: "
            f"{', '.join(names)}; call run.set_goal with one, in the script or under tracker.edit"
        )
    return not_found(run_dir, "with a watched value", there)


def not_found(run_dir: Path, wanted: str, there: Sequence[Checkpoint]) -> CheckpointError:
    listed = "; ".join(f"step {c.step} ({', '.join(c.roles)}): {Path(c.path).name}" for c in there)
    advice = f"it has {listed}" if there else "it has none: they need run.attach and the plugin"
    return CheckpointError(f"{location_of(run_dir)} has no checkpoint {wanted}; {advice}")
