"""``tracker.edit``: adding to a run that has ended."""

import os
from collections.abc import Iterator
from pathlib import Path

from tracker._bus import hooks_of, is_sink
from tracker._delivery.cursor import sinks_of
from tracker._delivery.takeover import writable_folder
from tracker._log.history import History
from tracker._record.finding import local_run, resolve_tag
from tracker._run.open import Options, open_run
from tracker._run.run import Run
from tracker._shared import plugins as registry
from tracker._shared.text import warn
from tracker._shared.urls import location_of
from tracker.errors import UsageError


def edit(dir: str | os.PathLike[str]) -> Run:
    """Opens an ended run to add values, media, tags and notes, which its own sinks get too.

    The run's status, duration, curves and checkpoints stay as they are. Use it in ``with``.
    """
    return open_to_edit(dir, feed_sinks=True)


def open_to_edit(dir: str | os.PathLike[str], *, feed_sinks: bool) -> Run:
    run_dir = writable_folder(resolve_tag(dir))
    history = History(local_run(location_of(run_dir)))  # which refuses a folder that is no run
    sinks = list(_own_sinks(history, run_dir)) if feed_sinks else []
    return open_run(Options(run_dir, plugins=sinks, distributed=False, signals=False, edit=True))


def _own_sinks(history: History, run_dir: Path) -> Iterator[registry.Plugin]:
    """Rebuilds the sinks that deliver where they did before, with no address from the folder."""
    for recorded in sinks_of(history):
        try:
            sink = registry.rebuild(recorded, {})
            if not is_sink(hooks_of(sink)):
                continue
            if sink.sink_info().destination != recorded.destination:
                raise UsageError(f"it delivered to {recorded.destination or 'its default place'}")
        except UsageError as error:
            run = location_of(run_dir)
            warn(f"{recorded.name} gets this edit only with `tracker sync` on {run}: {error}")
        else:
            yield sink
