"""Writes the data behind each picture as CSV."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tracker.events import Checkpoint
from tracker.plugin import printable, spreadsheet_safe
from tracker_plugins.plots._curves import Client, Panel

_TOTALS = [name for name in Client.model_fields if name != "loss"]


def curve_csv(panels: Sequence[Panel], kept: Sequence[Checkpoint]) -> bytes:
    """Makes a row for each step, with a column for each line and one for checkpoint roles."""
    lines = {name: dict(points) for panel in panels for name, points in panel.lines.items()}
    roles: dict[int, set[str]] = defaultdict(set)
    for checkpoint in kept:
        roles[checkpoint.step].update(checkpoint.roles)
    rows = (
        [step, *(line.get(step) for line in lines.values()), " ".join(sorted(roles[step]))]
        for step in sorted({*roles, *(step for line in lines.values() for step in line)})
    )
    return _csv([["step", *lines, "checkpoint"], *rows])


def clients_csv(clients: Mapping[str, Client]) -> bytes:
    """Makes a row for each point of each client's loss, with that client's totals over the run."""
    rows = (
        [name, *(point or ("", "")), *(getattr(client, total) for total in _TOTALS)]
        for name, client in clients.items()
        for point in client.loss.points or (None,)
    )
    return _csv([["client", "round", "loss", *_TOTALS], *rows])


def _csv(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [spreadsheet_safe(printable(cell)) if isinstance(cell, str) else cell for cell in row]
        for row in rows
    )
    return text.getvalue().encode()
