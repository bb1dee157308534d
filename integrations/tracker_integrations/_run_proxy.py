"""Gives a script the run of a trainer, which is open only while that trains or evaluates."""

from collections.abc import Callable, Mapping
from typing import Any

import tracker
from tracker_integrations._trainer_run import TrainerRun


class RunProxy:
    """Passes each use on to the open attempt, or to one that is opened for it.

    ``position`` returns the trainer's step, if it has one, and whether it is evaluating.
    """

    def __init__(self, run: TrainerRun, position: Callable[[], tuple[int | None, bool]]) -> None:
        self._run, self._position = run, position

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)

        is_method = callable(getattr(tracker.Run, name, None))

        def use(*args: Any, **kwargs: Any) -> Any:
            step, evaluating = self._position()
            with self._run.attempt(keep_open=evaluating) as run:
                if self._run.training and step is not None:
                    run.log({}, step=step)  # the trainer may have logged nothing for a while
                if name.partition("_")[0] == "log" and kwargs.get("step") is None:
                    names = _metric_names(*args, **kwargs) if name == "log" else []
                    kwargs["step"] = self._run.reserve_step(dict.fromkeys(names), step)
                found = getattr(run, name)
                return found(*args, **kwargs) if is_method else found

        return use if is_method else use()


class SilentRun:
    """Stands for the run on the ranks that do not write it. Every method does nothing."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return (
            (lambda *args, **kwargs: None) if callable(getattr(tracker.Run, name, None)) else None
        )


def _metric_names(metrics: object = None, /, *_: object, **values: object) -> list[str]:
    """Returns the names in a call of ``run.log``, which itself checks the arguments later."""
    return [*(metrics if isinstance(metrics, Mapping) else ()), *(values.keys() - {"step", "n"})]
