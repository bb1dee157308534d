"""An experiment tracker for PyTorch: ``start`` opens a run, ``load`` reads one."""

from typing import TYPE_CHECKING

from tracker._lazy import load_lazily

if TYPE_CHECKING:
    # `training` is left out because it imports this module. It loads on first use all the same.
    from tracker import checkpoints, data, errors, events, hooks, plugin, testing
    from tracker._query import sql
    from tracker._record.record import Record, Series, load
    from tracker._run.branching import fork
    from tracker._run.editing import edit
    from tracker._run.open import start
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
    "data",
    "edit",
    "errors",
    "events",
    "fork",
    "hookimpl",
    "hooks",
    "load",
    "load_metrics",
    "load_runs",
    "plugin",
    "sql",
    "start",
    "testing",
    "training",
]

# Names load on first use, so that `tracker --help` and the follower pay only for what they touch.
_HOMES = {
    "Record": "_record.record",
    "Run": "_run.run",
    "Series": "_record.record",
    "TrackerError": "errors",
    "edit": "_run.editing",
    "fork": "_run.branching",
    "hookimpl": "hooks",
    "load": "_record.record",
    "load_metrics": "_view.frames",
    "load_runs": "_view.frames",
    "sql": "_query",
    "start": "_run.open",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = load_lazily(__name__, _HOMES)
