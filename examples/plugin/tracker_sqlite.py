"""A whole sink in a package of its own. It needs nothing but tracker's public API."""

import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

import tracker
from tracker import plugin
from tracker.events import Event, Metrics

# The key makes a repeated delivery harmless. SQLite stores NaN as NULL.
_TABLE = """
CREATE TABLE IF NOT EXISTS metrics (
    run TEXT, name TEXT, step INTEGER, time REAL, value REAL, PRIMARY KEY (run, name, step, time)
)
"""


class SqliteSink:
    """Metrics as rows of an SQLite table."""

    class Options(plugin.Options):
        path: Path | None = Field(None, description="The database. By default RUN/metrics.db.")
        # Portable: `tracker sync` may take this one from the run's folder. A path never is.
        prefix: Annotated[str, plugin.Portable] = Field("", description="Keep only such names.")

    def __init__(self, options: Options) -> None:
        self._options = options
        self._rows: list[tuple[str, str, int, float, float]] = []

    @tracker.hookimpl
    def on_open(self, context: plugin.SinkContext) -> bool:
        self._run = context.run_id
        self._database = sqlite3.connect(self._options.path or context.path("metrics.db"))
        self._write(_TABLE)
        held = self._database.execute("SELECT 1 FROM metrics WHERE run = ?", [self._run]).fetchone()
        return held is None  # the database may have been deleted: ask for the whole history

    @tracker.hookimpl
    def on_events(self, events: Sequence[Event]) -> None:
        self._rows += [
            (self._run, name, event.step, event.time, value)
            for event in events
            if isinstance(event, Metrics)
            for name, value in event.values.items()
            if name.startswith(self._options.prefix)
        ]

    @tracker.hookimpl
    def on_flush(self) -> None:
        self._write("INSERT OR REPLACE INTO metrics VALUES (?, ?, ?, ?, ?)", self._rows)
        self._rows.clear()

    @tracker.hookimpl
    def on_reset(self) -> None:
        self._write("DELETE FROM metrics WHERE run = ?", [(self._run,)])

    @tracker.hookimpl
    def on_close(self) -> None:
        self._database.close()

    def _write(self, statement: str, rows: Sequence[Sequence[object]] = ((),)) -> None:
        try:
            with self._database:
                for row in rows:
                    self._database.execute(statement, row)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL):
                raise plugin.Retry(str(error)) from error  # the same hook is called again
            raise
