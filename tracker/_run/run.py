"""``Run``: the one object that training code talks to. It checks arguments and delegates."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType, TracebackType
from typing import Any, NoReturn, Self, TypeVar

from tracker._bus import Callbacks
from tracker._checkpoints.index import best_of, not_found
from tracker._checkpoints.saver import Saver
from tracker._log.liveness import RunLock
from tracker._log.writer import LogWriter
from tracker._run import media
from tracker._run.attached import Attached
from tracker._run.decisions import Decisions
from tracker._run.gradients import Gradients
from tracker._run.hints import rates
from tracker._run.loop import Loop, PassPlan
from tracker._run.plan import Plan
from tracker._run.ranks import Ranks
from tracker._run.recorder import Recorder
from tracker._run.repeats import Repeats
from tracker._run.run_config import RunConfig
from tracker._run.session import Session, Settings
from tracker._run.source import Source
from tracker._run.values import merged, number, weight, whole
from tracker._shared.config import normalise
from tracker._shared.direction import direction
from tracker._shared.plugins import Plugin
from tracker._shared.text import encodable
from tracker.errors import CheckpointError, TrackerError, UsageError
from tracker.events import (
    Alert,
    Artifact,
    Checkpoint,
    Config,
    End,
    Event,
    Goal,
    Image,
    Mode,
    Note,
    PassEnd,
    Start,
    Supersede,
    Tags,
    Text,
)

_Batch = TypeVar("_Batch")
_FLOAT = frozenset({float})


class Run:
    """An open run. Get one from ``tracker.start``."""

    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        ranks: Ranks,
        writer: LogWriter,
        saver: Saver,
        callbacks: Callbacks,
        lock: RunLock | None,
        resumed: bool,
    ) -> None:
        self.dir: Path = plan.dir
        self.id: str = plan.run_id
        #: Whether the folder held a run already.
        self.resumed: bool = resumed
        self.rank: int = ranks.rank
        self.world_size: int = ranks.size
        self._plan, self._settings, self._ranks, self._saver = plan, settings, ranks, saver
        self._metadata = writer.metadata

        saved = plan.saved
        finished_step = None if plan.interrupted else plan.step
        repeats = Repeats(plan.supersedes, saved["repeats"] if saved else None, finished_step)
        self._recorder = recorder = Recorder(self, writer, callbacks, repeats, plan.step)
        self._config = RunConfig(plan, recorder, settings.secret_keys, ranks.rank)
        saver.announce = recorder.mail.append
        self._attached = attached = Attached(
            saved["objects"] if saved else None, Gradients(lambda: recorder.step), self._doubt
        )
        self._session = session = Session(
            self, settings, recorder, ranks, saver, lock, self._can_checkpoint, self._complete
        )
        listener, every = session.listener, settings.decide_every
        self._decisions = Decisions(
            self, recorder, ranks, attached, saver, listener, every, session.preempt
        )
        place = None
        if saved:
            from tracker._checkpoints.codec import unpack

            place = unpack(saved["ranks"][ranks.rank % len(saved["ranks"])])
            callbacks.load_states(unpack(saved["plugins"]))
        self._loop = Loop(
            self, recorder, self._decisions, ranks, attached, listener, self._doubt, place
        )

    def _begin(self, config: dict[str, Any] | None, sinks: Sequence[Plugin]) -> None:
        saved, self._plan.saved = self._plan.saved, None
        try:
            self._config.begin(config)
            self._session.begin(sinks)
            self._recorder.watched.add(self.goal.name)
            self._recorder.callbacks.call("on_run_start", self)
            self._recorder.callbacks.call("on_record", self, self._metadata.start)
            if saved and len(saved["ranks"]) != self.world_size:
                self._doubt(f"it ran on {len(saved['ranks'])} ranks and now on {self.world_size}")
            elif self._loop.uneven:
                self._doubt(
                    "ranks with uneven shards made different numbers of updates, and only rank 0's "
                    "optimizer was saved; give each rank as many training batches"
                )
        except BaseException as error:
            self._session.end(error)
            raise

    # Where the run is

    @property
    def step(self) -> int:
        """The training step that is under way, or else the last one done."""
        return self._recorder.step

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or else the last one done."""
        return self._loop.epoch

    @property
    def batch(self) -> int:
        """The batch's index in the training pass, from 0. Unlike ``enumerate``, it resumes too."""
        return self._loop.batch

    @property
    def update_due(self) -> bool:
        """Whether this batch is the last of its step, so that the optimizer should run."""
        return self._loop.update_due

    @property
    def stopped(self) -> bool:
        """Whether training was stopped early. Check it in an outer loop of your own."""
        decisions = self._decisions
        # With no loop of ours, there is no boundary to wait for.
        alone = self.world_size == 1 and not self._loop.running
        return decisions.stopped or (alone and decisions.stop_requested)

    @property
    def last_pass(self) -> PassEnd | None:
        """The latest pass to close, with its means over all ranks: for a plateau schedule."""
        return self._loop.last_pass

    @property
    def config(self) -> Mapping[str, Any]:
        """The config as recorded: plain JSON data, with secrets masked."""
        return MappingProxyType(self._metadata.config)

    @property
    def attached(self) -> Mapping[str, Any]:
        return MappingProxyType(self._attached.objects)

    @property
    def goal(self) -> Goal:
        """The metric that the checkpointer and early stop watch."""
        return self._metadata.goal or Goal(name="valid/loss", mode="min")

    # Loops

    def epochs(self, n: int, *, first: int = 1, first_step: int | None = None) -> Iterator[int]:
        """Yields 1 to ``n``, from where the run left off, until an early stop.

        To carry on from another run's weights, begin at the epoch ``first`` and its ``first_step``.
        """
        step = None if first_step is None else whole("first_step", first_step, 1)
        return self._loop.epochs(whole("n", n, 0), whole("first", first, 1), step)

    def steps(
        self,
        iterable: Iterable[_Batch],
        phase: str = "train",
        *,
        accumulate: int = 1,
        limit: int | None = None,
        until: int | None = None,
        sync: bool = True,
    ) -> Iterator[_Batch]:
        """A pass over data. At its end, each logged value's mean is recorded as ``<phase>/<name>``.

        Only the phase ``train`` advances the step and records every value. A step is ``accumulate``
        batches. ``limit`` caps this pass's steps and ``until`` ends it at that step of the run.
        ``sync=False`` marks a pass that only this rank makes. Give the same data after a resume:
        the batches already done are skipped for you.
        """
        plan = PassPlan(
            _name("phase", phase),
            whole("accumulate", accumulate, 1),
            None if limit is None else whole("limit", limit, 0),
            None if until is None else whole("until", until, 0),
            sync,
        )
        self._recorder.hints.phase(phase, self.goal.name)
        return self._loop.steps(Source(iterable), plan)

    # Recording

    def log(
        self,
        metrics: Mapping[str, Any] | None = None,
        /,
        *,
        step: int | None = None,
        n: Any = 1,
        **values: Any,
    ) -> None:
        """Records floats, NumPy scalars or one-element tensors, without waiting for any device.

        They go under their own names at ``step``, or at the current step. ``n`` weighs them in the
        means of the pass.
        """
        if metrics is not None:
            values = metrics if type(metrics) is dict and not values else merged(metrics, values)
        on_device = False
        if not _FLOAT.issuperset(map(type, values.values())):
            values = {k: v if type(v) is float else number(k, v) for k, v in values.items()}
            on_device = not _FLOAT.issuperset(map(type, values.values()))
        if type(n) is not int or not 0 <= n < 2**63:
            n = weight(n)
            on_device |= type(n) is not float
        if step is not None and (type(step) is not int or not 0 <= step < 2**63):
            step = whole("step", step)
        if values or step is not None:
            self._recorder.log(values, n, step, on_device)

    def emit(self, event: Event) -> None:
        """Records any event, with the current step and time unless it has its own.

        A ``Metrics`` event goes straight to the log, past the means of the pass. One with its own
        time is history, so the checkpointer and early stop do not take it for an evaluation.
        """
        if not isinstance(event, Event):
            raise UsageError(f"emit takes a tracker.events.Event, not a {type(event).__name__}")
        if (
            isinstance(event, Start | End | Config | Supersede | Checkpoint)
            or event.type == "header"
        ):
            raise UsageError(f"{event.type!r} events are written by the run itself")
        if isinstance(event, Goal):
            self._recorder.watched.add(event.name)
        self._recorder.emit(event)

    def log_text(self, name: str, text: str, *, step: int | None = None) -> None:
        self._emit_at(step, Text(name=_name("name", name), text=encodable(str(text))))

    def log_histogram(
        self, name: str, values: Any, *, step: int | None = None, bins: int = 64
    ) -> None:
        """Bins a tensor or array where it is. This waits for the device."""
        self._emit_at(step, media.histogram(_name("name", name), values, whole("bins", bins, 1)))

    def log_image(self, name: str, image: Any, *, step: int | None = None) -> None:
        """A tensor or array (floats from 0 to 1, or bytes), a PIL image or a matplotlib figure."""
        self._store(step, media.image, _name("name", name), image)

    def log_artifact(
        self, path: str | os.PathLike[str], name: str | None = None, *, step: int | None = None
    ) -> None:
        """Copies a file, or a folder's files, into the run."""
        for file, kept_as in media.files_of(path, name and _name("name", name)):
            self._store(step, media.artifact, file, kept_as)

    def _store(
        self, step: int | None, make: Callable[..., Image | Artifact], *arguments: Any
    ) -> None:
        if self.rank != 0:
            return  # the run shows rank 0's
        try:
            event = make(self.dir, *arguments)
        except OSError as error:
            self._recorder.writer.lost += 1
            message = f"could not keep a file in {self.dir}: {error}. Training goes on without it."
            self._recorder.hints.once(message, about="files")
        else:
            self._recorder.writer.unsynced.append(event.path)
            self._emit_at(step, event)

    def _emit_at(self, step: int | None, event: Event) -> None:
        update = {} if step is None else {"step": whole("step", step)}
        self._recorder.emit(event.model_copy(update=update))

    def tag(self, *names: str, **values: object) -> None:
        """Adds plain tags, and tags with values: ``run.tag("baseline", dataset="v2")``."""
        tags = {_name("tag", name): "" for name in names} | {k: str(v) for k, v in values.items()}
        self._recorder.emit(Tags(tags=normalise(tags, self._settings.secret_keys)))

    def note(self, text: str) -> None:
        self._recorder.emit(Note(text=encodable(str(text))))

    def update_config(self, values: object) -> None:
        """Adds top-level keys to the config. On a resume they are checked as ``start`` checks its."""
        self._config.update(values)

    # Checkpoints and decisions

    def attach(self, **objects: Any) -> None:
        """Saves these in checkpoints, and restores them now if the run is resuming from one."""
        rates_given = rates(objects)
        try:
            self._attached.add(objects)
        except CheckpointError:
            # The weights still belong to the earlier config, not to the one that does not fit them.
            if self.resumed and self.step == self._plan.step:
                self._config.revert()
            raise
        if self.resumed and self._config.changed:
            self._recorder.hints.rates_restored(rates_given, rates(objects))
        self._decisions.expect_saves(self._loop)
        self._config.count(self._attached.parameters())

    def set_goal(self, name: str, mode: Mode | None = None) -> None:
        """Has the checkpointer and early stop watch ``name`` in place of ``valid/loss``."""
        name = _name("name", name)
        self.emit(Goal(name=name, mode=direction(name, mode)))

    def decide_at(self, *, every: int | None = None, after: Iterable[str] = ()) -> None:
        """For callbacks: asks for a boundary every so many steps, or after a name is recorded."""
        if every is not None:
            self._decisions.intervals.append(whole("every", every, 1))
        self._recorder.watched.update([after] if isinstance(after, str) else after)

    def request_stop(self) -> None:
        """Ends training at the next boundary, on every rank. The epoch's other passes still run."""
        self._decisions.request(stop=True)

    def request_checkpoint(self) -> None:
        """Has the checkpointer save at the next boundary."""
        self._decisions.request(save=True)

    def load_best(self) -> None:
        """Puts the best checkpoint into the attached objects. Every rank must call it."""
        from tracker._checkpoints.state import read_checkpoint, restore

        def fetch(_: object) -> dict[str, Any] | TrackerError:
            self._saver.wait()
            try:
                if (best := best_of(self._saver.kept)) is None:
                    raise not_found(self.dir, "with a watched value", self._saver.kept)
                return dict(read_checkpoint(self.dir, best)["objects"])
            except TrackerError as error:
                return error  # every rank raises it

        if not self._loop.running:
            self._complete()  # the last evaluation may not have been judged yet
            self._loop.holds_best = True
        ranks = Ranks() if self._recorder.closed else self._ranks
        if isinstance(saved := ranks.meet("run.load_best", None, fetch), TrackerError):
            raise saved
        for name, item in self._attached.objects.items():
            if saved.get(name) is not None:
                restore(name, item, saved[name])

    def _can_checkpoint(self) -> bool:
        return self._loop.running and (bool(self._attached.objects) or self.world_size > 1)

    def _complete(self) -> None:
        self._loop.complete()

    def _doubt(self, reason: str) -> None:
        message = f"this resume is approximate: {reason}"
        if self._recorder.hints.once(message):
            self._recorder.emit(Alert(kind="inexact_resume", message=message))

    # The end

    def finish(self, error: BaseException | None = None) -> None:
        """Saves the final weights, ends the log and lets the sinks catch up. Safe to call twice.

        With ``error`` the run ends as if that had left its ``with`` block: ``killed`` for a
        ``KeyboardInterrupt``, otherwise ``failed``.
        """
        if error is not None and not isinstance(error, BaseException):
            raise UsageError(f"finish takes the exception that ended the run, not {error!r}")
        self._session.leave(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._session.leave(error)

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "a Run cannot be pickled or copied; send the values back to the process that opened it"
        )

    def __repr__(self) -> str:
        return f"<Run {str(self.dir)!r} at step {self.step}>"


def _name(what: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise UsageError(f"{what} is {value!r}; give some text")
    return encodable(value)
