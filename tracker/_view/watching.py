"""The three outputs of ``tracker watch``: a full screen, plain lines and JSON lines."""

import shutil
import time
from collections.abc import Iterator
from dataclasses import asdict

from tracker._shared.text import encodable, printable
from tracker._view.curves import plot
from tracker._view.live import LiveRun, Progress
from tracker._view.terminal import GAP, cells, duration, emit, fit, number, strict_json

_POLL_SECONDS = 0.5
_SILENCE_SECONDS = 30
_LINE_METRICS = 8
_PLOT_WIDTH, _PLOT_HEIGHT, _TALLEST_PLOT = 39, 8, 20


def updates(run: LiveRun, interval: float, last_step: int | None, once: bool) -> Iterator[Progress]:
    """Yields the run's progress every ``interval`` seconds, and at once when it ends."""
    due = 0.0
    while True:
        ended = run.status != "running"
        if ended or time.monotonic() >= due:
            yield run.progress(last_step)
            due = time.monotonic() + interval
        if ended or once:
            return
        time.sleep(max(0.0, min(_POLL_SECONDS, due - time.monotonic())))
        run.poll()


def _status_fields(progress: Progress) -> list[str]:
    fields: list[str] = [progress.status]
    if progress.epoch:
        fields.append(
            f"epoch {progress.epoch}" + (f"/{progress.epochs}" if progress.epochs else "")
        )
    total = f"/{progress.last_step:,}" if progress.last_step else ""
    fields.append(f"step {progress.step:,}{total}")
    if progress.eta_seconds is not None:
        fields.append(f"ETA {duration(progress.eta_seconds)}")
    if progress.seconds_per_step is not None:
        fields.append(f"{progress.seconds_per_step:.3g} s/step")
    if progress.status == "running" and progress.silent_seconds > _SILENCE_SECONDS:
        fields.append(f"silent for {duration(progress.silent_seconds)}")
    return fields


def _notices(run: LiveRun) -> list[str]:
    alerts = [f"{alert.level} at step {alert.step:,}: {alert.message}" for alert in run.alerts]
    end = run.metadata.end
    return [*alerts, *run.damage, *([f"{end.status}: {end.reason}"] if end and end.reason else [])]


def frame(label: str, run: LiveRun, progress: Progress, width: int, height: int) -> list[str]:
    """Lays out one screen: a status line, as many curves as fit, and the latest notices."""
    status = "  ".join(_status_fields(progress))
    top = f"{fit(label, max(8, width - len(status) - GAP))}  {status}"[:width]
    notices = [fit(notice, width) for notice in _notices(run)[-3:]]
    names = [name for name in run.names() if name in run.curves]
    room = height - len(notices) - 2
    if not names:
        return [top, "no metrics yet" if progress.status == "running" else "no metrics", *notices]
    most_across, most_down = max(1, (width + GAP) // (_PLOT_WIDTH + GAP)), room // _PLOT_HEIGHT
    across = min(most_across, -(-len(names) // max(1, most_down)))
    down = min(most_down, -(-len(names) // across))
    each = (width + GAP) // across - GAP
    lines = [top]
    for row in range(down):
        tall = min(_TALLEST_PLOT, room // down)
        panels = [_panel(run, n, each, tall) for n in names[row * across : (row + 1) * across]]
        lines += [(" " * GAP).join(parts).rstrip() for parts in zip(*panels, strict=True)]
    drawn = set(names[: across * max(0, down)])
    if rest := [name for name in run.names() if name not in drawn]:
        lines.append(fit(_values(run, rest), width))
    return lines + notices


def _panel(run: LiveRun, name: str, width: int, height: int) -> list[str]:
    steps, _, values = run.curves[name].arrays()
    value = number(run.last[name])
    title = f"{fit(name, width - len(value) - GAP)}  {value}"
    return [title + " " * (width - cells(title)), *plot(steps, values, width, height - 1)]


def _values(run: LiveRun, names: list[str]) -> str:
    shown = [f"{name} {number(run.last[name])}" for name in names[:_LINE_METRICS]]
    more = [f"and {len(names) - len(shown):,} more"] if len(names) > len(shown) else []
    return "  ".join(shown + more)


def show_screen(label: str, run: LiveRun, progresses: Iterator[Progress]) -> None:
    """Takes over the terminal while the run lives, and leaves the last picture behind."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    def picture(progress: Progress) -> list[str]:
        width, height = shutil.get_terminal_size()
        return frame(label, run, progress, max(20, width), height - 1)

    progress = next(progresses)
    try:
        with Live(
            console=Console(), screen=True, auto_refresh=False, redirect_stdout=False
        ) as live:
            while True:
                live.update(Text("\n".join(picture(progress)), no_wrap=True), refresh=True)
                if (following := next(progresses, None)) is None:
                    break
                progress = following
    finally:
        emit(picture(progress))


def show_lines(label: str, run: LiveRun, progresses: Iterator[Progress]) -> None:
    printed: set[str] = set()
    previous = ""
    for progress in progresses:
        line = "  ".join([label, *_status_fields(progress), _values(run, run.names())]).rstrip()
        news = [notice for notice in _notices(run) if notice not in printed]
        printed.update(news)
        if lines := news + ([line] if line != previous else []):
            emit(map(printable, lines))
        previous = line


def show_json(label: str, run: LiveRun, progresses: Iterator[Progress]) -> None:
    alerts_printed = 0
    for progress in progresses:
        news = {"alerts": run.alerts[alerts_printed:], "problems": list(map(encodable, run.damage))}
        emit([strict_json({"run": label} | asdict(progress) | {"metrics": run.last} | news)])
        alerts_printed = len(run.alerts)
