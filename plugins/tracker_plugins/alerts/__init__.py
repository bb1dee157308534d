"""Notices trouble, and records it as ``Alert`` events that the console and a webhook pass on."""

import os
import re
import time
from collections.abc import Mapping
from functools import partial
from math import inf, isfinite
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, SecretStr

from tracker import Run, events, hookimpl, plugin
from tracker.errors import UsageError
from tracker_plugins.alerts._detectors import DataWait, Divergence
from tracker_plugins.alerts._stragglers import Stopwatch, Stragglers
from tracker_plugins.alerts._webhook import Webhook, post

_ENVIRONMENT = "TRACKER_WEBHOOK_URL"
_Level = Literal["info", "warning", "error"]
#: Matches the word "loss", as in ``val_loss``, ``Loss/train`` and ``valLoss``, but not in ``glossary``.
_LOSS = re.compile(r"((?<![a-zA-Z])(?i:loss)|Loss)(es)?(?![a-z])")
_TRAINING_LOSSES = ("loss", "train/loss", "train_loss", "train_loss_step")


class Alerts:
    """Alerts on a non-finite loss, divergence, slow data, a straggler and the end of the run."""

    class Options(plugin.Options):
        model_config = ConfigDict(hide_input_in_errors=True)

        metric: str | None = Field(
            default=None,
            description="The one name to watch. Default: the goal, and names with the word loss.",
        )
        stop_on_non_finite: bool = Field(
            default=False, description="Stop at the first boundary after a NaN or infinite loss."
        )
        divergence: float | None = Field(
            default=2.0, gt=1, description="Alert when the loss is this many times its best."
        )
        stall: float | None = Field(
            default=30.0, gt=0, le=1e7, description="The shortest wait that is called a hang."
        )
        data_wait: float | None = Field(
            default=0.5, gt=0, lt=1, description="Alert when fetching takes this share of the time."
        )
        period: float = Field(
            default=60.0,
            gt=0,
            description="Seconds over which slowness is measured, and between alerts of a kind.",
        )
        record_end: bool = Field(
            default=True, description="Record an alert at the end. A webhook gets one either way."
        )
        webhook: SecretStr | None = Field(
            default=None, description=f"A URL to post alerts to. Default: ${_ENVIRONMENT}."
        )

    def __init__(self, options: Options, *, close_timeout: float = 3.0) -> None:
        """Owns the detectors and the webhook, which gets ``close_timeout`` seconds at the end."""
        self._options, self._close_timeout = options, close_timeout
        self._url = _webhook_url(options.webhook)
        self._divergence = Divergence(options.divergence) if options.divergence else None
        self._data_wait = DataWait(options.data_wait, options.period) if options.data_wait else None
        self.stall_seconds = options.stall
        self.stall_listener = partial(post, self._url) if self._url else None
        self._stopwatch: Stopwatch | None = None
        self._stragglers = Stragglers(options.period)
        self._webhook: Webhook | None = None
        self._last_raised: dict[str, float] = {}
        #: Divergence follows one curve: the first of these to be logged.
        self._loss_names: tuple[str, ...] = _TRAINING_LOSSES
        if options.metric:  # a training pass logs "train/x" as "x"
            self._loss_names = (options.metric, options.metric.removeprefix("train/"))
        #: The phases and names whose latest value is not finite.
        self._non_finite: set[tuple[str | None, str]] = set()
        self._first_non_finite = ""

    def state_dict(self) -> dict[str, Any]:
        return {"divergence": self._divergence.state() if self._divergence else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._divergence and state["divergence"]:
            self._divergence.restore(state["divergence"])

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._last_raised.clear()
        self._stopwatch = Stopwatch() if run.world_size > 1 else None
        if self._url and run.rank == 0:
            self._webhook = Webhook(self._url, run.dir.name, run.id)

    @hookimpl
    def on_log(self, run: Run, event: events.Metrics, phase: str | None) -> None:
        values = event.values
        # If the sum is finite then so is every value, and no name has to be looked at.
        if (self._non_finite or not isfinite(sum(values.values()))) and event.n:
            self._check_finite(run, phase, values, event.step, is_own=True)
            if phase is None:  # no pass is running, so a boundary may never come
                self._stop_if_wanted(run)
        for name in self._loss_names:
            if name in values:
                self._follow_loss(run, name, event, phase)
                break

    def _follow_loss(self, run: Run, name: str, event: events.Metrics, phase: str | None) -> None:
        if self._divergence and phase in ("train", None) and event.n and not run.rank:
            self._loss_names, loss = (name,), event.values[name]
            if isfinite(loss) and (message := self._divergence.add(loss)):
                self._alert(run, "divergence", f"{name} {message}")

    @hookimpl
    def on_step(self, run: Run, progress: plugin.Progress) -> None:
        if progress.phase != "train":
            return
        if self._stopwatch:
            self._stopwatch.add(progress, run.attached)
        if self._data_wait and (message := self._data_wait.add(progress)):
            self._alert(run, "data_wait", message, is_own=True)

    @hookimpl
    def on_report(self, report: dict[str, Any]) -> None:
        if self._stopwatch:
            report["times"] = self._stopwatch.take()

    @hookimpl
    def on_record(self, run: Run, event: events.Event) -> None:
        if isinstance(event, events.Alert):
            if event.kind == "non_finite":  # another plugin may have said it, with more detail
                self._last_raised[event.kind] = time.monotonic()
                if event.rank:
                    self._note_non_finite(event.message, event.step)
            if self._webhook:
                self._webhook.send(event)
        elif isinstance(event, events.Recovery):
            self._first_non_finite = ""
        elif isinstance(event, events.PassEnd) and event.ranks and run.rank == 0:
            self._check_finite(run, event.phase, event.means, event.step, is_own=False)

    @hookimpl
    def on_boundary(self, run: Run, boundary: plugin.Boundary) -> None:
        times = [(each["rank"], each["times"]) for each in boundary.reports if "times" in each]
        if times and (found := self._stragglers.add(times, ending=boundary.kind == "end")):
            run.emit(events.Alert(kind="straggler", rank=found[0], message=found[1]))
        self._stop_if_wanted(run)

    def _stop_if_wanted(self, run: Run) -> None:
        if self._options.stop_on_non_finite and self._first_non_finite:
            run.request_stop()

    @hookimpl
    def on_run_end(self, run: Run, event: events.End) -> None:
        if self._stopwatch:
            self._stopwatch.close()
        reason = event.reason or self._first_non_finite
        message = f"run {event.status}" + (f": {reason}" if reason else "")
        succeeded = event.status == "finished" and not self._first_non_finite
        if (self._options.record_end or self._webhook) and run.rank == 0:
            self._alert(run, "end", message, "info" if succeeded else "error")
        if self._webhook:
            self._webhook.close(self._close_timeout)

    def _check_finite(
        self, run: Run, phase: str | None, values: Mapping[str, float], step: int, *, is_own: bool
    ) -> None:
        for name, value in values.items():
            if isfinite(value):
                self._non_finite.discard((phase, name))
            elif (phase, name) not in self._non_finite and self._watches(run, phase, name):
                self._non_finite.add((phase, name))
                message = f"{phase} {name} was {value}" if phase else f"{name} was {value}"
                self._note_non_finite(message, step)
                self._alert(run, "non_finite", message, "error", step, is_own=is_own)

    def _note_non_finite(self, message: str, step: int) -> None:
        self._first_non_finite = self._first_non_finite or f"{message} at step {step}"

    def _watches(self, run: Run, phase: str | None, name: str) -> bool:
        names = (name, f"{phase}/{name}")
        if self._options.metric:
            return self._options.metric in names
        return bool(_LOSS.search(name)) or run.goal.name in names

    def _alert(
        self,
        run: Run,
        kind: str,
        message: str,
        level: _Level = "warning",
        step: int | None = None,
        *,
        is_own: bool = False,
    ) -> None:
        """``is_own`` says that it is about this rank, and not about the job."""
        now = time.monotonic()
        if now - self._last_raised.get(kind, -inf) < self._options.period:
            return
        self._last_raised[kind] = now
        rank = run.rank if is_own and run.world_size > 1 else None
        message = message if rank is None else f"rank {rank}: {message}"
        run.emit(
            events.Alert(kind=kind, message=message, level=level, step=step or run.step, rank=rank)
        )


def _webhook_url(option: SecretStr | None) -> str:
    url = os.environ.get(_ENVIRONMENT, "") if option is None else option.get_secret_value()
    url = url.strip()
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if url and not valid:
        source = _ENVIRONMENT if option is None else "the alerts plugin's webhook"
        raise UsageError(f"{source} is not a URL; give one such as https://example.com/hook")
    return url
