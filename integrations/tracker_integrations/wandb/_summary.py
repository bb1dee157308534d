"""``wandb.summary``: each name's latest value, and what the script sets itself."""

from fnmatch import fnmatchcase
from typing import Any

from tracker_integrations._adapters.session import Session
from tracker_integrations.wandb import _values
from tracker_integrations.wandb._config import Settable
from tracker_integrations.wandb._media import Media

_PREFIX = "summary/"
#: Tags with this prefix keep what ``define_metric`` asked for, for a script that resumes the run.
_DEFINED = "wandb.summary."
_MOST_UNREAD = 1000


class _Aggregate:
    """Owns the numbers behind one name's summary. They are read late, since a device may hold them."""

    def __init__(self, values: list[float]) -> None:
        self._unread: list[Any] = list(values)
        self._known: dict[str, float] = {}
        self._count = 0

    def add(self, value: Any) -> None:
        self._unread.append(value)
        if len(self._unread) > _MOST_UNREAD:
            self.read()

    def read(self) -> dict[str, float]:
        unread, self._unread = self._unread, []
        if values := [value for value in map(float, unread) if value == value]:
            known = self._known or dict.fromkeys(("first", "min", "max"), values[0]) | {"mean": 0.0}
            total = known["mean"] * self._count + sum(values)
            self._count += len(values)
            self._known = known | {
                "min": min(known["min"], *values),
                "max": max(known["max"], *values),
                "mean": total / self._count,
                "last": values[-1],
            }
        return self._known


class Summary(Settable):
    """What the script sets is recorded as ``summary/NAME``, so that it never joins a curve."""

    def __init__(self, session: Session, resumed: bool) -> None:
        self._session, self._resumed = session, resumed
        self._values: dict[str, Any] = {}
        #: The names whose latest value the script has set itself.
        self._set: set[str] = set()
        self._unwritten: dict[str, Any] = {}
        #: The summaries that ``define_metric`` asked for, by name or pattern.
        self._wanted: dict[str, list[str]] = {}
        self._aggregates: dict[str, _Aggregate] = {}
        self._step: int | None = None

    def _go_on_at(self, step: int) -> None:
        self._step = step - 1 if step else None
        if self._resumed:
            self._restore()

    def _restore(self) -> None:
        record, times = self._session.history, dict[str, tuple[int, bool]]()
        assert record is not None
        for name in record.names:
            series, key = record.metric(name), name.removeprefix(_PREFIX)
            when = (series.steps[-1], key != name)  # what is set goes at the step before it
            if when > times.get(key, (-1, False)):
                times[key], self._values[key] = when, _plain(series.values[-1])
        self._set = {key for key, (_, is_set) in times.items() if is_set}
        for tag, text in record.tags.items():
            if tag.startswith(_PREFIX):
                self._values[tag.removeprefix(_PREFIX)] = text
                self._set.add(tag.removeprefix(_PREFIX))
            elif tag.startswith(_DEFINED):
                self._wanted[tag.removeprefix(_DEFINED)] = text.split(",")
        if self._step is not None:
            self._values["_step"] = self._step

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        if key in self._set or key == "_step" or isinstance(value, Media):
            return value
        if kinds := self._kinds(key):
            known = (self._aggregates.get(key) or _Aggregate(self._earlier(key))).read()
            if found := {kind: _plain(known[kind]) for kind in kinds if kind in known}:
                return found
        return _plain(float(value))

    def __repr__(self) -> str:
        return repr(dict(self))

    def _changed(self, values: dict[str, Any]) -> None:
        self._set.update(values)
        self._session.tag({_PREFIX + k: v for k, v in values.items() if isinstance(v, str)})
        others = {key: value for key, value in values.items() if not isinstance(value, str)}
        self._unwritten.update(_values.sorted_out(others, _PREFIX))

    def _define(self, pattern: str, kinds: list[str]) -> None:
        self._wanted[pattern] = kinds
        self._session.tag({_DEFINED + pattern: ",".join(kinds)})

    def _kinds(self, name: str) -> list[str]:
        matches = (
            kinds for glob, kinds in reversed(self._wanted.items()) if fnmatchcase(name, glob)
        )
        return self._wanted.get(name) or next(matches, [])

    def _earlier(self, name: str, step: int | None = None) -> list[float]:
        """The values from before the resume, without those that a point at ``step`` replaces."""
        record = self._session.history if self._resumed else None
        if record is None or name not in record.names:
            return []
        steps, _, values = record.metric(name).to_numpy()
        return list((values if step is None else values[steps < step]).tolist())

    def _committed(self, row: dict[str, Any], step: int) -> None:
        if self._unwritten and self._step is not None:
            self._write()
        self._step = step
        self._values.update(row)
        self._values["_step"] = step
        if self._set:
            self._set.difference_update(row)
        for name, value in row.items() if self._wanted else ():
            if not isinstance(value, Media) and self._kinds(name):
                if name not in self._aggregates:
                    self._aggregates[name] = _Aggregate(self._earlier(name, step))
                self._aggregates[name].add(value)

    def _write(self) -> None:
        """Values go at the last step that was committed before they were set."""
        row, self._unwritten = self._unwritten, {}
        if row:
            _values.record(self._session, "wandb", row, self._step or 0)


def _plain(value: float) -> float:
    """The log holds only floats, and a script may count on from ``summary["epoch"]``."""
    return int(value) if value.is_integer() and abs(value) < 2**53 else value
