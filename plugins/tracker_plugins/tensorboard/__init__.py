"""Writes a run as TensorBoard event files, in ``RUN/tensorboard``."""

from collections.abc import Sequence
from typing import Any

from tracker import hookimpl
from tracker.events import Event
from tracker.plugin import SinkContext


class TensorBoardSink:
    """Writes scalars, images, histograms, text and hyperparameters to RUN/tensorboard."""

    def __init__(self) -> None:
        """Owns the event files and the encoder. Both are made in ``on_open``, in the follower."""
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
        self._files.write_if_full()  # it may fail, so it runs before any event is taken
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
        self._files.reset()
        self._encoder.reset()
        return True
