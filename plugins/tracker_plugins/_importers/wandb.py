"""``tracker import wandb``: the ``wandb/`` folders that online and offline runs leave."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from tracker import events
from tracker.errors import UsageError
from tracker.plugin import mask_text
from tracker_plugins._importers import sources as files
from tracker_plugins._importers.wandb_file import read_records
from tracker_plugins._importers.wandb_values import by_name, media, nested

_LABELS = ("id", "name", "entity", "project", "group", "job_type", "sweep")
_PLACE = {"step": "_step", "time": "_timestamp"}


@click.command()
@files.sources_argument
@click.option("--artifacts", is_flag=True, help="Also copy the files in each run's files/ folder.")
def find_runs(sources: list[str], artifacts: bool) -> Iterator[files.Found]:
    """Import the runs in W&B's local folders, online or offline."""
    attempts: dict[tuple[str, str], dict[Path, Any]] = {}
    for source in sources:
        for path in files.files_in(source, lambda name: name.endswith(".wandb")):
            try:
                run = _first_run(path)
            except UsageError as error:
                yield files.unreadable(files.text_of(path.parent.name), error)
            else:
                attempts.setdefault((run.project, run.id), {})[path] = run
    for runs in attempts.values():
        for paths in _chains(sorted(runs, key=lambda path: (_started(runs[path]), path))):
            run = runs[paths[0]]
            identity = f"wandb:{run.project}/{run.id}@{_started(run)}"
            start = files.start_of(run.name or run.id, identity, _started(run))
            yield start, partial(_read, paths, start.time, artifacts)


def _first_run(path: Path) -> Any:
    for record in read_records(path, []):
        if record.HasField("run"):
            return record.run
    raise UsageError(f"{path} ends or is damaged before it names its run; it holds nothing to keep")


def _started(run: Any) -> float:
    return float(run.start.seconds + run.start.nanos / 1e9)


def _chains(paths: list[Path]) -> list[list[Path]]:
    """A resumed run has a file for each attempt. One that counts its steps anew is another run."""
    if len(paths) == 1:
        return [paths]
    chains: list[list[Path]] = []
    last = -1
    for path in paths:
        rows = (record.history.items for record in read_records(path, []))
        steps = [nested(row).get("_step", 0) for row in rows if row]
        if not chains or (steps and steps[0] <= last):
            chains.append([])
        chains[-1].append(path)
        last = steps[-1] if steps else last
    return chains


def _read(
    paths: Sequence[Path], started: float, artifacts: bool, copy_file: files.CopyFile
) -> Iterator[events.Event]:
    # The config comes first, so that its secrets are known when the rest is masked.
    config, run = _settings(paths)
    labels = {f"wandb.{key}": getattr(run, key) for key in _LABELS if getattr(run, key)}
    yield from files.opening(paths[0].parent, started, config, dict.fromkeys(run.tags, "") | labels)
    if run.notes:
        yield events.Note(time=started, text=run.notes)
    at: dict[str, Any] = {"step": 0, "time": started}
    problems: list[str] = []
    summary: dict[str, Any] = {}
    latest: dict[str, Any] = {}
    unused: dict[str, None] = {}
    has_goal, code = False, None
    for path in paths:
        folder, code = path.with_name("files"), None
        for record in read_records(path, problems):
            if row := nested(record.history.items):
                at = {key: row.get(theirs, at[key]) for key, theirs in _PLACE.items()}
                latest |= (values := dict(by_name(row)))
                if numbers := {n: v for n, v in values.items() if isinstance(v, int | float)}:
                    yield events.Metrics(**at, values=numbers)
                for name in (name for name in values if name not in numbers):
                    yield from (made := media(name, values[name], at, folder, copy_file))
                    unused |= {} if made else {name: None}
            nested(record.summary.items, summary)
            if not has_goal and (mode := _mode(record.metric)):
                has_goal = True
                yield events.Goal(**at, name=record.metric.name, mode=mode)
            if record.artifact.name and record.artifact.type != "run_table":
                unused[f"artifact {record.artifact.name}"] = None
            code = record.exit.code if record.HasField("exit") else code
        yield from _saved(folder, at, copy_file, unused) if artifacts else ()
    summary.pop("_wandb", None)
    yield from _own_summary(dict(by_name(summary)), latest, at)
    problems += files.left_out(paths[0].parent, "which cannot be imported", list(unused))
    yield from files.closing(problems, _end(code, at))


def _settings(paths: Sequence[Path]) -> tuple[dict[str, Any], Any]:
    """Returns the config and the run's record as they were at the end."""
    config: dict[str, Any] = {}
    run = None
    for record in (record for path in paths for record in read_records(path, [])):
        run = record.run if record.HasField("run") else run
        nested([*record.run.config.items, *record.config.items], config)
    config.pop("_wandb", None)
    return config, run


def _mode(metric: Any) -> events.Mode | None:
    """Returns the direction that ``define_metric`` gave a name, if it gave just one."""
    lower, higher = metric.goal == 1 or metric.summary.min, metric.goal == 2 or metric.summary.max
    return None if lower == higher or not metric.name else "min" if lower else "max"


def _own_summary(
    summary: dict[str, Any], latest: dict[str, Any], at: dict[str, Any]
) -> Iterator[events.Event]:
    """Records what the script set, which is whatever differs from the last logged value."""
    own = {f"summary/{n}": v for n, v in summary.items() if repr(v) != repr(latest.get(n))}
    if numbers := {name: v for name, v in own.items() if isinstance(v, int | float)}:
        yield events.Metrics(**at, values=numbers)
    if texts := {name: mask_text(v) for name, v in own.items() if isinstance(v, str)}:
        yield events.Tags(**at, tags=texts)


def _saved(
    folder: Path, at: dict[str, Any], copy_file: files.CopyFile, unused: dict[str, None]
) -> Iterator[events.Event]:
    for file in files.files_in(str(folder), lambda name: True) if folder.is_dir() else ():
        name = files.text_of(file.relative_to(folder))
        if file.is_symlink():
            unused[f"the link {name}"] = None
        elif not name.startswith("media/"):
            yield events.Artifact(**at, name=name, path=copy_file(file), size=file.stat().st_size)


def _end(code: int | None, at: dict[str, Any]) -> events.End:
    if code is None:
        return events.End(**at, status="killed", reason="W&B recorded no end")
    reason = f"exit code {code}" if code else ""
    return events.End(**at, status="failed" if code else "finished", reason=reason)
