"""``Run``: the one object that training code talks to. It checks arguments and delegates."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import MappingProxyType, TracebackType
from typing import Any, NoReturn, Self, TypeVar

from tracker._run import objects as loading
from tracker._run.arguments import integer, merged, numbers_in, weight
from tracker._run.arguments import text as checked_text
from tracker._run.attempt import Attempt
from tracker._run.loop.source import Source
from tracker._run.loop.steps import PassOptions
from tracker._run.recording import media, tables
from tracker._shared.config import normalise
from tracker._shared.direction import direction
from tracker._shared.text import encodable
from tracker.errors import UsageError
from tracker.events import (
    Event,
    FileEvent,
    Goal,
    Mode,
    Note,
    PassEnd,
    Tags,
    Text,
)

_Batch = TypeVar("_Batch")
_FLOAT = frozenset({float})


class Run:
    """An open run. Get one from ``tracker.start``. It owns no state."""

    dir: Path
    id: str
    #: Whether the folder held a run already.
    resumed: bool
    rank: int
    world_size: int

    def __init__(self, attempt: Attempt) -> None:
        plan, parts = attempt.plan, attempt.parts
        self.dir, self.id, self.resumed = plan.dir, plan.run_id, plan.reopened
        self.rank, self.world_size = parts.ranks.rank, parts.ranks.size
        self._attempt, self._parts, self._recorder = attempt, parts, parts.recorder

    # Where the run is

    @property
    def step(self) -> int:
        """The training step that is under way, or else the last one done."""
        return self._parts.counter.value

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or else the last one done."""
        return self._parts.state.epoch

    @property
    def batch(self) -> int:
        """The batch's index in the training pass, from 0."""
        main = self._parts.state.main_pass
        return main.source.done - 1 if main else -1

    @property
    def update_due(self) -> bool:
        """Whether this batch is the last of its step, so that the optimizer should run."""
        return self._parts.steps.update_due

    @property
    def stopped(self) -> bool:
        """Whether training was stopped early. Check it in an outer loop of your own."""
        state = self._parts.state
        # Outside `epochs` and `steps` there is no boundary to wait for.
        immediate = self.world_size == 1 and not state.running
        return state.stopped or (immediate and self._parts.boundaries.stop_requested)

    @property
    def last_pass(self) -> PassEnd | None:
        """The latest pass to close, with its means over all ranks: for a plateau schedule."""
        self._parts.steps.close_left_passes()
        return self._parts.state.last_pass

    @property
    def config(self) -> Mapping[str, Any]:
        """The config as recorded: plain JSON data, with secrets masked."""
        return MappingProxyType(self._parts.config.values)

    @property
    def attached(self) -> Mapping[str, Any]:
        return MappingProxyType(self._parts.script.objects)

    @property
    def goal(self) -> Goal:
        """The metric that the checkpointer and early stop watch."""
        return self._parts.config.goal

    # Loops

    def epochs(self, n: int, *, first: int = 1, first_step: int | None = None) -> Iterator[int]:
        """Yields 1 to ``n``, from where the run left off, until an early stop.

        To carry on from another run's weights, begin at the epoch ``first`` and its ``first_step``.
        """
        self._require_training()
        step = None if first_step is None else integer("first_step", first_step, 1)
        loop = self._parts.epochs.run(integer("n", n, 0), integer("first", first, 1), step)
        return self._attempt.guard(loop)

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
        """Makes a pass over data. At its end, each value's mean is recorded as ``<phase>/<name>``.

        Only the phase ``train`` advances the step and records every value. A step is ``accumulate``
        batches. ``limit`` caps this pass's steps and ``until`` ends it at that step of the run.
        ``sync=False`` marks a pass that only this rank makes. Give the same data after a resume:
        the batches already done are skipped for you.
        """
        options = PassOptions(
            checked_text("phase", phase),
            integer("accumulate", accumulate, 1),
            None if limit is None else integer("limit", limit, 0),
            None if until is None else integer("until", until, 0),
            sync,
        )
        if phase == "train":
            self._require_training()
        self._parts.hints.phase(phase)
        source = Source(iterable, alone=not sync)
        return self._attempt.guard(self._parts.steps.run(source, options))

    def _require_training(self) -> None:
        if self._parts.manager.lost:
            self._parts.manager.lost.require_filled()
        if self._attempt.plan.edit:
            raise UsageError(
                "an edit cannot train; give steps a phase such as 'test', or go on with "
                "tracker.start(resume=True)"
            )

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
        means of the pass. A missing value, such as None, is left out. ``{"a": {"b": 1}}`` is ``a/b``.
        """
        try:
            if metrics is not None:
                values = (
                    metrics if type(metrics) is dict and not values else merged(metrics, values)
                )
            on_device = False
            known = self._recorder.filter.known_metrics.issuperset(values)
            if not (known and _FLOAT.issuperset(map(type, values.values()))):
                values = numbers_in(values, self._parts.skipped.reject)
                known = known and self._recorder.filter.known_metrics.issuperset(values)
                on_device = not _FLOAT.issuperset(map(type, values.values()))
            if type(n) is not int or not 0 <= n < 2**63:
                n = weight(n)
                on_device |= type(n) is not float
            if step is not None and (type(step) is not int or not 0 <= step < 2**63):
                step = integer("step", step)
        except UsageError as error:
            self._parts.skipped.reject("run.log", error)
            return
        if values or step is not None:
            self._recorder.log(values, n, step, on_device, known)

    def emit(self, event: Event) -> None:
        """Records any event, with the current step and time unless it has its own.

        A ``Metrics`` event goes straight to the log, past the means of the pass. One with its own
        time is history, so the checkpointer and early stop do not take it for an evaluation.
        """
        if not isinstance(event, Event):
            raise UsageError(f"emit takes a tracker.events.Event, not a {type(event).__name__}")
        if event._reserved or event.type == "header":
            raise UsageError(f"{event.type!r} events are written by the run itself")
        if event._forwarded and self.rank:
            self._parts.watching.dog.forward(event.model_copy(update={"step": self.step}))
            return
        if isinstance(event, Goal):
            self._recorder.watched.watch([event.name])
            self._parts.manager.choose(event)
        if isinstance(event, FileEvent):
            self._recorder.emit_with_file(
                partial(media.with_stored_file, self._folder, event), None
            )
        else:
            self._recorder.emit(event)

    def log_text(self, name: str, text: str, *, step: int | None = None) -> None:
        with self._skipping_errors(name):
            self._emit_at(step, Text(name=checked_text("name", name), text=encodable(str(text))))

    def log_histogram(
        self, name: str, values: Any, *, step: int | None = None, bins: int = 64
    ) -> None:
        """Bins a tensor or array where it is. This waits for the device."""
        with self._skipping_errors(name):
            if values is not None:
                name, bins = checked_text("name", name), integer("bins", bins, 1)
                self._emit_at(step, media.histogram(name, values, bins))

    def log_image(self, name: str, image: Any, *, step: int | None = None) -> None:
        """Records a tensor or array (floats from 0 to 1, or bytes), a PIL image, a figure or a batch."""
        self._log_media(media.image, name, step, image)

    def log_table(self, name: str, rows: Any, *, step: int | None = None) -> None:
        """Records a list of mappings, a mapping of columns or a DataFrame. A cell may be a PIL image."""
        self._log_media(tables.table, name, step, rows)

    def log_audio(
        self, name: str, samples: Any, rate: int | None = None, *, step: int | None = None
    ) -> None:
        """Records floats from -1 to 1 at ``rate`` samples a second, or a sound file by its path."""
        from tracker._run.recording import clips

        self._log_media(clips.audio, name, step, samples, rate)

    def log_video(self, name: str, frames: Any, fps: float = 4, *, step: int | None = None) -> None:
        """Records a sequence of what ``log_image`` takes, or a video file by its path."""
        from tracker._run.recording import clips

        self._log_media(clips.video, name, step, frames, fps)

    def _log_media(
        self, encode: Callable[..., Any], name: str, step: int | None, data: Any, *more: Any
    ) -> None:
        with self._skipping_errors(name):
            if data is not None:
                warn = partial(self._parts.hints.once, topic=f"media {name}")
                store = partial(encode, self._folder, checked_text("name", name), data, *more, warn)
                self._recorder.emit_with_file(store, _step(step))

    def log_artifact(
        self, path: str | os.PathLike[str], name: str | None = None, *, step: int | None = None
    ) -> None:
        """Copies a file, or a folder's files, into the run."""
        with self._skipping_errors(name or path):
            for file, kept_as in media.files_of(path, name and checked_text("name", name)):
                store = partial(media.artifact, self._folder, file, kept_as)
                self._recorder.emit_with_file(store, _step(step))

    @property
    def _folder(self) -> Path:
        return self._recorder.writer.current_dir()

    @contextmanager
    def _skipping_errors(self, name: object) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self._parts.skipped.reject(name, error)

    def _emit_at(self, step: int | None, event: Event) -> None:
        update = {} if step is None else {"step": integer("step", step)}
        self._recorder.emit(event.model_copy(update=update))

    def tag(self, /, *names: str, **values: object) -> None:
        """Adds plain tags, and tags with values: ``run.tag("baseline", dataset="v2")``."""
        tags = {checked_text("tag", name): "" for name in names} | {
            k: str(v) for k, v in values.items()
        }
        self._recorder.emit(Tags(tags=normalise(tags, self._parts.config.secret_keys)))

    def note(self, text: str) -> None:
        self._recorder.emit(Note(text=encodable(str(text))))

    def update_config(self, values: object) -> None:
        """Adds top-level keys to the config. On a resume they are checked as ``start`` checks its."""
        self._parts.config.update(values)

    # Checkpoints and decisions

    def attach(self, **objects: Any) -> None:
        """Saves these in checkpoints, and restores them in place now if the run is resuming.

        Each may be anything with ``state_dict``, or a container, an array, a random generator or an
        object made of those. Each rank gets its own state back.
        """
        loading.attach(self._attempt, objects)

    def set_goal(self, name: str, mode: Mode | None = None) -> None:
        """Has the checkpointer and early stop watch ``name`` in place of the validation loss."""
        name = checked_text("name", name)
        self.emit(Goal(name=name, mode=direction(name, mode)))

    def decide_at(
        self, *, every: int | None = None, after: Iterable[str] = (), start: bool = False
    ) -> None:
        """For callbacks: asks for a boundary every so many steps, or after a name is recorded.

        ``start`` asks for one before the first training pass.
        """
        if start:
            self._parts.boundaries.add_one_at_start()
        if every is not None:
            self._parts.boundaries.add_interval(integer("every", every, 1))
        self._recorder.watched.watch([after] if isinstance(after, str) else after)

    def request_stop(self) -> None:
        """Ends training at the next boundary, on every rank. The epoch's other passes still run."""
        self._parts.boundaries.request(stop=True)

    def request_checkpoint(self) -> None:
        """Has the checkpointer save at the next boundary."""
        self._parts.boundaries.request(save=True)

    def load_best(self) -> None:
        """Puts the best checkpoint into the attached objects. Every rank must call it."""
        loading.load_best(self._attempt)

    # The end

    def finish(self, error: BaseException | None = None) -> None:
        """Saves the final weights, ends the log and lets the sinks catch up. Safe to call twice.

        With ``error`` the run ends as if that had left its ``with`` block: ``killed`` for a
        ``KeyboardInterrupt``, otherwise ``failed``.
        """
        if error is not None and not isinstance(error, BaseException):
            raise UsageError(f"finish takes the exception that ended the run, not {error!r}")
        self._attempt.finish(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._attempt.finish(error)

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "a Run cannot be pickled or copied; send the values back to the process that opened it"
        )

    def __repr__(self) -> str:
        return f"<Run {str(self.dir)!r} at step {self.step}>"

    def _repr_html_(self) -> str:
        from tracker._record.record import Record

        if not self._recorder.closed:
            self._recorder.drain()
        return Record(self.dir)._repr_html_()


def _step(step: int | None) -> int | None:
    return None if step is None else integer("step", step)
