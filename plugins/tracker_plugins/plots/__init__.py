"""Draws a run's learning curve, and a federated run's clients, into ``RUN/plots``."""

import time
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, ValidationError

from tracker import checkpoints, hookimpl, plugin
from tracker.errors import TrackerError
from tracker.events import Checkpoint, End, Event
from tracker.plugin import Portable
from tracker_plugins.plots._curves import MAX_SCORES, Curves
from tracker_plugins.plots._tables import clients_csv, curve_csv

_CURVE, _CLIENTS = "plots/learning_curve", "plots/clients"
#: Each drawing is followed by a pause at least this many times as long as it took.
_PAUSE_FACTOR = 20


class PlotsSink:
    """Keeps a picture of the learning curve, and its data as CSV, in RUN/plots."""

    class Options(plugin.Options):
        scores: Annotated[list[str] | None, Portable] = Field(
            None,
            max_length=MAX_SCORES,
            description="What to draw beside the loss, such as accuracy. Default: the run's goal "
            "and what validation records.",
        )
        perplexity: Annotated[bool, Portable] = Field(False, description="Also draw exp(loss).")
        classes: Annotated[int | None, Portable] = Field(
            None, ge=2, description="Sets the loss axis. Default: classes in the run's config."
        )
        interval: Annotated[float, Portable] = Field(
            10.0, ge=0, description="The least seconds between redraws of a live run."
        )

    def __init__(self, options: Options) -> None:
        """Owns the curves gathered so far, which are its saved state, and the next draw's time."""
        self._options = options
        self._saved: object = None
        self._curves = Curves(wanted=options.scores)
        self._next_draw = 0.0

    def load_state_dict(self, state: object) -> None:
        self._saved = state

    def state_dict(self) -> str:
        return self._curves.model_dump_json()

    @hookimpl
    def on_open(self, context: plugin.SinkContext) -> bool:
        self._context = context
        self._curves = Curves(wanted=self._options.scores)
        self._next_draw = 0.0
        if context.from_start:
            return False
        try:
            saved = Curves.model_validate_json(str(self._saved))
        except ValidationError:
            return True
        if saved.wanted != self._options.scores:
            return True
        self._curves = saved
        saved.undrawn |= not context.path(f"{_CURVE}.png").exists()
        return False

    @hookimpl
    def on_events(self, events: Sequence[Event]) -> None:
        for event in events:
            self._curves.add(event)
        if events and isinstance(events[-1], End):
            self._next_draw = 0.0

    @hookimpl
    def on_flush(self) -> None:
        if time.monotonic() >= self._next_draw:
            self._draw()

    @hookimpl
    def on_reset(self) -> bool:
        self._curves = Curves(wanted=self._options.scores)
        for stem in (_CURVE, _CLIENTS):
            for suffix in (".png", ".csv"):
                self._context.path(stem + suffix).unlink(missing_ok=True)
        return True

    @hookimpl
    def on_close(self) -> None:
        self._draw()

    def _draw(self) -> None:
        curves, options = self._curves, self._options
        if not curves.undrawn or not (curves.series or curves.clients):
            return
        from tracker_plugins.plots import _figures as figures

        began = time.monotonic()
        if panels := curves.panels(perplexity=options.perplexity):
            kept = self._kept()
            axis = "round" if curves.clients else "step"
            figure = figures.learning_curve(panels, kept, options.classes or curves.classes, axis)
            self._write(_CURVE, figures.png(figure), curve_csv(panels, kept))
        if curves.clients:
            figure = figures.clients(curves.clients, curves.series.get("valid/loss"))
            self._write(_CLIENTS, figures.png(figure), clients_csv(curves.clients))
        curves.undrawn = False
        now = time.monotonic()
        self._next_draw = now + max(
            options.interval, options.interval and _PAUSE_FACTOR * (now - began)
        )

    def _kept(self) -> list[Checkpoint]:
        try:
            return checkpoints.kept(self._context.dir)
        except TrackerError:  # with a damaged index, the picture is drawn without checkpoints
            return []

    def _write(self, stem: str, picture: bytes, table: bytes) -> None:
        plugin.write_atomically(self._context.path(f"{stem}.csv"), table)
        plugin.write_atomically(self._context.path(f"{stem}.png"), picture)
