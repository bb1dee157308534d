"""W&B's rules for steps: calls add to a row, a later value wins, and a commit records the row."""

import json
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from tracker_integrations._adapters.session import Session
from tracker_integrations._adapters.unsupported import skip
from tracker_integrations.wandb import _values

_FLOAT = frozenset({float})
_STR = frozenset({str})
#: This tag has the step to go on at, which other libraries' steps would hide. It is empty after
#: SIGKILL, and then the run goes on after everything in it.
_NEXT_STEP = "wandb.next_step"


class History:
    """Owns the step and the row that is not committed yet."""

    def __init__(
        self, session: Session, resumed: bool, on_commit: Callable[[dict[str, Any], int], None]
    ) -> None:
        self._session, self._on_commit = session, on_commit
        self._row: dict[str, Any] = {}
        self._lock = threading.RLock()
        self._spare = _SpareRow(session.dir / ".wandb-row") if session.run else None
        self._lost = self._spare.read() if self._spare and session.earlier else None
        self.step = 0
        if session.before and session.history:
            known = session.history.tags.get(_NEXT_STEP, "")
            self.step = int(known) if known.isdecimal() else session.before.end()
            self.step = max(self.step, self._lost[0] + 1 if self._lost else 0)
            session.tag({_NEXT_STEP: ""})
        #: A script that was cut short goes back to its checkpoint with its first ``step=``, and its
        #: new points replace the old. Until then its rows go after the run's end, which is here.
        is_rerun = session.before and not (resumed and session.earlier == "finished")
        self._went_on_at = self.step if is_rerun else None
        #: The last step of each name that was logged before that, and the row's names with a step.
        self._ahead: dict[str, int] = {}
        self._placed: set[str] = set()
        #: The ``step_metric`` of each name or pattern, and the latest value of each name.
        self._axes: dict[str, str | None] = {}
        self._axis_of: dict[str, str | None] = {}
        self._latest: dict[str, Any] = {}

    def set_axis(self, pattern: str, axis: str | None, overwrite: bool) -> None:
        with self._lock:
            axis = axis if overwrite else axis or self._axes.get(pattern)
            self._axes[pattern], self._axis_of = axis, {}
            record = self._session.history
            if axis and record and axis in record.names:
                self._latest.setdefault(axis, record.metric(axis).values[-1])

    def _add_axes(self, row: dict[str, Any]) -> None:
        """As W&B does, gives a row the latest value of the metric that its names are drawn against."""
        for name in list(row):
            if name not in self._axis_of:
                matches = [axis for glob, axis in self._axes.items() if fnmatchcase(name, glob)]
                self._axis_of[name] = self._axes.get(name, matches[-1] if matches else None)
            if (axis := self._axis_of[name]) and axis not in row:
                row[axis] = self._latest.get(axis, 0.0)

    def log(self, data: Mapping[Any, Any], step: int | None, commit: bool | None) -> None:
        plain = _FLOAT.issuperset(map(type, data.values())) and _STR.issuperset(map(type, data))
        values = data if plain else dict(_values.sorted_out(data))
        with self._lock:
            if step is not None and step != self.step:
                # Only a step that a new run of W&B's would take may go back.
                if step < self.step - (self._went_on_at or 0):
                    why = f"its step {step} is behind the run's {self.step}, which W&B ignores too"
                    skip("wandb.log at an earlier step", why)
                    return
                self.commit()
                self.step = step
            if step is not None:
                self._went_on_at = None
                if self._ahead:
                    self._placed.update(values)
            self._row.update(values)
            if commit or (commit is None and step is None):
                self.commit()
                self.step += 1
            elif self._spare:
                self._spare.write(self.step, self._row)

    def commit(self) -> None:
        with self._lock:
            if not self._row:
                return
            row, lost, self._row, self._lost = self._row, self._lost, {}, None
            if lost and lost[0] < self.step:
                self._session.log("wandb", lost[1], lost[0])
            if self._axes:
                self._add_axes(row)
            self._latest.update(row)
            if self._went_on_at is not None:
                self._ahead.update(dict.fromkeys(row, self.step))
            if self._ahead and self._went_on_at is None:
                self._record_after_going_back(row)
            elif _FLOAT.issuperset(map(type, row.values())):
                self._session.log("wandb", row, self.step)
            else:
                _values.record(self._session, "wandb", row, self.step)
            if self._spare:
                self._spare.clear()
            self._on_commit(row, self.step)

    def _record_after_going_back(self, row: dict[str, Any]) -> None:
        """A name that is ahead of the step goes back if the script gave that, and on if it did not."""
        behind = {name for name in row if self._ahead.get(name, -1) >= self.step}
        placed, self._placed = self._placed, set()
        if behind & placed:
            self._session.restart()
        for name in behind - placed:
            self._ahead[name] += 1
            _values.record(self._session, "wandb", {name: row[name]}, self._ahead[name])
        rest = {name: value for name, value in row.items() if name not in behind - placed}
        for name in rest:
            self._ahead.pop(name, None)
        _values.record(self._session, "wandb", rest, self.step)

    def close(self) -> None:
        self.commit()
        if self._lost:
            self._session.log("wandb", self._lost[1], self._lost[0])
        if self._spare:
            self._spare.remove()
            after = self._session.last_steps.get("wandb", -1) + 1
            self._session.tag({_NEXT_STEP: max(self.step, after)})
        self._spare = self._lost = None

    def leave_to_parent(self) -> None:
        self._row, self._spare, self._lost, self._lock = {}, None, None, threading.RLock()

    @property
    def row(self) -> Mapping[str, Any]:
        return self._row

    def __getstate__(self) -> dict[str, Any]:
        latest = {name: value for name, value in self._latest.items() if type(value) is float}
        return vars(self) | {"_row": {}, "_spare": None, "_lock": None, "_latest": latest}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.leave_to_parent()


class _SpareRow:
    """Keeps the numbers of the open row in a file, so that the rerun of a killed script has them.

    The log cannot take them yet, because a later call may replace one.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: Any = None
        self._holds_row = False

    def read(self) -> tuple[int, dict[str, float]] | None:
        try:
            step, row = json.loads(self._path.read_bytes().partition(b"\n")[0])
            self._holds_row = True
            return int(step), {name: float(v) for name, v in row.items() if v is not None}
        except (OSError, ValueError, TypeError, AttributeError):
            return None

    def write(self, step: int, row: dict[str, Any]) -> None:
        self._holds_row = True
        self._put(to_json((step, row), fallback=lambda _: None))

    def clear(self) -> None:
        if self._holds_row:
            self._holds_row = False
            self._put(b"")

    def _put(self, line: bytes) -> None:
        try:
            if self._file is None:
                flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
                self._file = os.fdopen(os.open(self._path, flags, 0o666), "wb", 0)
            os.pwrite(self._file.fileno(), line + b"\n", 0)
        except OSError:
            pass  # the log itself warns of a failing disk

    def remove(self) -> None:
        with suppress(OSError):
            if self._file:
                self._file.close()
            self._path.unlink(missing_ok=True)
