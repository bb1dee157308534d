"""Looks inside the attached model every so often: norms, histograms, images and its graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pydantic import Field, ImportString

from tracker import hookimpl, plugin

if TYPE_CHECKING:
    from tracker import Run
    from tracker.events import End
    from tracker_plugins.summaries._inspector import Inspector

__all__ = ["Summaries"]

_STEPS_WITHOUT_EPOCHS = 100


class Summaries:
    """Records the rate, weight and gradient norms, histograms, images and the model's graph."""

    class Options(plugin.Options):
        every_steps: int | None = Field(None, ge=1, description="Steps between summaries.")
        every_epochs: int | None = Field(
            None,
            ge=1,
            description="Epochs between summaries, taken at the epoch's first step. With neither "
            f"interval: each epoch, or every {_STEPS_WITHOUT_EPOCHS} steps in a loop without epochs.",
        )
        histograms: bool = Field(True, description="A histogram of each block's weights.")
        depth: int = Field(1, ge=1, description="How many levels down the model's blocks are.")
        bins: int = Field(64, ge=1, le=4096, description="Bins in a histogram.")
        images: int = Field(4, ge=0, le=64, description="How many images of the batch to keep.")
        graph: bool = Field(True, description="Record the model's graph, once.")
        debug: ImportString[Callable[..., Any]] | None = Field(
            None,
            description="A function, or module:callable, from (model, batch) to a mapping of "
            "numbers, images, tensors and text.",
        )

    def __init__(self, options: Options) -> None:
        self._options = options
        self._inspector: Inspector | None = None
        #: Where the latest summary was taken.
        self._step = self._epoch = 0

    def state_dict(self) -> dict[str, int]:
        return {"step": self._step, "epoch": self._epoch}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._step, self._epoch = state["step"], state["epoch"]

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        if run.rank == 0:
            from tracker_plugins.summaries._inspector import Inspector

            self._inspector = Inspector(run, self._options, lambda: self._is_due(run))

    def _is_due(self, run: Run) -> bool:
        steps, epochs = self._options.every_steps, self._options.every_epochs
        if steps is None and epochs is None:
            steps, epochs = (None, 1) if run.epoch else (_STEPS_WITHOUT_EPOCHS, None)
        if steps and run.step % steps == 0:
            return True
        return epochs is not None and run.epoch != self._epoch and run.epoch % epochs == 0

    @hookimpl
    def on_step(self, run: Run, progress: plugin.Progress) -> None:
        if self._inspector and progress.phase == "train" and self._is_due(run):
            first = self._step == 0
            self._step, self._epoch = run.step, run.epoch
            self._inspector.record_step(progress.batch, graph=first and self._options.graph)

    @hookimpl
    def on_boundary(self, run: Run, boundary: plugin.Boundary) -> None:
        if self._inspector and boundary.kind == "end" and run.step != self._step:
            graph = self._step == 0 and self._options.graph
            self._step = run.step
            self._inspector.record_weights(graph=graph)

    @hookimpl
    def on_run_end(self, event: End) -> None:
        if self._inspector:
            if event.status == "finished" and not self._inspector.models():
                plugin.warn("summaries found no model; call run.attach(model=model)")
            self._inspector.close()
            self._inspector = None
