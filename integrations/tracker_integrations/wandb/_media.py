"""W&B's media classes. Each copies its data when it is made, and is recorded when it is logged."""

import io
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from tracker import events
from tracker_integrations._adapters import pictures
from tracker_integrations._adapters.session import Session
from tracker_integrations._adapters.unsupported import absent_attribute, skip, tolerant


class Media:
    caption: str | None = None
    _usable = True

    def record(self, session: Session, name: str, step: int) -> None:
        if self._usable:
            self._record(session, name, step)
        if self._usable and self.caption:
            session.call("log_text", f"{name}/caption", self.caption, step=step)

    def _record(self, session: Session, name: str, step: int) -> None:
        raise NotImplementedError

    def _take(self, convert: Callable[[], Any]) -> Any:
        try:
            return convert()
        except Exception as error:
            self._usable = False
            return skip(f"wandb.{type(self).__name__}", error)

    def __getattr__(self, name: str) -> Any:
        return absent_attribute(f"wandb.{type(self).__name__}", name)


class Image(Media):
    def __init__(
        self, data_or_path: Any, mode: str | None = None, caption: str | None = None, **options: Any
    ) -> None:
        self.caption = caption
        self.image = self._take(lambda: _picture(data_or_path, options.get("normalize", True)))
        for overlay in filter(options.get, ("boxes", "masks")):
            skip(f"wandb.Image({overlay}=...)")

    def _record(self, session: Session, name: str, step: int) -> None:
        session.call("log_image", name, self.image, step=step)


def _picture(data: Any, normalize: bool) -> PIL.Image.Image:
    if isinstance(data, Image | PIL.Image.Image):
        return (data.image if isinstance(data, Image) else data).copy()
    if isinstance(data, str | os.PathLike):
        with PIL.Image.open(os.fspath(data)) as file:
            return file.copy()
    figure = data if hasattr(data, "savefig") else getattr(data, "figure", None)
    if figure is not None:
        return pictures.drawn(figure)  # type: ignore[no-any-return]
    array = pictures.to_array(data)
    if array.ndim == 2:
        axes = "HW"
    else:
        channels_first = array.shape[-3] in (1, 3, 4) and (
            hasattr(data, "detach") or array.shape[-1] not in (1, 3, 4)
        )
        axes = ("NCHW" if channels_first else "NHWC")[-array.ndim :]
    array = pictures.grid(pictures.arranged(array, axes, "NHWC"))
    if array.dtype != np.uint8:
        array = np.nan_to_num(array.astype(np.float64))
        if normalize and array.min() < 0:
            array = (array - array.min()) / (np.ptp(array) or 1)
        scale = 255 if normalize and array.max() <= 1 else 1
        array = (array * scale).clip(0, 255).astype(np.uint8)
    return PIL.Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)


class Histogram(Media):
    def __init__(self, sequence: Any = None, np_histogram: Any = None, num_bins: int = 64) -> None:
        self.histogram: list[int] = []
        self.bins: list[float] = []
        self._event = self._take(lambda: self._binned(sequence, np_histogram, num_bins))

    def _binned(self, sequence: Any, binned: Any, bins: int) -> events.Histogram:
        left_out = 0
        if binned is None:
            values = pictures.to_array(sequence).astype(np.float64).ravel()
            points = values[np.isfinite(values)]
            counts, edges = np.histogram(points, bins)
            weights, left_out = np.ones(len(points)), len(values) - len(points)
        else:
            counts, edges = map(pictures.to_array, binned)
            points, weights = (edges[1:] + edges[:-1]) / 2, counts
        self.histogram, self.bins = counts.tolist(), edges.tolist()
        return events.Histogram(
            name="",
            edges=self.bins,
            counts=self.histogram,
            sum=(weights * points).sum(),
            sum_squares=(weights * points**2).sum(),
            non_finite=left_out,
        )

    def _record(self, session: Session, name: str, step: int) -> None:
        session.call("emit", self._event.model_copy(update={"name": name, "step": step}))


class Table(Media):
    def __init__(
        self,
        columns: Sequence[Any] | None = None,
        data: Any = None,
        rows: Any = None,
        dataframe: Any = None,
        **options: Any,
    ) -> None:
        data = next((each for each in (dataframe, data, rows) if each is not None), [])
        if hasattr(data, "itertuples"):
            columns, data = data.columns, data.itertuples(index=False, name=None)
        self.columns = list(("Input", "Output", "Expected") if columns is None else columns)
        self.data: list[list[Any]] = self._take(lambda: [list(row) for row in data]) or []

    def add_data(self, *data: Any) -> None:
        if len(data) == len(self.columns):
            self.data.append(list(data))
        else:
            skip(
                "wandb.Table.add_data", f"it has {len(data)} values for {len(self.columns)} columns"
            )

    add_row = add_data

    @tolerant("wandb.Table")
    def add_column(self, name: Any, data: Iterable[Any], optional: bool = False) -> None:
        values = list(data)
        rows = self.data or [[None] * len(self.columns) for _ in values]
        self.data = [[*row, value] for row, value in zip(rows, values, strict=True)]
        self.columns.append(name)

    def get_column(self, name: Any, convert_to: str | None = None) -> Any:
        values = [row[self.columns.index(name)] for row in self.data]
        return np.array(values) if convert_to == "numpy" else values

    def get_dataframe(self) -> Any:
        import pandas

        return pandas.DataFrame(self.data, columns=self.columns)

    def iterrows(self) -> Iterator[tuple[int, list[Any]]]:
        return enumerate(self.data)

    def _record(self, session: Session, name: str, step: int) -> None:
        cells = {
            column: [_cell(row[index]) for row in self.data]
            for index, column in enumerate(self.columns)
        }
        session.call("log_table", name, cells, step=step)


def _cell(value: Any) -> Any:
    if isinstance(value, Image | Html):
        return value.image if isinstance(value, Image) else value.html
    if isinstance(value, Media):
        return skip(f"wandb.{type(value).__name__} in a table")
    return value


class _Clip(Media):
    """Holds an array, or the bytes of a file that the script may delete before it is logged."""

    _method = ""

    def _load(self, source: Any, kind: str | None, convert: Callable[[Any], Any]) -> None:
        self._suffix = ""
        if isinstance(source, str | os.PathLike):
            self._suffix, self._data = Path(source).suffix, self._take(Path(source).read_bytes)
        elif isinstance(source, io.BytesIO):
            self._suffix, self._data = f".{kind or 'gif'}", source.getvalue()
        else:
            self._data = self._take(lambda: convert(source))

    def _record_at(self, rate: Any, session: Session, name: str, step: int) -> None:
        if not self._suffix:
            return session.call(self._method, name, self._data, rate, step=step)
        with tempfile.NamedTemporaryFile(suffix=self._suffix) as file:
            Path(file.name).write_bytes(self._data)
            return session.call(self._method, name, Path(file.name), step=step)


class Audio(_Clip):
    _method = "log_audio"

    def __init__(
        self, data_or_path: Any, sample_rate: int | None = None, caption: str | None = None
    ) -> None:
        self.caption, self._rate = caption, sample_rate
        self._load(data_or_path, "wav", pictures.to_array)

    def _record(self, session: Session, name: str, step: int) -> None:
        self._record_at(self._rate, session, name, step)


class Video(_Clip):
    _method = "log_video"

    def __init__(
        self,
        data_or_path: Any,
        caption: str | None = None,
        fps: float | None = None,
        format: str | None = None,
    ) -> None:
        self.caption, self._fps = caption, fps or 4
        self._load(data_or_path, format, _frames)

    def _record(self, session: Session, name: str, step: int) -> None:
        self._record_at(self._fps, session, name, step)


def _frames(data: Any) -> list[Any]:
    array = pictures.to_array(data)
    # W&B takes the values of any type as bytes.
    array = array.clip(0, 255).astype(np.uint8) if array.max() > 1 else array
    return pictures.frames(array, "NTCHW"[-max(array.ndim, 4) :])


class Html(Media):
    """It is recorded as text."""

    def __init__(self, data: Any, *args: Any, **options: Any) -> None:
        self.html = self._take(lambda: _text_of(data))

    def _record(self, session: Session, name: str, step: int) -> None:
        session.call("log_text", name, self.html, step=step)


def _text_of(data: Any) -> str:
    if hasattr(data, "read"):
        return str(data.read())
    is_file = str(data).endswith(".html") and os.path.isfile(data)
    return Path(data).read_text() if is_file else str(data)
