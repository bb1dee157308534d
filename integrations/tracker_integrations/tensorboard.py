"""torch's and tensorboardX's ``SummaryWriter``, recorded in a run."""

import os
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from tracker._shared.files import run_path
from tracker._shared.foreign import loaded
from tracker._shared.urls import parse_url
from tracker.events import Histogram
from tracker_integrations._adapters import pictures, writers
from tracker_integrations._adapters.session import Session
from tracker_integrations._adapters.unsupported import absent_attribute, skip, tolerant

__all__ = ["SummaryWriter"]

_tolerant = tolerant("SummaryWriter")


class SummaryWriter:
    """Records in the run at ``log_dir``, or under ``tracker run`` in the script's own.

    It takes either library's arguments. Those that tune their files and queues have no effect.
    """

    def __init__(self, log_dir: Any = None, comment: str = "", *args: Any, **kwargs: Any) -> None:
        usual = f"runs/{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}"
        self.log_dir = self.logdir = os.fspath(log_dir or kwargs.get("logdir") or usual)
        on = kwargs.get("write_to_disk", True)
        if on and not parse_url(self.log_dir):
            Path(self.log_dir).mkdir(parents=True, exist_ok=True)  # scripts save their files here
        self._place = writers.Place(run_path(self.log_dir), on)
        self._curves: set[str] = set()
        self._default_step: int | None = None

    def _at(self, tag: str, step: Any) -> tuple[Session, str, int]:
        session, name = self._place.find(tag)
        step = self._default_step if step is None else step
        return session, name, session.default_step(name) if step is None else step

    def _call(self, method: str, tag: str, step: Any, *data: Any, **options: Any) -> None:
        session, name, step = self._at(tag, step)
        session.call(method, name, *data, step=step, **options)

    def add_scalar(
        self, tag: str, scalar_value: Any, global_step: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        try:
            if global_step is None:
                session, name, global_step = self._at(tag, None)
            else:  # this is the hot path, and is spared a call
                session, name = self._place.find(tag)
            self._curves.add(tag)
            session.log("tensorboard", {name: scalar_value}, global_step)
        except Exception as error:
            skip("SummaryWriter.add_scalar", error)

    @_tolerant
    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        for tag, value in tag_scalar_dict.items():
            self.add_scalar(f"{main_tag}/{tag}", value, global_step)

    @_tolerant
    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any] | None = None,
        *args: Any,
        global_step: Any = None,
        **kwargs: Any,
    ) -> None:
        # The two libraries take the step in different places.
        step = next((each for each in args if isinstance(each, int)), global_step)
        self._place.find("")[0].call("update_config", hparam_dict)
        for tag, value in (metric_dict or {}).items():
            # TensorBoard keeps these apart from a curve of the same name.
            self.add_scalar(f"hparam/{tag}" if tag in self._curves else tag, value, step)
            self._curves.discard(f"hparam/{tag}")

    @_tolerant
    def add_text(
        self, tag: str, text_string: str, global_step: Any = None, walltime: float | None = None
    ) -> None:
        self._call("log_text", tag, global_step, text_string)

    @_tolerant
    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        count = bins if isinstance(bins, int) else max_bins or 64
        self._call("log_histogram", tag, global_step, values, bins=count)

    @_tolerant
    def add_histogram_raw(
        self,
        tag: str,
        min: float,
        max: float,
        num: int,
        sum: float,
        sum_squares: float,
        bucket_limits: Any,
        bucket_counts: Any,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        session, name, step = self._at(tag, global_step)
        buckets = list(zip(map(float, bucket_limits), map(int, bucket_counts), strict=True))
        event = Histogram(
            name=name,
            step=int(step),
            edges=sorted([float(min), *(limit for limit, _ in buckets)]),
            counts=[count for _, count in buckets],
            sum=float(sum),
            sum_squares=float(sum_squares),
        )
        session.call("emit", event)

    @_tolerant
    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        picture = pictures.grid(pictures.arranged(img_tensor, dataformats, "NHWC"))
        self._call("log_image", tag, global_step, picture)

    @_tolerant
    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        if isinstance(img_tensor, list) and "N" not in dataformats:
            dataformats = f"N{dataformats}"
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    @_tolerant
    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: Any = None,
        *args: Any,
        dataformats: str = "CHW",
        **kwargs: Any,
    ) -> None:
        skip("the boxes of SummaryWriter.add_image_with_boxes")
        self.add_image(tag, img_tensor, global_step, dataformats=dataformats)

    @_tolerant
    def add_figure(
        self,
        tag: str,
        figure: Any,
        global_step: Any = None,
        close: bool = True,
        walltime: float | None = None,
    ) -> None:
        figures = figure if isinstance(figure, list) else [figure]
        self.add_image(tag, list(map(pictures.drawn, figures)), global_step, dataformats="NHWC")
        if close and (pyplot := loaded("matplotlib.pyplot")):
            for each in figures:
                pyplot.close(each)

    @_tolerant
    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: Any = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        self._call("log_audio", tag, global_step, snd_tensor, sample_rate)

    @_tolerant
    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: Any = None,
        fps: float = 4,
        walltime: float | None = None,
        dataformats: str = "NTCHW",
    ) -> None:
        self._call("log_video", tag, global_step, pictures.frames(vid_tensor, dataformats), fps)

    @contextmanager
    def use_metadata(self, *, global_step: Any = None, walltime: Any = None) -> Iterator[Self]:
        outer, self._default_step = self._default_step, global_step
        try:
            yield self
        finally:
            self._default_step = outer

    def get_logdir(self) -> str:
        return str(self.log_dir)

    def flush(self) -> None:
        """Every call is in the log when it returns."""

    def close(self) -> None:
        self._place.release(sys.exception())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._place.release(error)

    def _get_file_writer(self) -> "_FileWriter":
        return _FileWriter(self)

    def __getattr__(self, name: str) -> Any:
        if name == "file_writer":
            return self._get_file_writer()
        if not name.startswith(("add_", "export_")):
            raise AttributeError(f"SummaryWriter has no attribute {name!r}")
        return absent_attribute("SummaryWriter", name)


class _FileWriter:
    """Takes the summaries that Lightning and others build themselves, mostly for hyperparameters."""

    def __init__(self, writer: SummaryWriter) -> None:
        self._writer = writer
        self.get_logdir, self.flush = writer.get_logdir, writer.flush

    @_tolerant
    def add_summary(self, summary: Any, global_step: Any = None, walltime: Any = None) -> None:
        from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData

        for value in summary.value:
            if value.HasField("simple_value"):
                self._writer.add_scalar(value.tag, value.simple_value, global_step)
            elif value.metadata.plugin_data.plugin_name == "hparams":
                data = HParamsPluginData.FromString(value.metadata.plugin_data.content)
                fields = data.session_start_info.hparams.items()
                if config := {key: _plain(field) for key, field in sorted(fields)}:
                    self._writer.add_hparams(config)
            else:
                skip(f"the summary {value.tag!r}")

    def __getattr__(self, name: str) -> Any:
        return absent_attribute("SummaryWriter.file_writer", name)


def _plain(field: Any) -> Any:
    value = getattr(field, field.WhichOneof("kind") or "string_value")
    return int(value) if isinstance(value, float) and value.is_integer() else value
