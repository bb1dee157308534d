"""Recovers from a loss spike by going back to a good checkpoint, and training on with the next data."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from pydantic import Field

from tracker import Run, hookimpl, plugin
from tracker.events import Alert, Checkpoint, Metrics, Recovery
from tracker.plugin import Boundary
from tracker_plugins.guard._detector import SpikeDetector

#: A loop may log only now and then, so the metric is missed only after this many steps.
_PATIENT_STEPS = 100


@dataclass
class _State:
    """What rank 0 knows. Checkpoints keep it, so that a resumed run decides as it would have."""

    #: The step and the value of a spike that is yet to be undone.
    spike: tuple[int, float] | None = None
    #: For each good checkpoint's step: its epoch and batch, and whether it is beyond suspicion.
    saved: dict[int, tuple[tuple[int, int], bool]] = field(default_factory=dict)
    #: The recoveries in a row without progress, the step of the latest, and the lowest loss at any.
    recoveries: int = 0
    recovered_at: int | None = None
    lowest: float = math.inf
    #: The training pass's mean holds a spike, so it must not rank a checkpoint.
    spoilt_mean: bool = False
    seen_metric: bool = False


def _is_data(item: object) -> bool:
    """Whether it can be iterated over, so that its state is a position in the data."""
    from torch import nn

    iterates = hasattr(item, "__iter__") or hasattr(item, "__next__")
    return iterates and not isinstance(item, nn.Module | Mapping)


class Guard:
    """Undoes the updates around a loss spike or a non-finite loss, and skips their batches."""

    saves_checkpoints = True

    class Options(plugin.Options):
        metric: str = Field(
            "loss", description="The name that the training pass logs its loss under."
        )
        factor: float = Field(4.0, gt=1, description="A spike is this many times the recent noise.")
        check_every_steps: int = Field(10, ge=1, description="Steps between chances to recover.")
        save_every_steps: int = Field(100, ge=1, description="Most steps between good checkpoints.")
        max_recoveries: int = Field(
            10, ge=1, description="Stop after this many in a row with no progress between them."
        )
        leave: tuple[str, ...] = Field((), description="Attached names that are not put back.")

    def __init__(self, options: Options) -> None:
        """Every rank owns its losses since the last boundary, and rank 0 owns the rest."""
        self._options = options
        self._name = options.metric.removeprefix("train/")
        self._losses: list[tuple[int, float]] = []
        self._warned = False
        self._detector, self._state = SpikeDetector(options.factor), _State()

    def state_dict(self) -> dict[str, Any]:
        return {"detector": self._detector.state(), "state": asdict(self._state)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._detector.restore(state["detector"])
        self._state = _State(**state["state"])

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        run.decide_at(every=self._options.check_every_steps, start=True)

    @hookimpl
    def on_log(self, run: Run, event: Metrics, phase: str | None) -> None:
        if phase == "train" and event.n and self._name in event.values:
            self._losses.append((event.step, event.values[self._name]))

    @hookimpl
    def on_report(self, report: dict[str, Any]) -> None:
        report["guard"], self._losses = self._losses, []

    @hookimpl(tryfirst=True)  # the checkpointer must not see the scores of damaged weights
    def on_boundary(self, run: Run, boundary: Boundary) -> None:
        state = self._state
        self._look_for_spike(boundary)
        means = [name for name in boundary.values if name.startswith("train/")]
        if state.spike or (state.spoilt_mean and means):
            spoilt = boundary.values if state.spike else means
            boundary.values = {k: v for k, v in boundary.values.items() if k not in spoilt}
            state.spoilt_mean = not means and boundary.kind != "epoch"
        if run.step >= _PATIENT_STEPS or boundary.kind == "end":
            self._warn_if_idle(run)
        # Timers and signals make boundaries too. Acting there would not be the same in every run.
        routine = boundary.kind != "step" or run.step % self._options.check_every_steps == 0
        kept = {each.step for each in boundary.kept if "guard" in each.roles}
        # A fork and a run that was pruned have none, as a new run has.
        if run.attached and not (state.spike or kept or boundary.kind == "end"):
            state.saved = {}
            self._save(run, boundary, certain=True)
            return
        if not routine or not run.attached:
            return
        if state.spike:
            self._recover(run, boundary, *state.spike)
        elif boundary.kind != "end" and run.step >= self._next_save():
            self._save(run, boundary, certain=False)

    def _look_for_spike(self, boundary: Boundary) -> None:
        """Each step counts with its worst loss, since a bad batch may be on any rank."""
        worst: dict[int, float] = {}
        for report in boundary.reports:
            for step, loss in report.get("guard", ()):
                if math.isfinite(other := worst.setdefault(step, loss)):
                    worst[step] = max(loss, other) if math.isfinite(loss) else loss
        self._state.seen_metric |= bool(worst)
        for step, loss in sorted(worst.items()):
            if not self._state.spike and self._detector.is_spike(loss):
                self._state.spike = step, loss

    def _next_save(self) -> int:
        """Saves come sooner early in the run and after a recovery, so that little is lost there."""
        if not self._state.saved:
            return 0
        last = max(self._state.saved)
        interval = 0 if last == self._state.recovered_at else last // 10
        return last + max(1, min(interval, self._options.save_every_steps))

    def _save(self, run: Run, boundary: Boundary, *, certain: bool) -> None:
        saved = self._state.saved
        saved[run.step] = (run.epoch, run.batch), certain
        self._state.saved = {step: saved[step] for step in sorted(saved)[-2:]}
        boundary.save("guard", keep=2)

    def _good_checkpoint(self, boundary: Boundary, spike_step: int) -> Checkpoint | None:
        """A loss shows the damage of the step before, so the checkpoint of that step is suspect."""
        good = [
            step
            for step, (_, certain) in self._state.saved.items()
            if certain or step < spike_step - 1
        ]
        kept = [each for each in boundary.kept if "guard" in each.roles and each.step in good]
        return kept[-1] if kept else None

    def _recover(self, run: Run, boundary: Boundary, spike_step: int, value: float) -> None:
        state, what = self._state, f"{self._name} was {value:.5g} at step {spike_step}"
        if (good := self._good_checkpoint(boundary, spike_step)) is None:
            self._stop(run, f"{what}, and there is no good checkpoint to go back to")
            return
        left = self._options.leave
        names = [k for k, item in run.attached.items() if k not in left and not _is_data(item)]
        boundary.restore(good, names)
        skipped = {
            "skipped_after": state.saved[good.step][0],
            "skipped_through": (run.epoch, run.batch),
        }
        undone = {"spike_step": spike_step, "restored_step": good.step, "checkpoint": good.path}
        run.emit(Recovery.model_validate({"name": self._name, "value": value} | undone | skipped))
        steps = f"steps {good.step + 1}-{run.step} are undone, and their batches skipped"
        run.emit(Alert(kind="recovery", message=f"{what}, so {steps}"))
        state.spike, state.saved = None, {}
        calm = good.step - (state.recovered_at or 0) >= self._options.save_every_steps
        progressed = calm or self._detector.usual < state.lowest
        state.recoveries = 1 if progressed else state.recoveries + 1
        state.recovered_at, state.lowest = run.step, min(state.lowest, self._detector.usual)
        self._save(run, boundary, certain=True)
        if state.recoveries >= self._options.max_recoveries:
            self._stop(run, f"{state.recoveries} recoveries in a row brought no progress")

    def _stop(self, run: Run, reason: str) -> None:
        if not run.stopped:
            advice = "check the data, or lower the learning rate"
            run.emit(Alert(kind="guard", message=f"stopping: {reason}; {advice}", level="error"))
            run.request_stop()

    def _warn_if_idle(self, run: Run) -> None:
        if not (self._warned or (self._state.seen_metric and run.attached)):
            self._warned = True
            plugin.warn(
                f"the guard does nothing: it needs run.attach, and {self._name!r} logged in "
                "run.steps; its option metric names another"
            )
