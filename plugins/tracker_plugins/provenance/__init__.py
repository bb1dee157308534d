"""Records which code each attempt ran, and on which machine, in ``RUN/provenance/<attempt>``.

These are plain files, not artifacts: a resume abandons the artifacts that follow its checkpoint,
and what ran stays true whatever is rewound.
"""

import threading
from pathlib import Path

from pydantic import Field

from tracker import Run, events, hookimpl, plugin
from tracker_plugins.provenance._record import write_provenance

_CLOSE_TIMEOUT = 10.0


class Provenance:
    """Records the command, packages, host, git commit and uncommitted diff in RUN/provenance."""

    class Options(plugin.Options):
        repository: str | None = Field(
            default=None,
            description="A folder in the git repository. Default: the script's, else the current.",
        )
        max_diff_bytes: int = Field(
            default=2**20, ge=0, le=2**28, description="The diff is cut here; 0 keeps none."
        )

    def __init__(self, options: Options) -> None:
        """Owns the thread that gathers the record, so that git does not delay the first step."""
        self._options = options
        self._thread: threading.Thread | None = None

    @hookimpl
    def on_record(self, run: Run, event: events.Event) -> None:
        if isinstance(event, events.Start) and run.rank == 0:
            self._thread = threading.Thread(
                target=self._write,
                args=(run, event, Path.cwd()),
                name="tracker-provenance",
                daemon=True,
            )
            self._thread.start()

    @hookimpl
    def on_run_end(self) -> None:
        if self._thread:
            self._thread.join(_CLOSE_TIMEOUT)
            if self._thread.is_alive():
                plugin.warn("the run ended before its provenance was written; is git slow here?")

    def _write(self, run: Run, start: events.Start, cwd: Path) -> None:
        try:
            options = self._options
            write_provenance(run, start, cwd, options.repository, options.max_diff_bytes)
        except Exception as error:
            plugin.warn(f"the run's provenance could not be written: {error!r}")
