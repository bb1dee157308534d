"""A run's config as it grows: what ``start`` was given, later keys, and the parameter count."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tracker._log.metadata import RunMetadata
from tracker._run.recording.recorder import Recorder
from tracker._shared.config import flatten, normalise
from tracker._shared.files import read_small, write_atomically
from tracker._shared.resume_policy import config_changes, refuse_changes
from tracker.events import Config, Goal, Parameters

_FIRST_LINE = b"# Written by tracker. Editing this file does not change the run.\n"


class RunConfig:
    """Owns the config that the script has given. The recorded one is in the writer's metadata.

    The record tells what trained, so a run with loops records a changed value only at its next step.
    """

    def __init__(
        self, recorder: Recorder, secret_keys: Sequence[str], may_change: bool, waits: bool
    ) -> None:
        self.secret_keys = secret_keys
        self._recorder, self._may_change, self._waits = recorder, may_change, waits
        self._metadata = metadata = recorder.writer.metadata
        self.values, self._later = metadata.config, metadata.later_config
        self._earlier = Config(values=self.values, later=self._later)
        #: The earlier attempts' keys that this one has not given again, and those it has updated.
        self._inherited = set(self.values)
        self._updated: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return self._metadata.config

    def load_state_dict(self, state: Any) -> None:
        """A checkpoint's config is only compared with the present one."""

    def changes_since(self, saved: Mapping[str, Any] | None) -> list[tuple[Any, Any]] | None:
        """Returns the old and the new value of each key that differs, or None if none does."""
        old, new = flatten(self._earlier.values if saved is None else saved), flatten(self.values)
        return [(old[key], new[key]) for key in old if new.get(key, old[key]) != old[key]] or None

    @property
    def goal(self) -> Goal:
        return self._metadata.goal or self._recorder.watched.default_goal

    def begin(self, config: dict[str, Any] | None, rewound: Config | None) -> Config:
        """Writes the opening event, of which callbacks must hear only after ``on_run_start``."""
        self._earlier = earlier = rewound or self._earlier
        old, self._later = earlier.values, earlier.later
        self.values = (
            old if config is None else config | {k: old[k] for k in self._later if k in old}
        )
        values, step = old if self._waits and old else self.values, self._recorder.counter.value
        event = Config(step=step, time=time.time(), values=values, later=self._later)
        self._recorder.writer.write(event)
        self._write_file()
        return event

    def update(self, values: object) -> None:
        new, old = normalise(values, self.secret_keys), self.values
        again = new.keys() & self._inherited & old.keys()
        if not self._may_change:
            changes = config_changes({k: old[k] for k in again}, {k: new[k] for k in again})
            refuse_changes(self._recorder.writer.dir, changes)
        self._inherited -= again
        if changed := {key: new[key] for key in new if key not in old or old[key] != new[key]}:
            self.values, self._later = old | changed, list(dict.fromkeys([*self._later, *changed]))
            self._updated |= changed
            recorded = self._metadata.config
            added = {key: value for key, value in changed.items() if key not in recorded}
            self._set(recorded | added if self._waits else self.values)

    def commit(self) -> None:
        """Call it when training begins."""
        self._waits = False
        self._set(self.values)

    def end_untrained(self, *, keep_updates: bool) -> None:
        """The weights still belong to the earlier config, but a script may be there to add to it."""
        self._set(self._earlier.values | (self._updated if keep_updates else {}))

    def _set(self, values: dict[str, Any]) -> None:
        if values != self._metadata.config:
            self._record(Config(values=values, later=[key for key in self._later if key in values]))

    def set_parameters(self, new: Parameters | None) -> None:
        old = self._metadata.parameters
        if new and (old is None or (old.trainable, old.total) != (new.trainable, new.total)):
            self._record(new)

    def _record(self, event: Config | Parameters) -> None:
        self._recorder.emit(event)
        self._write_file()

    def _write_file(self) -> None:
        if self._recorder.writer.rank == 0:
            write_config_file(self._recorder.writer.dir, self._metadata)


def write_config_file(run_dir: Path, metadata: RunMetadata) -> None:
    """Writes ``config.yaml``, which is for people to read. Nothing is lost if that fails."""
    from tracker._shared.yaml import dump_yaml  # here, because ruamel.yaml is slow to import

    config, parameters = metadata.config, metadata.parameters
    counts = {"trainable_parameters": parameters.trainable} if parameters else {}
    text = dump_yaml({**config, **counts, **config}).encode()
    with suppress(OSError):
        # A config.yaml that begins otherwise is the user's own, kept in the run folder.
        for path in (run_dir / "config.yaml", run_dir / "config.resolved.yaml"):
            ours = path.is_file() and read_small(path, len(_FIRST_LINE)) == _FIRST_LINE
            if ours or not path.exists():
                write_atomically(path, _FIRST_LINE + text)
                return
