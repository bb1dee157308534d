"""Measures how fast passes go, to estimate how long they and the run have left."""

from dataclasses import dataclass

from tracker.events import EpochEnd, PassEnd
from tracker.plugin import Progress


class Pass:
    """Owns the timing of an open pass, from the first step that this process made in it."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self._first = (progress.steps, progress.seconds, progress.data_seconds)
        #: Time in the passes that have ended inside this one.
        self.nested_seconds = 0.0

    def pace(self) -> tuple[float, float]:
        """Returns the seconds per step, and how many of them are spent waiting for data.

        The first step counts only while it is the only one: it pays for starting workers, for
        compiling, and for skipping to the place of a resume.
        """
        now, (steps, seconds, data_seconds) = self.progress, self._first
        if now.steps <= steps:
            return now.step_seconds, now.step_data_seconds
        since = now.steps - steps
        return (now.seconds - seconds) / since, (now.data_seconds - data_seconds) / since

    def seconds_per_step(self) -> float:
        """Returns the seconds per step, including each step's share of the nested passes."""
        done = self.progress.steps - self._first[0] + 1
        return self.pace()[0] + self.nested_seconds / done

    def eta(self) -> float | None:
        total = self.progress.total
        return (
            None if total is None else max(total - self.progress.steps, 0) * self.seconds_per_step()
        )


@dataclass
class _Epoch:
    training_passes: int = 0
    #: This includes the passes that are nested in them.
    training_seconds: float = 0.0
    other_seconds: float = 0.0
    #: The epoch began before a resume, so its time cannot be split into training and the rest.
    resumed: bool = False


class RunTimer:
    """Owns the open passes, outermost first, and the timing of this epoch and the earlier ones."""

    def __init__(self) -> None:
        self.passes: list[Pass] = []
        self.epochs: int | None = None
        self._epoch = _Epoch()
        self._training: Pass | None = None
        self._training_passes = 1
        #: The time that epochs spent outside training passes: validation, saving, the user's code.
        self._overhead_seconds = 0.0
        self._overhead_epochs = 0

    @property
    def has_seen_an_epoch(self) -> bool:
        """Until then the time of validation is unknown, and the run's ETA is a lower bound."""
        return self._overhead_epochs > 0

    def state(self) -> list[float]:
        return [self._overhead_seconds, self._overhead_epochs, self._training_passes]

    def restore(self, state: list[float]) -> None:
        seconds, epochs, passes = state
        self._overhead_seconds, self._overhead_epochs = seconds, int(epochs)
        self._training_passes = int(passes)

    def enter(self, progress: Progress) -> None:
        """Notes that the latest step belongs to this pass, and opens the pass if it is new."""
        if any(open_pass.progress is progress for open_pass in self.passes):
            return
        self.passes.append(Pass(progress))
        self.epochs = progress.epochs
        self._epoch.resumed |= progress.skipped > 0
        if progress.phase == "train":
            self._training = self.passes[-1]

    def end_pass(self, event: PassEnd) -> None:
        seconds = event.seconds
        for open_pass in reversed(self.passes):
            if open_pass.progress.phase == event.phase:
                self.passes.remove(open_pass)
                seconds += open_pass.nested_seconds
                break
        if self.passes:
            self.passes[-1].nested_seconds += seconds
        elif event.phase == "train":
            self._epoch.training_passes += 1
            self._epoch.training_seconds += seconds
        else:
            self._epoch.other_seconds += seconds

    def end_epoch(self, event: EpochEnd) -> None:
        epoch, self._epoch = self._epoch, _Epoch()
        complete = not epoch.resumed and epoch.training_passes > 0
        rest = max(event.seconds - epoch.training_seconds, 0.0)
        self._overhead_seconds += rest if complete else epoch.other_seconds
        self._overhead_epochs += 1
        if complete:
            self._training_passes = epoch.training_passes

    def run_eta(self, epoch: int) -> float | None:
        """Estimates the seconds to the end of the last epoch, from inside ``epoch``."""
        if self.epochs is None or self._training is None or self._training.progress.total is None:
            return None
        begun, other, left = self._epoch.training_passes, self._epoch.other_seconds, 0.0
        for open_pass in self.passes:
            left += open_pass.eta() or 0.0
        if self.passes and self.passes[0].progress.phase == "train":
            begun += 1
        elif self.passes:
            other += self.passes[0].progress.seconds + left
        per_pass = self._training.progress.total * self._training.seconds_per_step()
        passes = max(self._training_passes, begun)
        overhead = (
            self._overhead_seconds / self._overhead_epochs if self._overhead_epochs else other
        )
        if epoch <= self.epochs:
            left += (passes - begun) * per_pass + max(overhead - other, 0.0)
        return left + max(self.epochs - epoch, 0) * (passes * per_pass + overhead)
