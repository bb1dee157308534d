"""Decodes the summaries in an event file into numbers and events."""

import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from PIL import Image

from tracker import events
from tracker_plugins.tensorboard._protos import DATA_TYPES, HParams
from tracker_plugins.tensorboard._records import read_records

#: Copies a file into the new run folder, and returns its path there.
CopyFile = Callable[[Path], str]

_KINDS = {"simple_value": "scalars", "image": "images", "histo": "histograms"}
_NUMBERS = {
    DATA_TYPES["DT_FLOAT"].number: ("<f4", "float_val"),
    DATA_TYPES["DT_DOUBLE"].number: ("<f8", "double_val"),
    DATA_TYPES["DT_INT32"].number: ("<i4", "int_val"),
    DATA_TYPES["DT_INT64"].number: ("<i8", "int64_val"),
}


def read_values(
    path: Path, kinds: dict[str, str], problems: list[str]
) -> Iterator[tuple[Any, ...]]:
    """Yields each record with its values and their kinds. A file gives a tag's kind only once."""
    for record in read_records(path, problems):
        values = []
        for value in record.summary.value:
            if plugin := value.metadata.plugin_data.plugin_name:
                kinds[value.tag] = plugin
            field = value.WhichOneof("value")
            values.append((_KINDS.get(field) or kinds.get(value.tag) or field or "empty", value))
        if values:
            yield record, values


def hyperparameters(value: Any) -> tuple[dict[str, Any], set[str]]:
    """Returns the hyperparameters in a summary, and the tags of the scores that it names."""
    config, scores = {}, set()
    with suppress(DecodeError):
        data = HParams.FromString(value.metadata.plugin_data.content)
        scores = {metric.name.tag for metric in data.experiment.metric_infos}
        for name, setting in sorted(data.session_start_info.hparams.items()):
            kind = setting.WhichOneof("kind")
            plain = kind in ("number_value", "string_value", "bool_value")
            item = getattr(setting, kind) if plain else None
            integral = isinstance(item, float) and item.is_integer() and abs(item) < 2**53
            config[name] = int(item or 0) if integral else item  # the format has only floats
    return config, scores


def _numbers(tensor: Any) -> Any:
    dtype, field = _NUMBERS[tensor.dtype]
    if tensor.tensor_content:
        return np.frombuffer(tensor.tensor_content, dtype)
    return np.array(getattr(tensor, field), dtype)


def scalar(value: Any) -> float:
    return float(_numbers(value.tensor).item() if value.HasField("tensor") else value.simple_value)


def media(kind: str, value: Any, at: dict[str, Any], copy_file: CopyFile) -> Iterator[events.Event]:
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
                path = copy_file(Path(file.name))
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
