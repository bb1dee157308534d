"""An Accelerate tracker: ``Accelerator(log_with=Tracker("runs/first"))``."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from accelerate import tracking

from tracker import Run
from tracker._shared.files import run_path
from tracker._shared.plugins import as_list
from tracker._shared.resume_policy import ResumeOption, check_resume_argument
from tracker_integrations._adapters.other_ranks import join_rank_zero
from tracker_integrations._adapters.session import PLUGINS, Session
from tracker_integrations._adapters.unsupported import tolerant
from tracker_integrations.wandb import Image, Table, _values

__all__ = ["Tracker"]

_Method = TypeVar("_Method")
_on_main_process: Callable[[_Method], _Method] = tracking.on_main_process


class Tracker(tracking.GeneralTracker):  # type: ignore[misc]
    """Records what ``accelerator.log`` is given, from ``init_trackers`` to ``end_training``.

    The arguments are those of ``tracker.start``, but the default plugins lack console and checkpoint.
    """

    name = "tracker"
    requires_logging_directory = False

    def __init__(
        self,
        dir: str | os.PathLike[str],
        *,
        config: Mapping[str, Any] | None = None,
        plugins: Iterable[object] | None = None,
        resume: ResumeOption = "auto",
        secret_keys: Iterable[str] = (),
    ) -> None:
        # The base class's check would read `tracker`, and no rank is known yet.
        self._dir = run_path(dir)
        self._options: dict[str, Any] = {
            "config": config,
            "plugins": as_list(plugins, PLUGINS),
            "resume": check_resume_argument(resume),
            "secret_keys": secret_keys,
        }
        self._session: Session | None = None
        self._next_step = 0
        join_rank_zero(with_output=False)

    def _open(self) -> Session:
        if self._session is None or self._session.ended:
            self._session = Session.open(self._dir, **self._options)
            self._options["resume"] = True  # a score after `end_training` adds to the same run
            if self._session.earlier == "finished" and self._session.history:
                self._next_step = self._session.history.step + 1
        return self._session

    @_on_main_process
    def start(self) -> None:
        self._open()

    @property
    def tracker(self) -> Run | None:
        """The run, on the main process and once ``init_trackers`` has been called."""
        return self._session.run if self._session else None

    @_on_main_process
    def store_init_configuration(self, values: Mapping[str, Any]) -> None:
        if run := self._open().run:
            run.update_config(values)  # this raises if the run is another experiment's

    @_on_main_process
    def log(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Without a step, a call goes one step after the previous one, and the first at 0."""
        self._record(self._open(), values, step)

    @tolerant("accelerator")
    def _record(self, session: Session, values: Mapping[str, Any], step: int | None) -> None:
        step = self._next_step if step is None else int(step)
        self._next_step = step + 1
        _values.record(session, "accelerate", dict(_values.sorted_out(values)), step)

    @_on_main_process
    def log_images(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        self.log({name: list(map(Image, images)) for name, images in values.items()}, step)

    @_on_main_process
    def log_table(
        self,
        table_name: str,
        columns: list[str] | None = None,
        data: Any = None,
        dataframe: Any = None,
        step: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.log({table_name: Table(columns, data, dataframe=dataframe)}, step)

    def finish(self) -> None:
        if self._session:
            self._session.end(sys.exception())
