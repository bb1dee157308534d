"""Records perplexity and PSNR, so that every back end has them and a goal can name them."""

from collections.abc import Mapping
from typing import Self

from pydantic import Field, model_validator

from tracker import Run, hookimpl, plugin
from tracker.events import Event, Metrics, PassEnd
from tracker_plugins._formulas import derived_values


class Derived:
    """Records perplexity or PSNR for each training step, and for each pass from its mean."""

    class Options(plugin.Options):
        perplexity: bool | str = Field(
            False, description="The loss to take exp of; true means loss."
        )
        psnr: bool | str = Field(False, description="The mean squared error; true means loss.")
        peak: float = Field(1.0, gt=0, description="The largest signal value, for PSNR.")

        @model_validator(mode="after")
        def _has_work(self) -> Self:
            if not (self.perplexity or self.psnr):
                raise ValueError("set perplexity or psnr to true, or to a metric's name")
            return self

    def __init__(self, options: Options) -> None:
        self._options = options

    @hookimpl
    def on_log(self, run: Run, event: Metrics, phase: str | None) -> None:
        if phase in (None, "train"):
            self._record(run, event.step, event.values, "")

    @hookimpl
    def on_record(self, run: Run, event: Event) -> None:
        # A mean of each batch's perplexity would be too high, so it comes from the pass's mean.
        if isinstance(event, PassEnd):
            self._record(run, event.step, event.means, f"{event.phase}/")

    def _record(self, run: Run, step: int, means: Mapping[str, float], prefix: str) -> None:
        options = self._options
        found = derived_values(means, options.perplexity, options.psnr, options.peak)
        if values := {prefix + name: found[name] for name in found if name not in means}:
            run.emit(Metrics(step=step, values=values))
