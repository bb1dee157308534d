"""A run's config as it grows: what ``start`` was given, later keys, and the parameter count."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tracker._log.metadata import RunMetadata
from tracker._run.recording.counter import StepCounter
from tracker._run.recording.recorder import Recorder
from tracker._shared.config import normalise
from tracker._shared.files import read_small, write_atomically
from tracker._shared.resume_policy import config_changes, refuse_changes
from tracker.events import Config, Goal, Parameters

_FIRST_LINE = b"# Written by tracker. Editing this file does not change the run.\n"


class RunConfig:
    """Records each change in the log and in ``config.yaml``. It owns the previous attempt's config.

    The current values are in the writer's metadata.
    """

    def __init__(
        self, recorder: Recorder, counter: StepCounter, secret_keys: Sequence[str], may_change: bool
    ) -> None:
        self.secret_keys = secret_keys
        self._recorder, self._counter, self._may_change = recorder, counter, may_change
        self._metadata = metadata = recorder.writer.metadata
        self._earlier = Config(values=metadata.config, later=metadata.later_config)
        #: The earlier attempts' keys that this one has not given again.
        self._inherited = set(metadata.config)

    @property
    def values(self) -> dict[str, Any]:
        return self._metadata.config

    @property
    def goal(self) -> Goal:
        return self._metadata.goal or Goal(name="valid/loss", mode="min")

    @property
    def changed(self) -> bool:
        """Whether it differs from the previous attempt's."""
        return self._earlier.values != self.values

    def begin(self, config: dict[str, Any] | None) -> Config:
        """Writes the opening event, of which callbacks must hear only after ``on_run_start``."""
        old, later = self.values, self._metadata.later_config
        values = old if config is None else config | {k: old[k] for k in later if k in old}
        event = Config(step=self._counter.value, time=time.time(), values=values, later=later)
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
        if changed := [key for key in new if key not in old or old[key] != new[key]]:
            later = list(dict.fromkeys([*self._metadata.later_config, *changed]))
            self._record(Config(values=normalise(old | new, ()), later=later))

    def revert(self) -> None:
        """Goes back to the previous attempt's config."""
        self._record(self._earlier)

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
