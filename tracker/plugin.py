"""What plugins are handed and may build on. The hooks are in ``tracker.hooks``."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict

from tracker._lazy import load_lazily
from tracker._shared.config import flatten
from tracker._shared.direction import direction, validation_goals
from tracker._shared.files import inside, write_atomically
from tracker._shared.plugins import Portable
from tracker._shared.secrets import is_secret, mask_text
from tracker._shared.text import choices, printable, spreadsheet_safe, warn
from tracker._shared.urls import location_of
from tracker.errors import UsageError
from tracker.events import Checkpoint, End, Goal, Mode, Role, Score

__all__ = [
    "Boundary",
    "Digest",
    "Evaluation",
    "Options",
    "Portable",
    "Progress",
    "Retry",
    "SinkContext",
    "Tracer",
    "Watch",
    "block_of",
    "choices",
    "flatten",
    "is_secret",
    "location_of",
    "mask_text",
    "printable",
    "spreadsheet_safe",
    "tensors_in",
    "thin",
    "unwrap",
    "validation_goals",
    "warn",
    "write_atomically",
    "write_weights",
]

if TYPE_CHECKING:
    from tracker._shared.digests import Digest
    from tracker._shared.models import block_of, tensors_in, unwrap
    from tracker._shared.thin import thin
    from tracker._shared.tracing import Tracer
    from tracker._shared.weights import write_weights
else:  # these import torch or NumPy, which a sink's process seldom needs
    _HOMES = dict.fromkeys(["block_of", "tensors_in", "unwrap"], "._shared.models")
    _HOMES |= {"thin": "._shared.thin", "Tracer": "._shared.tracing"}
    _HOMES |= {"write_weights": "._shared.weights", "Digest": "._shared.digests"}
    __getattr__, __dir__ = load_lazily(__name__, _HOMES)


class Options(BaseModel):
    """The base of a plugin's ``Options``. Field descriptions appear in ``tracker plugins``."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Retry(Exception):
    """Raised by a sink whose back end is away for now.

    ``after`` is the least pause in seconds. ``progressed`` says that part of the work got through,
    so the back end is flaky rather than down, and the pauses start again from the shortest.
    """

    def __init__(self, message: str, *, after: float = 0.0, progressed: bool = False) -> None:
        super().__init__(message)
        self.after = after
        self.progressed = progressed


@dataclass(frozen=True)
class SinkContext:
    """The run that a sink is about to be fed."""

    dir: Path
    #: Use this, not ``Start.run_id``: a fork's history begins with its parent's events.
    run_id: str
    #: The number of the run's latest attempt.
    attempt: int
    #: Delivery begins at the first event, so earlier output is about to be repeated.
    from_start: bool

    def path(self, relative: str) -> Path:
        """Returns a path in the run folder. Raises ``LogError`` if it leads out, by ``..`` or a link."""
        return inside(self.dir, relative)


@dataclass(slots=True)
class Progress:
    """How far a pass has got. One object serves the whole pass and is updated in place."""

    phase: str
    #: The ``n`` of ``run.epochs(n)``, if the pass is inside one.
    epochs: int | None = None
    #: Steps that the pass will have, if known.
    total: int | None = None
    #: Steps done in this pass. ``skipped`` of them were done before a resume.
    steps: int = 0
    skipped: int = 0
    #: Seconds in this pass, less nested passes and checkpoints, and those spent waiting for data.
    seconds: float = 0.0
    data_seconds: float = 0.0
    #: The same for the latest step alone.
    step_seconds: float = 0.0
    step_data_seconds: float = 0.0
    #: The latest batch. Do not keep it.
    batch: Any = None


@dataclass
class Evaluation:
    """Watched names have just been recorded, and the weights are still those that were scored."""

    values: Mapping[str, float]
    #: The checkpoints of the surviving history, oldest first.
    kept: Sequence[Checkpoint]
    #: The score of the weights that are held for the next boundary. Set it to have these held.
    held: Score | None
    #: The same as in a ``Boundary``.
    candidates: Sequence[Score] = ()


@dataclass
class Boundary:
    """A point where the run's state is consistent, so that it can be ranked, saved or stopped."""

    kind: Literal["step", "epoch", "end"]
    #: The latest value of each watched name that was recorded since the previous boundary. A callback
    #: may replace this mapping, to keep a score from those that come after it.
    values: Mapping[str, float]
    #: Someone called ``run.request_checkpoint``, or a signal is about to end the run.
    checkpoint_requested: bool
    #: The checkpoints of the surviving history, oldest first, one still being written included.
    kept: Sequence[Checkpoint]
    #: What ``on_report`` gave on any rank since the previous boundary. Each has the key ``rank``.
    reports: Sequence[Mapping[str, Any]] = ()
    #: The score of the weights that ``on_score`` had held. Saving ``best`` with it saves those.
    held: Score | None = None
    #: If the run has several validation scores and no goal, these are the latest ones.
    candidates: Sequence[Score] = ()
    _candidates: Sequence[Score] = field(default=(), init=False)
    _restore: tuple[Checkpoint, tuple[str, ...]] | None = field(default=None, init=False)
    _keep: dict[Role, int | None] = field(default_factory=dict, init=False)
    _score: Score | None = field(default=None, init=False)

    def save(self, role: Role, *, keep: int | None = 1, score: Score | None = None) -> None:
        """Save a checkpoint once all callbacks have run; several roles share one file.

        The role is ``last``, ``best``, ``periodic``, ``final`` or a word of your own. ``keep`` is how
        many of it stay, the best by ``score`` for ``best`` and otherwise the newest; None keeps all.
        The role ``candidate`` keeps the best by each of ``candidates``. With nothing attached,
        nothing is saved.
        """
        if not re.fullmatch("[a-z_]+", role):
            raise UsageError(f"{role!r} cannot be a role; use lower-case letters and underscores")
        self._keep[role] = keep
        self._candidates = self.candidates if role == "candidate" else self._candidates
        held = self._score is not None and self._score is self.held
        self._score = self._score if held else score or self._score

    def restore(self, checkpoint: Checkpoint, names: Iterable[str]) -> None:
        """Has every rank load these attached objects from a kept checkpoint, before any save.

        Their gradients are dropped. The step, the data and the random state go on as they are.
        """
        self._restore = checkpoint, tuple(names)


class _WatchedRun(Protocol):
    """The part of ``tracker.Run`` that a ``Watch`` uses."""

    @property
    def goal(self) -> Goal: ...

    def decide_at(self, *, after: Iterable[str]) -> None: ...


class Watch:
    """Follows one metric across boundaries; ``train/loss`` stands in until there is any score.

    The default is the run's goal. A ``name`` needs its ``mode`` unless it is as plain as a loss or
    an accuracy. Keep ``seen`` in your plugin's state.
    """

    def __init__(self, name: str | None = None, mode: Mode | None = None) -> None:
        self._name = name
        self._mode = direction(name, mode) if name else mode
        self._used_fallback = self._missed = self._asked = False
        #: The watched name, once it has appeared.
        self.seen: str | None = None

    def start(self, run: _WatchedRun) -> None:
        """Call from ``on_run_start``."""
        if self._name:
            run.decide_at(after=[self._name])

    def read(self, run: _WatchedRun, boundary: Boundary | Evaluation) -> Score | None:
        """Returns the evaluation that this boundary follows, if there was one."""
        name = self._name or run.goal.name
        if name in boundary.values:
            self.seen = name
            return Score(name=name, mode=self._mode or run.goal.mode, value=boundary.values[name])
        self._missed |= bool(boundary.values)
        if boundary.candidates and not (
            self._name or self._asked or isinstance(boundary, Evaluation)
        ):
            self._asked, names = (
                True,
                ", ".join(dict.fromkeys(repr(s.name) for s in boundary.candidates)),
            )
            warn(
                f"no best checkpoint and no early stop until you call run.set_goal with one of {names}"
            )
        if self.seen != name and "train/loss" in boundary.values:
            self._used_fallback = True
            return Score(name="train/loss", mode="min", value=boundary.values["train/loss"])
        return None

    def end(self, run: _WatchedRun, event: End) -> None:
        """Call from ``on_run_end``: it warns of a name that never came, which may be misspelt."""
        name = self._name or run.goal.name
        if self._missed and name not in (self.seen, "valid/loss") and event.status == "finished":
            instead = ", so train/loss was watched in its place" if self._used_fallback else ""
            warn(f"{name!r} was never recorded{instead}")
