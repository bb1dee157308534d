"""W&B's rules for steps: calls add to a row, a later value wins, and a commit records the row."""

import json
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from tracker_integrations._adapters.session import Session
from tracker_integrations._adapters.unsupported import skip
from tracker_integrations.wandb import _values

_FLOAT = frozenset({float})
_STR = frozenset({str})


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
        if resumed:
            self.step = max(_last_step(session), self._lost[0] if self._lost else -1) + 1
        #: A script that was cut short goes back to its checkpoint, and its new points replace the old.
        self._may_go_back = resumed and session.earlier != "finished"

    def log(self, data: Mapping[Any, Any], step: int | None, commit: bool | None) -> None:
        plain = _FLOAT.issuperset(map(type, data.values())) and _STR.issuperset(map(type, data))
        values = data if plain else dict(_values.sorted_out(data))
        with self._lock:
            if step is not None and step != self.step:
                if step < self.step and not self._may_go_back:
                    why = f"its step {step} is behind the run's {self.step}, which W&B ignores too"
                    skip("wandb.log at an earlier step", why)
                    return
                self.commit()
                self.step = step
            self._may_go_back = False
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
            if _FLOAT.issuperset(map(type, row.values())):
                self._session.log("wandb", row, self.step)
            else:
                _values.record(self._session, "wandb", row, self.step)
            if self._spare:
                self._spare.clear()
            self._on_commit(row, self.step)

    def close(self) -> None:
        self.commit()
        if self._lost:
            self._session.log("wandb", self._lost[1], self._lost[0])
        if self._spare:
            self._spare.remove()
        self._spare = self._lost = None

    def leave_to_parent(self) -> None:
        self._row, self._spare, self._lost, self._lock = {}, None, None, threading.RLock()

    @property
    def row(self) -> Mapping[str, Any]:
        return self._row

    def __getstate__(self) -> dict[str, Any]:
        return {key: vars(self)[key] for key in ("_session", "_on_commit", "step", "_may_go_back")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.leave_to_parent()


def _last_step(session: Session) -> int:
    if (record := session.history) is None:
        return -1
    if record.names:
        return record.step
    media = (e.step for e in record.events() if hasattr(e, "name") and e.type != "start")
    return max(media, default=-1)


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
