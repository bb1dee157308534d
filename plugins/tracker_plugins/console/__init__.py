"""Shows progress: live bars on a terminal or in a notebook, plain lines anywhere else."""

import math
import sys
import time
from collections.abc import Callable
from typing import Any, TextIO

from tracker import Run, events, hookimpl
from tracker.plugin import Progress, location_of, printable
from tracker_plugins.console import _text
from tracker_plugins.console._display import Background, Display, Lines, Notebook, is_terminal
from tracker_plugins.console._meters import Meters
from tracker_plugins.console._options import ConsoleOptions
from tracker_plugins.console._pace import Pass, RunTimer
from tracker_plugins.console._resume import ResumeCheck
from tracker_plugins.console._terminal import Terminal

_TERMINAL_INTERVAL = 0.2
_NOTEBOOK_INTERVAL = 0.5
#: The run gives these alerts as warnings itself.
_WARNED_OF = ("inexact_resume", "skipped_values")


class Console:
    """Shows progress, with smoothed values and the ETA of the pass and of the run."""

    Options = ConsoleOptions

    def __init__(
        self,
        options: ConsoleOptions | None = None,
        *,
        stream: TextIO | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Owns the display, the meters of each phase and the estimate of the time that is left."""
        self._options = options or ConsoleOptions()
        self._every = self._options.every_steps or 0
        self._stream = stream
        self._clock = clock
        self._display: Display | None = None
        self._live = False
        self._interval = self._options.interval
        self._started = 0.0
        self._due = math.inf
        self._resume_check: ResumeCheck | None = None
        self._reset()

    def _reset(self) -> None:
        #: Each phase has its own, since values from a device may arrive while a nested pass runs.
        self._meters: dict[str | None, Meters] = {}
        self._timer = RunTimer()
        self._current_pass: Progress | None = None
        self._has_passes = False
        self._last_pass_end: events.PassEnd | None = None
        self._patience: list[str] = []
        self._client_losses: dict[str, float] = {}
        self._printed_step = 0

    def state_dict(self) -> dict[str, Any]:
        meters = [[phase, meters.state()] for phase, meters in self._meters.items()]
        return {"meters": meters, "pace": self._timer.state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for phase, saved in state["meters"]:
            self._meters[phase] = Meters(self._options)
            self._meters[phase].restore(saved)
        self._timer.restore(state["pace"])

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        stream = self._stream or getattr(sys, self._options.stream)
        if run.rank != 0 or stream is None:
            return
        if self._stream is None and _in_notebook():
            self._display, self._live, self._interval = Notebook(), True, _NOTEBOOK_INTERVAL
        elif is_terminal(stream):
            self._display = Background(Terminal(stream), live=True)
            self._live, self._interval = True, _TERMINAL_INTERVAL
        else:
            self._display = Background(Lines(stream), live=False)
        if self._every and not self._live:
            self._interval = math.inf
        self._started = self._clock()
        self._due = self._started + self._interval
        self._resume_check = ResumeCheck(run)
        resumed = f", resumed at step {run.step}" if run.resumed else ""
        self._print_line(printable(f"run {location_of(run.dir)}{resumed}"))

    @hookimpl
    def on_log(self, run: Run, event: events.Metrics, phase: str | None) -> None:
        try:
            meters = self._meters[phase]
        except KeyError:
            meters = self._meters[phase] = Meters(self._options)
        meters.add(event.values, event.n)
        if phase is None and not self._has_passes:
            if self._every and self._line_is_due(event.step):
                self._print_line(str(self._row_without_pass(run, event.step)))
            if self._clock() >= self._due:
                self._show([self._row_without_pass(run, event.step)])

    @hookimpl
    def on_step(self, run: Run, progress: Progress) -> None:
        if progress is not self._current_pass:
            self._current_pass, self._has_passes = progress, True
            self._timer.enter(progress)
        if self._every and progress.phase == "train" and self._line_is_due(run.step):
            self._print_line(str(self._row(run, self._timer.passes[-1])))
        if self._clock() >= self._due:
            passes = self._timer.passes if self._live else self._timer.passes[-1:]
            self._show([self._row(run, open_pass) for open_pass in passes])

    @hookimpl
    def on_record(self, run: Run, event: events.Event) -> None:
        if self._display is None:
            if isinstance(event, events.PassEnd):
                self._reset()
            return
        match event:
            case events.PassEnd():
                self._timer.end_pass(event)
                self._meters.pop(event.phase, None)
                self._current_pass, self._last_pass_end = None, event
                title = self._title(event.epoch, event.phase)
                self._print_line(_text.finished_pass(title, event, self._options))
                if ranks := _text.rank_times(event.ranks):
                    self._print_line(ranks)
            case events.Metrics() if (ended := self._last_pass_end) and ended.step == event.step:
                if scores := _scores(ended, event):
                    title = self._title(ended.epoch, ended.phase)
                    self._print_line(
                        str(_text.Row(title, [], _text.mean_values(scores, self._options)))
                    )
            case events.EpochEnd():
                self._timer.end_epoch(event)
                times = [f"in {_text.short_duration(event.seconds)}", self._elapsed()]
                if event.epoch != self._timer.epochs:
                    times += self._run_eta(event.epoch + 1)
                title = self._title(event.epoch, "done")
                meters = self._meters.pop(None, None)
                means = {name: m.global_avg for name, m in meters.read().items()} if meters else {}
                values = _text.mean_values(means, self._options) + _text.learning_rates(
                    run.attached
                )
                self._print_line(str(_text.Row(title, times, values)))
            case events.Patience():
                self._patience = [f"patience {event.used}/{event.limit}"] if event.used else []
                if event.used:
                    self._print_line(f"no improvement at step {event.step}  {self._patience[0]}")
            case events.ClientResult() if "loss" in event.values:
                self._client_losses[event.client] = event.values["loss"]
            case events.RoundEnd():
                self._print_line(_text.finished_round(event))
                if self._client_losses:
                    self._print_line(_text.client_losses(self._client_losses))
                    self._client_losses = {}
            case events.ClientFailure():
                why = f"{event.kind}: {event.message}"
                self._print_line(
                    printable(f"round {event.step}: client {event.client} is left out ({why})")
                )
            case events.Alert() if event.kind not in _WARNED_OF:
                self._print_line(printable(f"{event.level} at step {event.step}: {event.message}"))

    @hookimpl
    def on_boundary(self, run: Run) -> None:
        self._check_resume(run, ending=False)

    def _check_resume(self, run: Run, *, ending: bool) -> None:
        if self._resume_check and (message := self._resume_check.message(run.step, ending=ending)):
            self._print_line(printable(message))

    @hookimpl
    def on_run_end(self, run: Run, event: events.End) -> None:
        self._check_resume(run, ending=True)
        reason = f" ({printable(event.reason)})" if event.reason else ""
        title = f"{event.status} at step {run.step}{reason}"
        self._print_line(str(_text.Row(title, [self._elapsed()], self._values(None))))
        if self._display:
            self._display.close()
        self._display, self._due = None, math.inf
        self._reset()

    def _line_is_due(self, step: int) -> bool:
        due = step % self._every == 0 and step != self._printed_step
        self._printed_step = step
        return due and self._display is not None

    def _print_line(self, line: str) -> None:
        if self._display:
            self._display.print_line(line)

    def _show(self, rows: list[_text.Row]) -> None:
        self._due = self._clock() + self._interval
        if self._display:
            self._display.show(rows)

    def _title(self, epoch: int, subject: str) -> str:
        of_epochs = f"/{self._timer.epochs}" if self._timer.epochs else ""
        return (f"epoch {epoch}{of_epochs} " if epoch else "") + printable(subject)

    def _elapsed(self) -> str:
        return f"elapsed {_text.duration(self._clock() - self._started)}"

    def _run_eta(self, epoch: int) -> list[str]:
        seconds = self._timer.run_eta(epoch)
        if seconds is None:
            return []
        return [f"run ETA {_text.duration(seconds)}{'' if self._timer.has_seen_an_epoch else '+'}"]

    def _values(self, phase: str | None) -> list[str]:
        meters = self._meters.get(phase)
        if meters is None:
            return []
        fields = _text.meter_values(meters.read(), self._options)
        if not self._live and (total := meters.end_interval()) is not None:
            fields.append(f"total loss {total:.6g}")
        return fields

    def _row(self, run: Run, open_pass: Pass) -> _text.Row:
        progress, eta = open_pass.progress, open_pass.eta()
        times = [] if eta is None else [f"ETA {_text.duration(eta)}"]
        innermost = open_pass is self._timer.passes[-1]
        if innermost:
            times += [*self._run_eta(run.epoch), self._elapsed()]
        times += _text.pace(*open_pass.pace())
        if innermost:
            times += _text.device_memory()
        of_total = "" if progress.total is None else f"/{progress.total}"
        title = f"{self._title(run.epoch, progress.phase)} {progress.steps}{of_total}"
        done = min(progress.steps / progress.total, 1.0) if progress.total else None
        state = self._training_state(run) if progress.phase == "train" else []
        return _text.Row(title, times, self._values(progress.phase) + state, done)

    def _row_without_pass(self, run: Run, step: int) -> _text.Row:
        times = [self._elapsed(), *_text.device_memory()]
        return _text.Row(f"step {step}", times, self._values(None) + self._training_state(run))

    def _training_state(self, run: Run) -> list[str]:
        logged = any("lr" in meters.read() for meters in self._meters.values())
        return ([] if logged else _text.learning_rates(run.attached)) + self._patience


def _scores(ended: events.PassEnd, event: events.Metrics) -> dict[str, float]:
    """Picks out a pass's values that came after its line was printed, such as a dataset's AUC."""
    prefix = f"{ended.phase}/"
    own = {k.removeprefix(prefix): v for k, v in event.values.items() if k.startswith(prefix)}
    return {name: value for name, value in own.items() if name not in ended.means}


def _in_notebook() -> bool:
    # Another thread may be half way through importing IPython.
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    return hasattr(get_shell(), "kernel")
