"""Where the loops are: the live value, and the form that a checkpoint stores for each rank."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from time import perf_counter
from typing import Any, Literal, NamedTuple, Self

from tracker._run.loop.passes import Pass, SavedPass
from tracker._run.loop.source import SavedSource
from tracker._state import rng
from tracker._state.rng import RandomState
from tracker.events import Checkpoint, PassEnd

BoundaryKind = Literal["step", "epoch", "end"]


class LoopPosition(NamedTuple):
    """A point in the script's loops. A later point compares as greater."""

    epochs_done: int = 0
    in_epoch: bool = False
    #: The training passes that are done in this epoch, or since the last one.
    passes_done: int = 0


@dataclass(frozen=True)
class SavedLoop:
    """One rank's loop at a boundary. The field names are the keys in a checkpoint."""

    kind: BoundaryKind
    place: LoopPosition
    epoch: int
    stopped: bool
    #: The training pass that was under way.
    open_pass: SavedPass | None
    last_pass: PassEnd | None
    source: SavedSource | None
    rng: RandomState
    #: The random state at the top of the epoch, where a script may draw the order of its data.
    epoch_rng: RandomState | None
    epoch_seconds: float
    total_seconds: float
    pass_numbers: dict[str, int]

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        values = {each.name: stored[each.name] for each in fields(cls)}
        values["last_pass"] = stored["last_pass"] and PassEnd.model_validate(stored["last_pass"])
        values["place"] = LoopPosition(*stored["place"])
        return cls(**values)


@dataclass
class OpenEpoch:
    #: The ``n`` of ``run.epochs(n)``.
    total: int
    began: float
    rng: RandomState
    #: When a ``break`` or an exception left its body.
    left_at: float | None = None


@dataclass
class LoopState:
    """Owns the position in the loops and what is open there."""

    epochs_done: int = 0
    passes_done: int = 0
    #: The epoch under way, or else the last one done.
    epoch: int = 0
    open_epoch: OpenEpoch | None = None
    #: The open passes, outermost first.
    passes: list[Pass] = field(default_factory=list)
    #: The latest training pass that was not nested in another.
    main_pass: Pass | None = None
    #: Whether the next training pass, or the end of the epoch, has come since ``main_pass``.
    main_pass_over: bool = False
    last_pass: PassEnd | None = None
    total_seconds: float = 0.0
    #: A boundary has decided that training ends.
    stopped: bool = False
    #: A pass that all ranks made has closed since the last boundary.
    pass_closed: bool = False
    #: There is progress that no final checkpoint holds yet.
    unsaved_progress: bool = True
    #: The checkpoint whose weights ``load_best`` has put in place of the last step's.
    loaded_best: Checkpoint | None = None

    #: The kind of the latest boundary.
    boundary: BoundaryKind = "end"
    #: The random state as the latest loop ended, until another begins.
    rng_at_end: RandomState | None = None
    #: The count of passes over each ``Resumable``. The loader's own would end with the process.
    pass_numbers: Counter[str] = field(default_factory=Counter)
    #: The loop as a checkpoint has it, until the resume is live.
    target: SavedLoop | None = None
    #: The saved position in the data, until the first training pass has taken it.
    saved_source: SavedSource | None = None

    def state_dict(self) -> dict[str, Any]:
        saved = self.target or self._as_saved(self.boundary)
        if self.target and saved.kind == "epoch":  # nothing was trained, and the run has ended
            saved = replace(saved, kind="end")
        return vars(saved) | {"last_pass": saved.last_pass and saved.last_pass.model_dump()}

    def _as_saved(self, kind: BoundaryKind) -> SavedLoop:
        main, epoch = self.main_pass, self.open_epoch if kind == "step" else None
        place = LoopPosition(self.epochs_done, epoch is not None, self.passes_done)
        open_pass = main.saved() if main and not main.closed else None
        if main and kind == "end" and not (main.complete or self.main_pass_over):
            # `until`, a stop or a break ended it, so a longer run goes on within this same pass.
            place = place._replace(passes_done=place.passes_done - 1)
            open_pass = main.saved(sums=False)
        return SavedLoop(
            kind=kind,
            place=place,
            epoch=self.epoch,
            stopped=self.stopped and kind != "end",
            open_pass=open_pass,
            last_pass=self.last_pass,
            source=main.source.saved(mid_pass=bool(open_pass)) if main else self.saved_source,
            rng=self.rng_at_end or rng.capture(),
            epoch_rng=epoch.rng if epoch else None,
            epoch_seconds=perf_counter() - epoch.began if epoch else 0.0,
            total_seconds=self.total_seconds,
            pass_numbers=dict(self.pass_numbers),
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The position stays at zero, because the script runs from its top again."""
        self.target = saved = SavedLoop.from_dict(state)
        self.epoch, self.last_pass, self.stopped = saved.epoch, saved.last_pass, saved.stopped
        self.total_seconds, self.unsaved_progress = saved.total_seconds, saved.kind != "end"
        self.saved_source, self.pass_numbers = saved.source, Counter(saved.pass_numbers)

    @property
    def position(self) -> LoopPosition:
        return LoopPosition(self.epochs_done, self.open_epoch is not None, self.passes_done)

    @property
    def running(self) -> bool:
        """Whether a boundary is on its way."""
        in_epoch = self.open_epoch is not None and self.open_epoch.left_at is None
        return in_epoch or any(each.training and not each.left for each in self.passes)

    @property
    def left_open(self) -> bool:
        """Whether an epoch or a training pass has begun and has not been closed."""
        return self.open_epoch is not None or any(each.training for each in self.passes)

    def skip_epochs_to(self, done: int) -> None:
        if done > self.epochs_done:
            self.epochs_done, self.passes_done = done, 0

    def begin_epoch(self, epoch: OpenEpoch) -> None:
        self.open_epoch, self.epoch, self.passes_done = epoch, self.epochs_done + 1, 0

    def complete_epoch(self) -> float:
        """Counts the open epoch as done and returns its seconds. It stays open for its boundary."""
        assert self.open_epoch is not None
        seconds = (self.open_epoch.left_at or perf_counter()) - self.open_epoch.began
        self.total_seconds += seconds
        self.epochs_done, self.passes_done = self.epoch, 0
        self.main_pass_over = self.unsaved_progress = True
        return seconds

    def skip_stage(self, epochs_done: int | None) -> None:
        """Moves past a loop of epochs, or with None past a training pass."""
        if epochs_done is None:
            self.passes_done += 1
        else:
            self.skip_epochs_to(epochs_done)
            self.epoch = epochs_done

    def open_pass(self, new: Pass, *, main: bool) -> None:
        self.passes.append(new)
        if main:
            self.main_pass, self.unsaved_progress = new, True
            self.main_pass_over, self.loaded_best = False, None

    def close_pass(self) -> Pass:
        closed = self.passes.pop()
        closed.closed = True
        self.passes_done += closed is self.main_pass
        return closed

    def reach_checkpoint(self) -> None:
        """Forgets the passes that ran again on the way to the checkpoint."""
        assert self.target is not None
        saved, self.target, self.pass_closed = self.target, None, False
        self.last_pass, self.pass_numbers = saved.last_pass, Counter(saved.pass_numbers)
        self.epoch = self.epoch if self.open_epoch else saved.epoch

    def record_boundary(self, kind: BoundaryKind, *, stop: bool) -> None:
        self.boundary, self.pass_closed = kind, False
        self.stopped |= stop
        self.unsaved_progress &= kind != "end"
