"""How soon the browser view shows large folders and answers its user, beside TensorBoard."""

import json
import re
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results

_FLAGS = [
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_LONGEST_SECONDS = 120
_STARTING = "from the command to its address"
#: Each page tells in its own way that the charts on the screen have their data.
_OURS_DRAWN = """document.body?.ariaBusy === "false" && document.querySelector(".chart canvas") &&
    ![...document.querySelectorAll(".chart[aria-busy=true]")]
        .some(chart => chart.getBoundingClientRect().top < innerHeight)"""
_THEIRS_DRAWN = """document.querySelector("line-chart") && !document.querySelector("mat-spinner") &&
    performance.getEntriesByType("resource").some(entry => entry.name.endsWith("/timeSeries"))"""
#: It resolves to the time from the last input, or from the navigation, to the frame after that.
_STOPWATCH = """() => {
    let began = 0;
    const deadline = performance.now() + 60000;
    for (const type of %s) addEventListener(type, event => { began = event.timeStamp }, true);
    const frame = () => new Promise(requestAnimationFrame);
    window.measured = (async () => {
        do {
            await frame();
            if (performance.now() > deadline) throw new Error("the page did not get there");
        } while (!((began || %s) && %s));
        await frame();
        return performance.now() - began;
    })();
}"""


@dataclass(frozen=True)
class _Viewer:
    drawn: str
    plot: str
    #: The placeholders of the boxes that filter runs and metrics.
    boxes: dict[str, str]
    #: What holds the text first, once that filter has taken effect.
    filtered: dict[str, str]


_OURS = _Viewer(
    _OURS_DRAWN,
    ".u-over",
    {"runs": "Filter runs", "names": "Filter by name"},
    {"runs": "#runs tbody tr", "names": ".chart h3"},
)
_THEIRS = _Viewer(
    _THEIRS_DRAWN,
    "line-chart-interactive-view",
    {"runs": "Filter runs", "names": "Filter tags"},
    {"runs": "runs-table tb-data-table-content-row", "names": "scalar-card .tag"},
)


def write(
    folder: Path, runs: int, lines: int, width: int, names: int, peer: bool = True
) -> dict[str, float]:
    """Writes a sweep of four seeds, and for the ``peer`` the same points as event files."""
    from benchmarks._logs import copy_to_event_file, write_run

    for index in range(runs):
        setting, run = index // 4, folder / "runs" / f"run-{index}"
        config = {"lr": 10 ** -(1 + setting % 25 / 8), "depth": setting // 25, "seed": index % 4}
        write_run(run, lines, width, names=names, config=config, seed=index)
        if peer:
            copy_to_event_file(run, folder / "events" / run.name)
    return {}


@contextmanager
def _served(folder: Path, *command: str) -> Iterator[str]:
    with (output := folder / f"{command[0]}.txt").open("w") as file:
        server = subprocess.Popen([sys.executable, "-m", *command], stdout=file, stderr=file)
    try:
        while not (found := re.search(r"http://127\.0\.0\.1:\d+/(\?\S+)?", output.read_text())):
            if server.poll() is not None:
                raise RuntimeError(output.read_text())
            time.sleep(0.05)
        yield found[0]
    finally:
        server.terminate()
        server.wait()


def _wait_for_tensorboard(url: str, runs: int, last_step: int, tag: str) -> None:
    """It loads in the background, and is timed only once it has every run to its end."""
    opener, deadline = build_opener(ProxyHandler({})), time.monotonic() + _LONGEST_SECONDS
    query = urlencode({"run": f"run-{runs - 1}", "tag": tag})
    while time.monotonic() < deadline:
        try:
            points = json.load(opener.open(f"{url}data/plugin/scalars/scalars?{query}"))
            if (
                points[-1][1] == last_step
                and len(json.load(opener.open(f"{url}data/runs"))) == runs
            ):
                return
        except (OSError, IndexError):
            pass
        time.sleep(0.5)
    raise TimeoutError("TensorBoard did not load its event files")


def _visit(browser: Any, url: str, viewer: _Viewer, search: list[str] | None) -> dict[str, float]:
    """Opens the page with an empty browser cache. With a ``search`` it then filters and zooms."""
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        page = context.new_page()
        page.set_default_timeout(1000 * _LONGEST_SECONDS)

        def timed(event: str, act: Any, done: str = "true") -> float:
            page.wait_for_timeout(500)  # a user looks before the next move
            page.evaluate(_STOPWATCH % (json.dumps([event]), "false", f"{done} && {viewer.drawn}"))
            act()
            return float(page.evaluate("measured"))

        page.add_init_script(f"({_STOPWATCH % ('[]', 'true', viewer.drawn)})()")
        page.goto(url, wait_until="commit")
        times = {"first screen": page.evaluate("measured")}
        if search is None:
            return times
        if search and viewer is _OURS and search[0] == "runs":
            times["settings table"] = timed("input", page.get_by_label("Settings").check)
            page.get_by_label("Runs", exact=True).and_(page.get_by_role("radio")).check()
            times["sweep tab"] = _sweep_tab(page)
        if search:
            what, text = search
            first = f"document.querySelector({json.dumps(viewer.filtered[what])})"
            box = page.locator(f"input[placeholder^='{viewer.boxes[what]}']")
            done = f"{first}?.textContent.includes({json.dumps(text)})"
            if viewer is _THEIRS and what == "runs":  # this box waits for a key to come up
                box.fill(text)
                times["filter"] = timed("keyup", lambda: box.press("End"), done)
            else:
                times["filter"] = timed("input", lambda: box.fill(text), done)
            box.press("Tab")
        plot = page.locator(viewer.plot).first.bounding_box()
        page.mouse.move(plot["x"] + plot["width"] / 4, plot["y"] + plot["height"] / 4)
        page.mouse.down()
        page.mouse.move(
            plot["x"] + plot["width"] * 3 / 4, plot["y"] + plot["height"] * 3 / 4, steps=3
        )
        times["zoom"] = timed("mouseup", page.mouse.up)
        if viewer is _OURS:
            page.mouse.down()
            shown = 'document.querySelector("#step [aria-label=Values]")'
            times["select a step"] = timed("mouseup", page.mouse.up, shown)
        return times


def _sweep_tab(page: Any) -> float:
    page.evaluate(_STOPWATCH % ('["click"]', "false", 'document.querySelector(".setting")'))
    page.get_by_role("tab", name="Sweep").click()
    taken = float(page.evaluate("measured"))
    page.get_by_role("tab", name="Curves").click()
    return taken


def browse(folder: Path, rounds: int, search: list[str]) -> dict[str, Any]:
    """Returns, for each viewer and action, the milliseconds of each round."""
    from playwright.sync_api import sync_playwright

    import tracker

    runs, report = folder / "runs", folder / "report.html"
    subprocess.run([sys.executable, "-m", "tracker", "report", runs, "-o", report], check=True)
    count = len(list(runs.iterdir()))
    last_step = int(tracker.load(runs / f"run-{count - 1}").metric("metric/0").to_numpy()[0][-1])
    times: Any = defaultdict(lambda: defaultdict(list))
    tensorboard = ["tensorboard.main", "--logdir=events", "--host=127.0.0.1", "--port=0"]
    with sync_playwright() as playwright, ExitStack() as stack:
        theirs = ""
        if (folder / "events").exists():
            theirs = stack.enter_context(_served(folder, *tensorboard, "--reload_interval=3600"))
            _wait_for_tensorboard(theirs, count, last_step, "metric/0")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_FLAGS)

        def visit(name: str, url: str, viewer: _Viewer, search: list[str] | None) -> None:
            for action, taken in _visit(browser, url, viewer, search).items():
                times[name][action].append(taken)

        for _ in range(rounds):
            began = time.perf_counter()
            with _served(folder, "tracker", "ui", "runs", "--port=0") as ours:
                times["ui"][_STARTING].append(1000 * (time.perf_counter() - began))
                visit("ui, just started", ours, _OURS, None)
                # The server goes on to search the log for media, and this waits for that.
                build_opener(ProxyHandler({})).open(
                    ours.replace("?", "api/extras?run=run-0&")
                ).read()
                visit("ui", ours, _OURS, search)
            visit("report", report.as_uri(), _OURS, search)
            if theirs:
                visit("TensorBoard", theirs, _THEIRS, search)
    return dict(times)


def measure(bench: Bench) -> Results:
    """The browser view."""
    if not shutil.which("chromium"):
        yield "Skipped: there is no chromium on PATH."
        return
    runs, names, points = bench.size((1000, 5000, 10_000_000), (16, 20, 1000))
    folders = {
        f"{runs:,} runs": ((runs, 100, 3, 3, True), ["runs", "run-12"]),
        f"{10 * runs:,} runs": ((10 * runs, 100, 3, 3, False), ["runs", "run-12"]),
        f"{names:,} names": ((1, 10 * names, 10, names, True), ["names", "metric/12"]),
        f"{points:,} points": ((1, points, 1, 1, True), []),
    }
    for what, (shape, search) in folders.items():
        folder = bench.folder()
        keys = ("runs", "lines", "width", "names", "peer")
        bench.run(Job(write, dict(zip(keys, shape, strict=True))), folder)
        times = bench.run(Job(browse, {"rounds": bench.size(3, 1), "search": search}), folder)
        for viewer, actions in times.items():
            for action, taken in actions.items():
                limit = Target("≤", 2000 if action == "first screen" else 200)
                target = None if viewer == "TensorBoard" or action == _STARTING else limit
                yield Figure(f"{what}: {viewer}, {action}", taken, "ms", target)
        shutil.rmtree(folder)
