"""Reads TensorBoard folders as events, for ``tracker import tensorboard``.

Restarts are resolved as TensorBoard's default loader does it: for each tag, a point at step s
drops the earlier points at s and later. A step that merely repeats within one file is no restart,
nor is a score given to ``add_hparams``. A first pass finds the survivors and a second one emits
them, so that only a few numbers per point are ever held.
"""

import hashlib
import io
import mmap
import os
import re
import struct
import tempfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from PIL import Image

from tracker import events
from tracker.errors import UsageError
from tracker.plugin import warn
from tracker_plugins.tensorboard._backend import event_pb2, hparams_pb2, types_pb2
from tracker_plugins.tensorboard._files import _checked

#: Copies a file into the new run folder, and returns its path there.
Keep = Callable[[Path], str]
Read = Callable[[Keep], Iterator[events.Event]]

_HEADER = struct.Struct("<QI")
# Where a header may begin: a length that is not 0 and fits in 32 bits.
_MAYBE_HEADER = re.compile(rb"(?s)(?=(?!\0{4}).{4}\0{4}.{4})")
_CLOCK_NAME = re.compile(r"\d{9,}\.\d+")
_MOST_NAMED = 20
_KINDS = {"simple_value": "scalars", "image": "images", "histo": "histograms"}
_NUMBERS = {
    types_pb2.DT_FLOAT: ("<f4", "float_val"),
    types_pb2.DT_DOUBLE: ("<f8", "double_val"),
    types_pb2.DT_INT32: ("<i4", "int_val"),
    types_pb2.DT_INT64: ("<i8", "int64_val"),
}


def find_runs(source: str) -> Iterator[tuple[events.Start, Read]]:
    """For each folder with event files: its ``Start``, and a function that reads the rest."""
    root = Path(os.path.abspath(source))
    folders: dict[Path, list[Path]] = {root.parent: [root]} if root.is_file() else {}
    if not root.exists():
        raise UsageError(f"{source} does not exist; give the folder you would give as --logdir")
    for folder, _, entries in os.walk(root, onerror=lambda error: warn(str(error))):
        paths = [Path(folder, entry) for entry in sorted(entries) if "tfevents" in entry]
        if files := [path for path in paths if path.is_file()]:
            folders[Path(folder)] = files
    # add_hparams puts a run's config in a subfolder named after the clock. Several are a sweep.
    clocks = defaultdict(list)
    for path in folders:
        if _CLOCK_NAME.fullmatch(path.name) and path.parent in folders:
            clocks[path.parent].append(path)
    extras = {parent: folders.pop(some[0]) for parent, some in clocks.items() if len(some) == 1}
    for path, files in sorted(folders.items()):
        if first := _first_records(files):
            name = path.name if root.is_file() else path.relative_to(root.parent).as_posix()
            times = (record.wall_time for record in first if record.wall_time > 0)
            # The same for a folder that has been moved, or has grown.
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
    records = (record for path in files for record in _records(path, problems))
    if not (first := list(islice(records, 2))):
        for problem in problems or [f"{files[0]} is empty"]:
            warn(problem)
    return first


def _records(path: Path, problems: list[str]) -> Iterator[Any]:
    """The whole records of a file. After damage it looks for the next one."""
    try:
        with path.open("rb") as file:
            if not os.fstat(file.fileno()).st_size:
                return
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        problems.append(f"{path} cannot be read: {error.strerror}")
        return
    offset, damaged = 0, []
    with data:
        while offset < len(data):
            end = _record_end(data, offset)
            if offset + _HEADER.size > len(data) or (end and end > len(data)):
                problems.append(f"{path} is cut short at byte {offset}; what came before is read")
                break
            if end and (record := _parse(data[offset + _HEADER.size : end])) is not None:
                yield record
            else:
                damaged.append(offset)
            offset = end or _next_header(data, offset + 1)
    if damaged:
        more = f" and in {len(damaged) - 1} more places" if damaged[1:] else ""
        problems.append(f"{path} is damaged at byte {damaged[0]}{more}; the rest is read")


def _record_end(data: mmap.mmap, offset: int) -> int | None:
    if offset + _HEADER.size > len(data):
        return None
    header = data[offset : offset + _HEADER.size]
    length: int = _HEADER.unpack(header)[0]
    return offset + _HEADER.size + length + 4 if _checked(header[:-4]) == header else None


def _next_header(data: mmap.mmap, offset: int) -> int:
    while found := _MAYBE_HEADER.search(data, offset):
        if _record_end(data, found.start()):
            return found.start()
        offset = found.start() + 1
    return len(data)


def _parse(body: bytes) -> Any:
    if _checked(body[:-4]) == body:
        with suppress(DecodeError):
            return event_pb2.Event.FromString(body[:-4])
    return None


def _values(path: Path, kinds: dict[str, str], problems: list[str]) -> Iterator[tuple[Any, ...]]:
    """Each record with its values and their kinds. A tensor's kind is given once per tag."""
    for record in _records(path, problems):
        values = []
        for value in record.summary.value:
            if plugin := value.metadata.plugin_data.plugin_name:
                kinds[value.tag] = plugin
            field = value.WhichOneof("value")
            values.append((_KINDS.get(field) or kinds.get(value.tag) or field or "empty", value))
        if values:
            yield record, values


def _survey(
    files: Sequence[Path], origin: str, problems: list[str]
) -> tuple[dict[Path, bytearray], dict[str, Any]]:
    """For each file, a flag per value that says whether it survives; and the hyperparameters."""
    alive = {path: bytearray() for path in files}
    flags = list(alive.values())
    # By series, the step, file and number of each surviving point.
    series: dict[tuple[str, str], array[int]] = defaultdict(lambda: array("q"))
    config: dict[str, Any] = {}
    kinds: dict[str, str] = {}
    restarted: Counter[str] = Counter()
    unplaced: Counter[str] = Counter()
    for number, path in enumerate(alive):
        scores: set[str] = set()  # add_hparams names its scores, and then writes each once
        for record, values in _values(path, kinds, problems):
            for kind, value in values:
                if kind == "hparams":
                    settings, named = _hyperparameters(value)
                    config |= settings
                    scores |= named
                    alive[path].append(False)
                    continue
                points = series[kind, value.tag]
                is_score = value.tag in scores
                scores.discard(value.tag)
                if is_score and points and points[-3] >= record.step:
                    unplaced[value.tag] += 1
                    alive[path].append(False)
                    continue
                repeats = bool(points) and (points[-3], points[-2]) == (record.step, number)
                while not repeats and points and points[-3] >= record.step:
                    flags[points[-2]][points[-1]] = False
                    del points[-3:]
                    restarted[value.tag] += 1
                points.extend((record.step, number, len(alive[path])))
                alive[path].append(True)
    if restarted:
        problems.append(
            f"{origin}: dropped {_counted(restarted, 'point')}. The step went back, which counts "
            "as a restart, as in TensorBoard; to keep every point, log with a step that only rises"
        )
    if unplaced:
        problems.append(
            f"{origin}: left out {_counted(unplaced, 'add_hparams score')}, to keep the curve "
            "of the same name"
        )
    return alive, config


def _counted(counts: Counter[str], noun: str) -> str:
    each = _some([f"{count:,} of {tag!r}" for tag, count in counts.most_common()])
    return f"{counts.total():,} {noun}{'s' * (counts.total() != 1)} ({each})"


def _some(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MOST_NAMED:,} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(items[:_MOST_NAMED]) + more


def _hyperparameters(value: Any) -> tuple[dict[str, Any], set[str]]:
    """The settings, and the tags of the scores."""
    config, scores = {}, set()
    with suppress(DecodeError):
        data = hparams_pb2.HParamsPluginData.FromString(value.metadata.plugin_data.content)
        scores = {metric.name.tag for metric in data.experiment.metric_infos}
        for name, setting in sorted(data.session_start_info.hparams.items()):
            kind = setting.WhichOneof("kind")
            plain = kind in ("number_value", "string_value", "bool_value")
            item = getattr(setting, kind) if plain else None
            whole = isinstance(item, float) and item.is_integer() and abs(item) < 2**53
            config[name] = int(item or 0) if whole else item  # the format has only floats
    return config, scores


def _read(files: Sequence[Path], start: events.Start, keep: Keep) -> Iterator[events.Event]:
    problems: list[str] = []
    origin = os.fsencode(files[0].parent).decode(errors="replace")
    alive, config = _survey(files, origin, problems)
    yield events.Config(time=start.time, values=config)
    yield events.Tags(time=start.time, tags={"imported.from": origin})
    kinds: dict[str, str] = {}
    left_out = set()
    step, time = 0, start.time
    for path, flags in alive.items():
        numbers = count()
        for record, values in _values(path, kinds, []):
            at = {"step": record.step, "time": record.wall_time}
            scalars = {}
            for kind, value in values:
                number = next(numbers)
                if number >= len(flags) or not flags[number]:  # a live file may have grown
                    continue
                step, time = max(step, record.step), max(time, record.wall_time)
                try:
                    if kind == "scalars":
                        scalars[value.tag] = _scalar(value)
                    else:
                        yield from _media(kind, value, at, keep)
                except (ValueError, LookupError, OSError, Image.DecompressionBombError) as error:
                    if getattr(error, "errno", None):
                        raise  # the disk, not the value
                    left_out.add(f"{value.tag!r} ({kind})")
            if scalars:
                yield events.Metrics(**at, values=scalars)
    if left_out:
        problems.append(f"{origin} has values that cannot be imported: {_some(sorted(left_out))}")
    for problem in problems:
        warn(problem)
        message = os.fsencode(problem).decode(errors="replace")
        yield events.Alert(step=step, time=time, kind="import", message=message)
    yield events.End(step=step, time=time, status="finished")


def _numbers(tensor: Any) -> Any:
    dtype, field = _NUMBERS[tensor.dtype]
    if tensor.tensor_content:
        return np.frombuffer(tensor.tensor_content, dtype)
    return np.array(getattr(tensor, field), dtype)


def _scalar(value: Any) -> float:
    return float(_numbers(value.tensor).item() if value.HasField("tensor") else value.simple_value)


def _media(kind: str, value: Any, at: dict[str, Any], keep: Keep) -> Iterator[events.Event]:
    if kind == "text":
        text = b"\n".join(value.tensor.string_val).decode(errors="replace")
        yield events.Text(**at, name=value.tag.removesuffix("/text_summary"), text=text)
    elif kind == "histograms":
        yield _histogram(value, at)
    elif kind == "images":
        one = value.HasField("image")
        pictures = [value.image.encoded_image_string] if one else value.tensor.string_val[2:]
        for index, data in enumerate(pictures):
            with Image.open(io.BytesIO(data), formats=["PNG"]) as picture:
                width, height = picture.size
            with tempfile.NamedTemporaryFile(suffix=".png") as file:
                file.write(data)
                file.flush()
                path = keep(Path(file.name))
            name = f"{value.tag}/{index}" if index else value.tag
            yield events.Image(**at, name=name, path=path, width=width, height=height)
    else:
        raise LookupError(kind)


def _histogram(value: Any, at: dict[str, Any]) -> events.Histogram:
    if value.HasField("histo"):
        old = value.histo
        counts = np.array(old.bucket)
        # Only right edges are stored, and the outermost may be the largest float.
        edges = np.clip([old.min, *old.bucket_limit], old.min, old.max)
        total, squares = old.sum, old.sum_squares
    else:
        left, right, counts = _numbers(value.tensor).reshape(-1, 3).T
        edges, middles = np.append(left[:1], right), (left + right) / 2
        total, squares = counts @ middles, counts @ middles**2
    first, last = np.flatnonzero(counts)[[0, -1]]
    if len(edges) != len(counts) + 1 or not np.isfinite(counts).all():
        raise ValueError("not a histogram")
    return events.Histogram(
        **at,
        name=value.tag,
        edges=edges[first : last + 2].tolist(),
        counts=[round(number) for number in counts[first : last + 1].tolist()],
        sum=total,
        sum_squares=squares,
    )
