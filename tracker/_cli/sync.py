import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tracker._cli._common import RUN_TO_CHANGE, Failures, runs_in, say
from tracker._cli._sinks import deliver, option_flags, parse_options, require_sink, timeout_option
from tracker._shared.urls import url_of
from tracker.errors import UsageError

if TYPE_CHECKING:
    from tracker._shared.plugins import Plugin
    from tracker.events import SinkInfo


@click.command("sync")
@click.argument("runs", nargs=-1, required=True, type=RUN_TO_CHANGE, metavar="RUN...")
@option_flags
@timeout_option
def command(runs: tuple[Path, ...], flags: tuple[str, ...], timeout: float) -> None:
    """Send a run's URL and its own sinks what they have not got yet.

    Addresses come from -o or the environment, never from the folder.
    """
    from tracker._delivery.cursor import sinks_of
    from tracker._log.readable import readable_history

    failures = Failures()
    recorded: dict[Path, list[SinkInfo]] = {}
    folders = []
    for run in runs:
        with failures:
            folders.append(_held_or_fetched(run))
    for run in runs_in(folders, failures):
        with failures:
            run = _send_to_url(run, timeout)
        with failures:
            recorded[run] = sinks_of(readable_history(run))
    names = {sink.name for sinks in recorded.values() for sink in sinks}
    options = parse_options(flags, names) if recorded else {}
    for run, sinks in recorded.items():
        if not sinks and not url_of(run.resolve()):
            say(f"{run} was not logged to any sink; `tracker replay --to NAME` feeds one")
        for info in sinks:
            with failures:
                sink = _rebuild(run, info, options.get(info.name, {}))
                deliver(run, sink, from_start=False, timeout=timeout)
    failures.exit_if_any()


def _held_or_fetched(folder: Path) -> Path:
    """On a machine that did not train a URL's runs, only their sinks can be behind."""
    from tracker._remote.views import local_runs
    from tracker._view.discover import find_runs

    url = url_of(folder, "mirrored")
    if not url or (folder.is_dir() and find_runs([folder])):
        return folder
    copies = local_runs(url)
    say(f"{url}: this machine's cache holds nothing to send there")
    return copies


def _send_to_url(run: Path, timeout: float) -> Path:
    """Returns the folder to feed the sinks from: a fresh copy, if another machine has gone on."""
    from tracker._delivery.takeover import send_rest
    from tracker._log.liveness import is_open
    from tracker._remote.layout import current_claim, noted_claim
    from tracker._remote.store import StoreError, open_store
    from tracker._remote.views import local_run

    if not (url := url_of(run.resolve(), "mirrored")):
        return run
    if is_open(run):
        say(f"{url} is open, and its own process is sending it")
        return run
    deadline = time.monotonic() + timeout
    while True:
        try:
            send_rest(url, run.resolve())
            break
        except StoreError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(1.0)
    say(f"{run} -> {url}: up to date")
    return run if current_claim(open_store(url)) == noted_claim(run) else local_run(str(url))


def _rebuild(run: Path, recorded: "SinkInfo", given: dict[str, Any]) -> "Plugin":
    from tracker._shared.plugins import portable_options, rebuild

    sink = require_sink(rebuild(recorded, given))
    trusted = portable_options(sink.instance)
    if recorded.destination and not sink.sink_info().destination and given.keys() <= trusted:
        fields = type(sink.options).model_fields if sink.options else {}
        flags = " ".join(f"-o {sink.name}.{key}=..." for key in fields if key not in trusted)
        raise UsageError(
            f"{run}: {recorded.name} was set to deliver to {recorded.destination}, and an address "
            f"is never taken from a run folder; give it with {flags or '-o'}, or in the sink's "
            "environment variable"
        )
    return sink
