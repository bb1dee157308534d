"""Ends a run whose watched metric has stopped improving."""

from typing import Any

from pydantic import Field

from tracker import Run, hookimpl, plugin
from tracker.events import Alert, End, Mode, Patience, Score
from tracker.plugin import Boundary, Watch


class EarlyStop:
    """Stops training after some evaluations in a row without improvement."""

    class Options(plugin.Options):
        watch: str | None = Field(None, description="Metric to watch: the run's goal.")
        mode: Mode | None = Field(None, description="Which way is better: min or max.")
        patience: int = Field(5, ge=1, description="Evaluations without improvement that end it.")

    def __init__(self, options: Options) -> None:
        """Owns the best score so far, and the count of evaluations since it was reached."""
        self._patience = options.patience
        self._watch = Watch(options.watch, options.mode)
        self._name: str | None = None
        self._best: Score | None = None
        self._misses = 0

    def state_dict(self) -> dict[str, Any]:
        best = self._best.model_dump() if self._best else None
        return {"seen": self._watch.seen, "name": self._name, "best": best, "misses": self._misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._watch.seen, self._name, self._misses = state["seen"], state["name"], state["misses"]
        self._best = Score(**state["best"]) if state["best"] else None

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._watch.start(run)

    @hookimpl
    def on_boundary(self, run: Run, boundary: Boundary) -> None:
        if boundary.kind == "end" or (score := self._watch.read(run, boundary)) is None:
            return
        if score.name != self._name:
            self._name, self._best, self._misses = score.name, None, 0
        if score.beats(self._best):
            self._best, self._misses = score, 0
        else:
            self._misses += 1
        run.emit(Patience(used=self._misses, limit=self._patience))
        if self._misses >= self._patience:
            message = f"stopping early: {score.name} has not improved in {self._misses} evaluations"
            run.emit(Alert(kind="early_stop", message=message, level="info"))
            run.request_stop()

    @hookimpl
    def on_run_end(self, run: Run, event: End) -> None:
        self._watch.end(run, event)
