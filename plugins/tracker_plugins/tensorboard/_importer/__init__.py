"""Reads TensorBoard folders as events, for ``tracker import tensorboard``.

A first pass finds the points that survive restarts and a second one emits them, so that only a few
numbers per point are ever held.
"""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import click
from PIL import Image

from tracker import events
from tracker.errors import UsageError
from tracker.plugin import warn
from tracker_plugins.tensorboard._importer.restarts import find_survivors, listed
from tracker_plugins.tensorboard._importer.values import CopyFile, media, read_values, scalar
from tracker_plugins.tensorboard._records import read_records

_TIMESTAMP_NAME = re.compile(r"\d{9,}\.\d+")


@click.command()
@click.argument("logdir")
def find_runs(logdir: str) -> Iterator[Any]:
    """Import each folder of event files under LOGDIR."""
    root = Path(os.path.abspath(logdir))
    folders: dict[Path, list[Path]] = {root.parent: [root]} if root.is_file() else {}
    if not root.exists():
        raise UsageError(f"{logdir} does not exist; give the folder you would give as --logdir")
    tree = () if root.is_file() else os.walk(root, onerror=lambda error: warn(str(error)))
    for folder, _, entries in tree:
        # A name ends in the writer's number, and the tenth writer comes after the ninth.
        entries.sort(key=lambda entry: (entry.rpartition(".")[0], len(entry), entry))
        paths = [Path(folder, entry) for entry in entries if "tfevents" in entry]
        if files := [path for path in paths if path.is_file()]:
            folders[Path(folder)] = files
    # add_hparams puts a run's config in a subfolder named after the clock. Several are a sweep.
    hparams_folders = defaultdict(list)
    for path in folders:
        if _TIMESTAMP_NAME.fullmatch(path.name) and path.parent in folders:
            hparams_folders[path.parent].append(path)
    extras = {
        parent: folders.pop(some[0]) for parent, some in hparams_folders.items() if len(some) == 1
    }
    for path, files in sorted(folders.items()):
        if first := _first_records(files):
            name = path.name if root.is_file() else path.relative_to(root.parent).as_posix()
            times = (record.wall_time for record in first if record.wall_time > 0)
            # The id stays the same if the folder is moved or grows.
            identity = hashlib.sha256(os.fsencode(files[0].name))
            identity.update(b"".join(record.SerializeToString() for record in first))
            start = events.Start(
                time=min(times, default=0.0),
                run_id=identity.hexdigest()[:32],
                attempt=1,
                name=os.fsencode(name).decode(errors="replace"),
            )
            yield start, partial(_read, files + extras.get(path, []), start)


def _first_records(files: Sequence[Path]) -> list[Any]:
    problems: list[str] = []
    records = (record for path in files for record in read_records(path, problems))
    if not (first := list(islice(records, 2))):
        for problem in problems or [f"{files[0]} is empty"]:
            warn(problem)
    return first


def _read(
    files: Sequence[Path], start: events.Start, copy_file: CopyFile
) -> Iterator[events.Event]:
    problems: list[str] = []
    origin = os.fsencode(files[0].parent).decode(errors="replace")
    survives, config = find_survivors(files, origin, problems)
    yield events.Config(time=start.time, values=config)
    yield events.Tags(time=start.time, tags={"imported.from": origin})
    kinds: dict[str, str] = {}
    left_out = set()
    step, time = 0, start.time
    for path, flags in survives.items():
        numbers = count()
        for record, values in read_values(path, kinds, []):
            at = {"step": record.step, "time": record.wall_time}
            scalars = {}
            for kind, value in values:
                number = next(numbers)
                if number >= len(flags) or not flags[number]:  # a live file may have grown
                    continue
                step, time = max(step, record.step), max(time, record.wall_time)
                try:
                    if kind == "scalars":
                        scalars[value.tag] = scalar(value)
                    else:
                        yield from media(kind, value, at, copy_file)
                except (ValueError, LookupError, OSError, Image.DecompressionBombError) as error:
                    if getattr(error, "errno", None):
                        raise  # the disk failed, and the value may be fine
                    left_out.add(f"{value.tag!r} ({kind})")
            if scalars:
                yield events.Metrics(**at, values=scalars)
    if left_out:
        problems.append(f"{origin} has values that cannot be imported: {listed(sorted(left_out))}")
    for problem in problems:
        warn(problem)
        message = os.fsencode(problem).decode(errors="replace")
        yield events.Alert(step=step, time=time, kind="import", message=message)
    yield events.End(step=step, time=time, status="finished")
