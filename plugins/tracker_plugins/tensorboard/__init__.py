"""Writes a run as TensorBoard event files, in ``RUN/tensorboard``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tracker import hookimpl

if TYPE_CHECKING:
    from collections.abc import Sequence

    from tracker.events import Event
    from tracker.plugin import SinkContext

__all__ = ["TensorBoardSink"]


class TensorBoardSink:
    """Scalars, images, histograms, text and hyperparameters, in RUN/tensorboard."""

    def __init__(self) -> None:
        self._saved: object = None

    def load_state_dict(self, state: object) -> None:
        self._saved = state

    def state_dict(self) -> dict[str, Any]:
        return {"file": self._files.state(), "series": self._encoder.state()}

    @hookimpl
    def on_open(self, context: SinkContext) -> bool:
        from tracker_plugins.tensorboard._encoder import Encoder
        from tracker_plugins.tensorboard._files import EventFiles

        self._files = EventFiles(context)
        self._encoder = Encoder(context)
        saved = self._saved if isinstance(self._saved, dict) else {}
        if (
            not context.from_start
            and self._encoder.restore(saved.get("series"))
            and self._files.restore(saved.get("file"))
        ):
            return False
        self.on_reset()
        return not context.from_start

    @hookimpl
    def on_events(self, events: Sequence[Event]) -> None:
        self._files.make_room()  # first, so that a retry finds none of the events taken
        for event in events:
            if record := self._encoder.record(event):
                self._files.append(record)
            if record := self._encoder.hyperparameters(event):
                self._files.set_hyperparameters(record)

    @hookimpl
    def on_flush(self) -> None:
        self._files.flush()

    @hookimpl
    def on_reset(self) -> bool:
        self._files.start_over()
        self._encoder.start_over()
        return True
