"""Where the loops are: the live value, and the form that a checkpoint stores for each rank."""

from dataclasses import dataclass, field, fields, replace
from time import perf_counter
from typing import Any, Literal, NamedTuple, Self

from tracker._run.loop.passes import Pass, SavedPass
from tracker._run.loop.rates import Given
from tracker._run.loop.rng import RandomState
from tracker._run.loop.settings import Settings
from tracker._run.loop.source import SavedSource
from tracker._run.loop.stages import SavedStage
from tracker._run.recording.sums import Sums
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
    step: int
    #: The value of the counter's ``StepSource``.
    counting: tuple[bool, bool]
    epoch: int
    stopped: bool
    uneven: bool
    #: The training pass that was under way. It is stored as ``pass``.
    open_pass: SavedPass | None
    last_pass: PassEnd | None
    source: SavedSource | None
    gradients: dict[str, list[Any]]
    rng: RandomState
    generators: list[tuple[int, Any]]
    #: The random state at the top of the epoch, where a script may draw the order of its data.
    epoch_rng: RandomState | None
    epoch_seconds: float
    total_seconds: float
    pass_numbers: dict[str, int] = field(default_factory=dict)
    #: For each of ``generators``, whether it was seen to go on from one pass to the next.
    carried: list[bool] = field(default_factory=list)
    settings: Settings = field(default_factory=dict)
    stages: dict[str, SavedStage] = field(default_factory=dict)
    rates: dict[str, Given] = field(default_factory=dict)
    #: The known reasons why a resume from here may not be exact.
    risks: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        stored = {each.name: getattr(self, each.name) for each in fields(self)}
        stored["pass"] = stored.pop("open_pass")
        return stored | {"last_pass": self.last_pass and self.last_pass.model_dump()}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        values = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        values["place"], values["open_pass"] = LoopPosition(*stored["place"]), stored["pass"]
        values["last_pass"] = stored["last_pass"] and PassEnd.model_validate(stored["last_pass"])
        return cls(**values)

    @classmethod
    def for_rank(cls, stored: list[dict[str, Any]], rank: int, size: int) -> Self:
        """On another number of ranks, ranks borrow a saved loop, but no sum is lost or repeated."""
        own = cls.from_dict(stored[rank % len(stored)])
        if len(stored) == size or own.open_pass is None:
            return own
        sums = Sums.merged(each["pass"]["sums"] for each in stored[rank::size] if each["pass"])
        return replace(own, open_pass={**own.open_pass, "sums": sums.saved()})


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
    """Owns the position in the loops and what is open there. Only its methods change it."""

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
    #: Ranks have made different numbers of training steps, so their states may differ.
    uneven: bool = False
    #: A pass that all ranks made has closed since the last boundary.
    pass_closed: bool = False
    #: There is progress that no final checkpoint holds yet.
    unsaved_progress: bool = True
    #: The checkpoint whose weights ``load_best`` has put in place of the last step's.
    loaded_best: Checkpoint | None = None

    @classmethod
    def before_resuming(cls, saved: SavedLoop) -> Self:
        """The position starts at zero, because the script runs from its top again."""
        return cls(
            epoch=saved.epoch,
            last_pass=saved.last_pass,
            total_seconds=saved.total_seconds,
            stopped=saved.stopped,
            uneven=saved.uneven,
            unsaved_progress=saved.kind != "end",
        )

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

    def close_epoch(self) -> None:
        self.open_epoch = None

    def skip_pass(self) -> None:
        self.passes_done += 1

    def move_past_main_pass(self) -> None:
        self.main_pass_over = True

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

    def record_pass_end(self, end: PassEnd, *, training: bool, needs_boundary: bool) -> None:
        self.last_pass = end
        self.uneven |= training and any(rank.steps != end.steps for rank in end.ranks)
        self.pass_closed |= needs_boundary

    def reach_checkpoint(self, saved: SavedLoop) -> None:
        """Forgets the passes that ran again on the way to the checkpoint."""
        self.last_pass, self.pass_closed = saved.last_pass, False

    def record_boundary(self, kind: BoundaryKind, *, stop: bool) -> None:
        self.pass_closed = False
        self.stopped |= stop
        self.unsaved_progress &= kind != "end"

    def record_best_loaded(self, best: Checkpoint) -> None:
        self.loaded_best = best
