"""Looks inside the attached model every so often: norms, histograms, images and its graph."""

import math
from typing import TYPE_CHECKING

from tracker import Run, hookimpl, plugin
from tracker.events import Alert, End, Metrics
from tracker_plugins.summaries._options import STEPS_WITHOUT_EPOCHS, SummariesOptions

if TYPE_CHECKING:
    from tracker_plugins.summaries._inspector import Inspector


class Summaries:
    """Records the rate, weight and gradient norms, histograms, images and the model's graph."""

    Options = SummariesOptions

    def __init__(self, options: SummariesOptions) -> None:
        """Owns the step and epoch of the latest summary, which decide when the next is due."""
        self._options = options
        self._inspector: Inspector | None = None
        self._tracer: plugin.Tracer | None = None
        self._step = self._epoch = 0
        self._non_finite = False

    def state_dict(self) -> dict[str, int]:
        return {"step": self._step, "epoch": self._epoch}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._step, self._epoch = state["step"], state["epoch"]

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        from tracker_plugins.summaries._inspector import Inspector

        self._inspector = Inspector(run, self._options, lambda: self._is_due(run))
        if self._options.trace and run.rank == 0:
            self._tracer = plugin.Tracer(run.log_artifact)

    def _is_due(self, run: Run) -> bool:
        steps, epochs = self._options.every_steps, self._options.every_epochs
        if steps is None and epochs is None:
            steps, epochs = (None, 1) if run.epoch else (STEPS_WITHOUT_EPOCHS, None)
        if steps and run.step % steps == 0:
            return True
        return epochs is not None and run.epoch != self._epoch and run.epoch % epochs == 0

    @hookimpl
    def on_batch(self, progress: plugin.Progress) -> None:
        if self._options.layers and self._inspector and progress.phase == "train":
            self._inspector.begin_step()

    @hookimpl(tryfirst=True)  # the alerts plugin then leaves out its own alert, which says less
    def on_log(self, run: Run, event: Metrics, phase: str | None) -> None:
        if not (self._options.layers and self._inspector and phase == "train" and event.n):
            return
        losses = {name: value for name, value in event.values.items() if "loss" in name.lower()}
        bad = [f"train {name} was {v}" for name, v in losses.items() if not math.isfinite(v)]
        if (
            bad
            and not self._non_finite
            and (block := self._inspector.first_non_finite_block(event.step))
        ):
            message = f"{bad[0]}; the first non-finite output came from block {block!r}"
            run.emit(Alert(step=event.step, kind="non_finite", message=message, level="error"))
        self._non_finite = bool(bad) if losses else self._non_finite

    @hookimpl
    def on_step(self, run: Run, progress: plugin.Progress) -> None:
        if self._tracer and progress.phase == "train":
            self._tracer.save(f"step-{run.step}")
        if self._inspector and progress.phase == "train" and self._is_due(run):
            first = self._step == 0
            self._step, self._epoch = run.step, run.epoch
            if self._inspector.takes_part():
                self._inspector.record_step(progress.batch, graph=first and self._options.graph)
            if self._tracer:
                self._tracer.start()

    @hookimpl
    def on_boundary(self, run: Run, boundary: plugin.Boundary) -> None:
        due = boundary.kind == "end" and run.step != self._step
        # This hook runs on rank 0 alone, which cannot read sharded weights without the others.
        if due and self._inspector and not self._inspector.is_sharded():
            graph = self._step == 0 and self._options.graph
            self._step = run.step
            self._inspector.record_weights(graph=graph)

    @hookimpl
    def on_run_end(self, run: Run, event: End) -> None:
        if self._tracer:
            self._tracer.stop()
        if self._inspector:
            if run.rank == 0 and event.status == "finished" and not self._inspector.models():
                plugin.warn("summaries found no model; call run.attach(model=model)")
            self._inspector.close()
            self._inspector = None
