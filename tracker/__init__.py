"""An experiment tracker for PyTorch: ``start`` opens a run, ``load`` reads one."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tracker import checkpoints, errors, events, plugin, testing, training
    from tracker._log.record import Record, Series, load
    from tracker._run.branching import fork
    from tracker._run.opening import start
    from tracker._run.run import Run
    from tracker._view.frames import load_metrics, load_runs
    from tracker.errors import TrackerError
    from tracker.hooks import hookimpl

__all__ = [
    "Record",
    "Run",
    "Series",
    "TrackerError",
    "checkpoints",
    "errors",
    "events",
    "fork",
    "hookimpl",
    "load",
    "load_metrics",
    "load_runs",
    "plugin",
    "start",
    "testing",
    "training",
]

# Names load on first use, so that `tracker --help` and the follower pay only for what they touch.
_HOMES = {
    "Record": "tracker._log.record",
    "Run": "tracker._run.run",
    "Series": "tracker._log.record",
    "TrackerError": "tracker.errors",
    "fork": "tracker._run.branching",
    "hookimpl": "tracker.hooks",
    "load": "tracker._log.record",
    "load_metrics": "tracker._view.frames",
    "load_runs": "tracker._view.frames",
    "start": "tracker._run.opening",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            globals()[name] = getattr(import_module(_HOMES[name]), name)
            return globals()[name]
        if name in __all__:
            return import_module(f"tracker.{name}")
        raise AttributeError(f"module 'tracker' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
