"""``wandb.summary``: each name's latest value, and what the script sets itself."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from tracker_integrations._adapters.session import Session
from tracker_integrations.wandb import _values
from tracker_integrations.wandb._config import Settable

_PREFIX = "summary/"


class Summary(Settable):
    """What the script sets is recorded as ``summary/NAME``, so that it never joins a curve."""

    def __init__(self, session: Session, resumed: bool) -> None:
        self._session = session
        self._values: dict[str, Any] = {}
        self._unwritten: dict[str, Any] = {}
        #: The summaries that ``define_metric`` asked for, by pattern, and the numbers behind them.
        self._wanted: dict[str, list[str]] = {}
        self._numbers: dict[str, dict[str, float]] = {}
        self._step: int | None = None
        if resumed and (record := session.history):
            for name in sorted(record.names, key=lambda name: name.startswith(_PREFIX)):
                self._values[name.removeprefix(_PREFIX)] = record.metric(name).values[-1]
            self._step = record.step

    def _changed(self, values: dict[str, Any]) -> None:
        self._session.tag({_PREFIX + k: v for k, v in values.items() if isinstance(v, str)})
        others = {key: value for key, value in values.items() if not isinstance(value, str)}
        self._unwritten.update(_values.sorted_out(others, _PREFIX))

    def _define(self, pattern: str, kinds: list[str]) -> None:
        self._wanted[pattern] = kinds

    def _committed(self, row: dict[str, Any], step: int) -> None:
        if self._unwritten and self._step is not None:
            self._write()
        self._step = step
        self._values.update(row)
        self._values["_step"] = step
        for pattern, kinds in self._wanted.items():
            for name, value in row.items():
                if type(value) is float and value == value and fnmatchcase(name, pattern):
                    self._values[name] = self._aggregate(name, value, kinds) or value

    def _aggregate(self, name: str, value: float, kinds: list[str]) -> dict[str, float]:
        known = self._numbers.setdefault(name, {"first": value, "count": 0, "mean": 0})
        extremes: dict[str, Callable[[float, float], float]] = {"min": min, "max": max}
        known |= {kind: pick(known.get(kind, value), value) for kind, pick in extremes.items()}
        known["count"] += 1
        known["mean"] += (value - known["mean"]) / known["count"]
        known["last"] = value
        return {kind: known[kind] for kind in kinds if kind in known}

    def _write(self) -> None:
        """Values go at the last step that was committed before they were set."""
        row, self._unwritten = self._unwritten, {}
        if row:
            _values.record(self._session, "wandb", row, self._step or 0)
