"""Turns events into TensorBoard's records. A new kind of event needs a case in ``_fill``."""

import json
import mimetypes
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from tracker import events
from tracker.errors import LogError
from tracker.plugin import SinkContext, flatten, warn
from tracker_plugins.tensorboard._markdown import markdown_table, markdown_text
from tracker_plugins.tensorboard._protos import DATA_TYPES, GraphDef, HParams, Layout, Record

_HYPERPARAMETERS_TAG = "_hparams_/session_start_info"
_LAYOUT_TAG = "custom_scalars__config__"
_RESERVED_TAGS = (
    _HYPERPARAMETERS_TAG,
    _LAYOUT_TAG,
    "_hparams_/session_end_info",
    "_hparams_/experiment",
    "",
)
_OVERLAID = ("clients/loss", "client_costs/compute_seconds", "client_costs/communication_seconds")
_MAX_FILE_BYTES = 32 * 2**20
_LARGEST_EXACT_INTEGER = 2**53
_GRAPH_VERSION = 22


class _Series(BaseModel):
    #: Maps a kind of value, and then a name, to its TensorBoard tag.
    tags: dict[str, dict[str, str]] = Field(default_factory=dict)
    #: Counts the events of each type that is plotted against its count rather than the step.
    counts: dict[str, int] = Field(default_factory=dict)


class Encoder:
    """Owns the tags and counts given out so far, so the same history gives the same records."""

    def __init__(self, context: SinkContext) -> None:
        self._context = context
        self.reset()

    def reset(self) -> None:
        self._series = _Series()
        self._taken = set(_RESERVED_TAGS)

    def state(self) -> dict[str, Any]:
        return self._series.model_dump()

    def restore(self, state: object) -> bool:
        try:
            self._series = _Series.model_validate(state)
        except ValidationError:
            return False
        for tags in self._series.tags.values():
            self._taken.update(tags.values())
        return True

    def record(self, event: events.Event) -> bytes | None:
        """Returns the event as a record, unless TensorBoard has no place for it."""
        record = Record(wall_time=event.time)
        try:
            record.step = event.step
            self._fill(record, event)
        except (OSError, LogError, ValueError) as error:
            warn(f"tensorboard: left out the {event.type} event at step {event.step}: {error}")
            return None
        return record.SerializeToString() if record.graph_def or record.summary.value else None

    def hyperparameters(self, event: events.Event) -> bytes | None:
        """Returns the record that puts a config in the HParams dashboard."""
        if not isinstance(event, events.Config) or not event.values:
            return None
        data = HParams()
        for key, setting in flatten(event.values).items():
            slot = data.session_start_info.hparams[key]
            if isinstance(setting, bool):
                slot.bool_value = setting
            elif isinstance(setting, float) or (
                isinstance(setting, int) and abs(setting) <= _LARGEST_EXACT_INTEGER
            ):
                slot.number_value = setting
            else:
                slot.string_value = setting if isinstance(setting, str) else _json(setting)
        record = Record(wall_time=event.time)
        plugin = record.summary.value.add(tag=_HYPERPARAMETERS_TAG).metadata.plugin_data
        plugin.plugin_name = "hparams"
        plugin.content = data.SerializeToString(deterministic=True)
        return bytes(record.SerializeToString())

    def _fill(self, record: Any, event: events.Event) -> None:
        match event:
            case events.Metrics():
                self._scalars(record, "scalar", event.values)
            case events.SystemSample():
                self._use_count_as_step(record, event)
                readings = {f"system/{name}": value for name, value in event.values.items()}
                self._scalars(record, "system", readings)
            case events.ClientResult():
                self._client(record, event)
            case events.RoundEnd():
                counts = event.model_dump(include={"clients", "failed", "examples"})
                values = {
                    f"round/{k}": v for k, v in (counts | _cost_breakdown(event.costs)).items()
                }
                values |= {f"all_rounds/{k}": v for k, v in _cost_breakdown(event.total).items()}
                self._scalars(record, "round", values)
            case events.ClientFailure():
                text = f"round {event.step}: {event.client}: {event.kind}: {event.message}"
                self._add_run_text(record, event, "client failures", text)
            case events.Image():
                self._image(record, event)
            case events.Video() if event.path.endswith(".gif"):
                self._image(record, event)  # the Images tab plays it
            case events.Audio():
                audio = record.summary.value.add(tag=self._tag("audio", event.name)).audio
                audio.sample_rate, audio.num_channels = event.rate, event.channels
                audio.length_frames, audio.encoded_audio_string = (
                    event.frames,
                    self._read(event.path),
                )
                audio.content_type = mimetypes.guess_type(event.path)[0] or "audio/wav"
            case events.Video():
                text = (
                    f"TensorBoard cannot play this video. It is {event.path} in the run's folder."
                )
                self._text(record, self._tag("video file", event.name), text)
            case events.Table():
                table = markdown_table(json.loads(self._read(event.path)))
                self._markdown(record, self._tag("table", event.name), table)
            case events.Output():
                self._add_run_text(record, event, "output", event.text)
            case events.Graph():
                record.graph_def = _graph(event)
            case events.Layers():
                values = {
                    f"layers/{reading}/{event.name}/{block}": value
                    for reading, column in event.values.items()
                    for block, value in zip(event.blocks, column, strict=True)
                    if value is not None
                }
                self._scalars(record, "layers", values)
            case events.Histogram():
                self._histogram(record, event)
            case events.Text():
                self._text(record, self._tag("text", event.name), event.text)
            case events.Config() if event.values:
                self._add_run_text(record, event, "config", _json(event.values, indent=2))
            case events.Note():
                self._add_run_text(record, event, "notes", f"step {event.step}: {event.text}")
            case events.Alert():
                text = f"step {event.step}: {event.level}: {event.message}"
                self._add_run_text(record, event, "alerts", text)

    def _tag(self, kind: str, name: str) -> str:
        """A tag holds one kind of value, so a name that another kind has taken gets a suffix."""
        tags = self._series.tags.setdefault(kind, {})
        if name not in tags:
            tag = name
            while tag in self._taken:
                tag += f" ({kind})"
            self._taken.add(tag)
            tags[name] = tag
        return tags[name]

    def _use_count_as_step(self, record: Any, event: events.Event) -> None:
        """Numbers events of which a step can have several, since TensorBoard would keep only one."""
        counts = self._series.counts
        record.step = counts[event.type] = counts.get(event.type, 0) + 1

    def _scalars(self, record: Any, kind: str, values: Mapping[str, float]) -> None:
        known, add = self._series.tags.setdefault(kind, {}), record.summary.value.add
        for name, value in values.items():
            add(tag=known.get(name) or self._tag(kind, name), simple_value=value)

    def _client(self, record: Any, event: events.ClientResult) -> None:
        if "client" not in self._series.tags:
            _add_client_layout(record)
        client = event.client.replace("%", "%25").replace("/", "%2F")  # keeps the tags distinct
        costs = {"examples": event.examples, **event.costs.model_dump()}
        values = {f"clients/{name}/{client}": value for name, value in event.values.items()}
        values |= {f"client_costs/{name}/{client}": value for name, value in costs.items()}
        self._scalars(record, "client", values)

    def _read(self, relative: str) -> bytes:
        path = self._context.path(relative)
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"{relative} is over 32 MiB")
        return path.read_bytes()

    def _image(self, record: Any, event: events.Image | events.Video) -> None:
        png = self._read(event.path)
        image = record.summary.value.add(tag=self._tag(event.type, event.name)).image
        image.width, image.height, image.encoded_image_string = event.width, event.height, png

    def _histogram(self, record: Any, event: events.Histogram) -> None:
        filled = [index for index, count in enumerate(event.counts) if count]
        if not filled:
            return
        if len(event.edges) != len(event.counts) + 1:
            raise ValueError("it needs one more edge than it has counts")
        # TensorBoard drops empty bins at the ends and takes min and max for the outer edges.
        first, end = filled[0], filled[-1] + 1
        histogram = record.summary.value.add(tag=self._tag("histogram", event.name)).histo
        histogram.min, histogram.max = event.edges[first], event.edges[end]
        histogram.num = sum(event.counts)
        histogram.sum, histogram.sum_squares = event.sum, event.sum_squares
        histogram.bucket_limit.extend(event.edges[first + 1 : end + 1])
        histogram.bucket.extend(event.counts[first:end])

    def _add_run_text(self, record: Any, event: events.Event, name: str, text: str) -> None:
        self._use_count_as_step(record, event)
        self._text(record, self._tag("run", name), text)

    def _text(self, record: Any, tag: str, text: str) -> None:
        self._markdown(record, tag, markdown_text(text))

    def _markdown(self, record: Any, tag: str, markdown: str) -> None:
        value = record.summary.value.add(tag=tag)
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = DATA_TYPES["DT_STRING"].number
        value.tensor.string_val.append(markdown.encode())


def _graph(event: events.Graph) -> bytes:
    graph = GraphDef()
    graph.versions.producer = _GRAPH_VERSION
    for node in event.nodes:
        added = graph.node.add(name=node.name, op=node.operation, input=node.inputs)
        if node.shape is not None:
            shape = added.attr["_output_shapes"].list.shape.add()
            for size in node.shape:
                shape.dim.add(size=size)
    return bytes(graph.SerializeToString(deterministic=True))


def _cost_breakdown(costs: events.Costs) -> dict[str, float]:
    less_copy = costs.seconds - costs.copy_seconds
    return costs.model_dump() | {
        "seconds_less_copy": less_copy,
        "seconds_less_copy_and_communication": less_copy - costs.communication_seconds,
    }


def _add_client_layout(record: Any) -> None:
    """Adds charts with all clients' curves together to the Custom Scalars dashboard."""
    layout = Layout()
    category = layout.category.add(title="clients")
    for group in _OVERLAID:
        category.chart.add(title=group.partition("/")[2]).multiline.tag.append(f"^{group}/[^/]*$")
    value = record.summary.value.add(tag=_LAYOUT_TAG)
    value.metadata.plugin_data.plugin_name = "custom_scalars"
    value.tensor.dtype = DATA_TYPES["DT_STRING"].number
    value.tensor.string_val.append(layout.SerializeToString())


def _json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)
