"""Sink options from flags, and delivery with a progress bar, for ``replay`` and ``sync``."""

import json
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tracker._cli._common import say
from tracker._shared.text import choices, locate, printable
from tracker.errors import TrackerError, UsageError

if TYPE_CHECKING:
    from tracker._shared.plugins import Plugin

option_flags = click.option(
    "-o", "--option", "flags", multiple=True, metavar="NAME.OPTION=VALUE", help="A sink's option."
)
timeout_option = click.option(
    "--timeout",
    default=30.0,
    show_default=True,
    type=click.FloatRange(min=0),
    help="Seconds to keep trying a sink that is not available.",
)


def parse_options(flags: Sequence[str], sinks: Collection[str]) -> dict[str, dict[str, Any]]:

    options: dict[str, dict[str, Any]] = {}
    for flag in flags:
        path, equals, text = flag.partition("=")
        name, dot, key = path.strip().rpartition(".")
        if not (equals and dot):
            raise UsageError(
                f"-o {path} is not of the form NAME.OPTION=VALUE, as in mlflow.uri=..."
            )
        if name not in sinks:
            raise UsageError(f"-o names {name!r}, which is not being fed; {choices(name, sinks)}")
        # Scalars stay text: the sink's model knows whether "1" is a number or a name.
        try:
            structured = text == "null" or text.startswith(("[", "{"))
            options.setdefault(name, {})[key] = json.loads(text) if structured else text
        except ValueError:
            options.setdefault(name, {})[key] = text
    return options


def build_sink(name: str, options: Mapping[str, Any]) -> "Plugin":
    from tracker._shared.plugins import build, installed

    return require_sink(build(name, options, installed()))


def require_sink(plugin: "Plugin") -> "Plugin":
    from tracker._bus import hooks_of, is_sink

    name = plugin.name
    if not is_sink(hooks_of(plugin)):
        raise UsageError(
            f"{name!r} is a callback, which needs the training process; `tracker plugins` lists sinks"
        )
    return plugin


def deliver(run: Path, sink: "Plugin", *, from_start: bool, timeout: float) -> None:
    from tracker._delivery.delivery import Delivery, DeliveryError

    label, stream = f"{run} -> {sink.name}", sys.stderr
    hidden = not stream.isatty()
    with click.progressbar(length=1000, label=printable(label), file=stream, hidden=hidden) as bar:
        try:
            Delivery(run.resolve(), sink).catch_up(
                from_start=from_start,
                timeout=timeout,
                progress=lambda fraction: bar.update(round(fraction * 1000) - bar.pos),
            )
        except DeliveryError as error:
            raise DeliveryError(f"{run}: {error}; run this again when it is back") from None
        except TrackerError:
            raise
        except Exception as error:
            raise DeliveryError(f"{run}: {sink.name} failed: {locate(error)}") from error
    say(f"{label}: up to date")
