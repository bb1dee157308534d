from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tracker._cli._common import complain, for_each_run, runs_argument, say
from tracker._cli._sinks import build_sink, deliver, option_flags, parse_options, timeout_option
from tracker.errors import TrackerError, UsageError

if TYPE_CHECKING:
    from tracker._core.plugins import Plugin
    from tracker.events import SinkInfo


@click.command("sync")
@runs_argument
@option_flags
@timeout_option
def command(runs: tuple[Path, ...], flags: tuple[str, ...], timeout: float) -> None:
    """Send a run's own sinks what they have not got yet.

    Addresses come from -o or the environment, never from the folder.
    """
    from tracker._delivery.cursor import sinks_of
    from tracker._log.history import History

    def sync(run: Path) -> None:
        sinks = sinks_of(History(run))
        options = parse_options(flags, [sink.name for sink in sinks])
        failures = []
        for recorded in sinks:
            try:
                sink = _rebuild(recorded, options.get(recorded.name, {}))
                deliver(run, sink, from_start=False, timeout=timeout)
            except TrackerError as error:
                failures.append(error)
        if not sinks:
            say(f"{run} was not logged to any sink; `tracker replay --to NAME` feeds one")
        for failure in failures[:-1]:
            complain(failure)
        if failures:
            raise failures[-1]

    for_each_run(runs, sync)


def _rebuild(recorded: "SinkInfo", given: dict[str, Any]) -> "Plugin":
    from tracker._core.plugins import installed, load_class, portable_options

    trusted = portable_options(load_class(recorded.name, installed()))
    kept = {key: value for key, value in recorded.options.items() if key in trusted}
    sink = build_sink(recorded.name, kept | given)
    if recorded.destination and not sink.sink_info().destination and given.keys() <= trusted:
        fields = type(sink.options).model_fields if sink.options else {}
        flags = " ".join(f"-o {sink.name}.{key}=..." for key in fields if key not in trusted)
        raise UsageError(
            f"{recorded.name} was set to deliver to {recorded.destination}, and an address is never "
            f"taken from a run folder; give it with {flags or '-o'}, or in the sink's environment "
            "variable"
        )
    return sink
