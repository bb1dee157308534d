"""A run's config as it grows: what ``start`` was given, later keys, and the parameter count."""

from collections.abc import Sequence
from typing import Any

from tracker._run.config_file import write_config
from tracker._run.plan import Plan, check_config
from tracker._run.recorder import Recorder
from tracker._shared.config import normalise
from tracker.events import Config, Parameters


class RunConfig:
    """The log's metadata hold the values. Each change goes to the log, and then to ``config.yaml``."""

    def __init__(
        self, plan: Plan, recorder: Recorder, secret_keys: Sequence[str], rank: int
    ) -> None:
        self._plan, self._recorder, self._secret_keys = plan, recorder, secret_keys
        self._rank = rank
        self._metadata = metadata = recorder.writer.metadata
        self._earlier = Config(values=metadata.config, later=metadata.later_config)
        #: The earlier attempts' keys that this one has not given again.
        self._inherited = set(metadata.config)

    @property
    def changed(self) -> bool:
        """Whether it differs from the previous attempt's."""
        return self._earlier.values != self._metadata.config

    def begin(self, config: dict[str, Any] | None) -> None:
        """``config`` is normalised, and checked against the earlier one."""
        metadata = self._metadata
        old, later = metadata.config, metadata.later_config
        values = old if config is None else config | {k: old[k] for k in later if k in old}
        began = metadata.start.time if metadata.start else 0.0
        self._recorder.writer.write(
            Config(step=self._recorder.step, time=began, values=values, later=later)
        )
        self._write_file()

    def update(self, values: object) -> None:
        new, old = normalise(values, self._secret_keys), self._metadata.config
        both = new.keys() & self._inherited & old.keys()
        check_config(self._plan, {k: old[k] for k in both}, {k: new[k] for k in both})
        self._inherited -= both
        if changed := [key for key in new if key not in old or old[key] != new[key]]:
            later = list(dict.fromkeys([*self._metadata.later_config, *changed]))
            self._record(Config(values=normalise(old | new, ()), later=later))

    def revert(self) -> None:
        """Goes back to the previous attempt's."""
        self._record(self._earlier)

    def count(self, new: Parameters | None) -> None:
        old = self._metadata.parameters
        if new and (old is None or (old.trainable, old.total) != (new.trainable, new.total)):
            self._record(new)

    def _record(self, event: Config | Parameters) -> None:
        self._recorder.emit(event)
        self._write_file()

    def _write_file(self) -> None:
        if self._rank == 0:
            write_config(self._plan.dir, self._metadata.config, self._metadata.parameters)
