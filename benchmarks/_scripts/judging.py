"""Runs a script straight through and then with its stops, and says what the resume came to."""

import os
import signal
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tracker
from benchmarks._scripts.generator import Script
from benchmarks._scripts.part import Outcome
from benchmarks._scripts.starting import INTERRUPTED, REFUSED, start
from tracker.events import Alert

_EXIT_CODES = {
    "SIGTERM": 128 + signal.SIGTERM,
    "SIGKILL": -signal.SIGKILL,
    "exception": INTERRUPTED,
}


@dataclass(frozen=True)
class Trial:
    script: Script
    outcome: Outcome
    reason: str = ""

    @property
    def failed(self) -> bool:
        return self.outcome not in self.script.allowed

    def __str__(self) -> str:
        return f"Seed {self.script.seed}: {self.outcome}: {self.reason}"


def _results(folder: Path, timing: str = "") -> dict[str, object]:
    """The weights that the script exported, and its curves. Text keeps every bit, and NaN equal."""
    record = tracker.load(folder / "run")
    curves = (record.metric(name) for name in record.names if name.split("/")[-1] != timing)
    files = {path.name: path.read_text() for path in folder.glob("*.json")}
    return files | {each.name: repr((each.steps, each.values)) for each in curves}


def _history(folder: Path) -> object:
    kept = tracker.checkpoints.kept(folder / "run")
    return _results(folder), tracker.load(folder / "run").config, [each.step for each in kept]


def _alerts(folder: Path) -> list[Alert]:
    return [event for event in tracker.load(folder / "run").events() if isinstance(event, Alert)]


def _output(folder: Path) -> str:
    return (folder / "output.txt").read_text()[-2000:].rstrip()


def _compare(script: Script, straight: Path, stopped: Path) -> Trial:
    expected, found = _results(straight, script.timing), _results(stopped, script.timing)
    resumes = tracker.load(stopped / "run").resumes
    marks = [each.message for each in resumes if each.verdict in ("diverged", "approximate")]
    if differing := sorted(n for n in expected | found if expected.get(n) != found.get(n)):
        said = marks or [each.message for each in resumes]
        reason = f"{', '.join(differing)} differ; {'; '.join(said) or 'no resume is listed'}"
        return Trial(script, Outcome.MARKED if marks else Outcome.WRONG, reason)

    # A script with state that cannot be saved may be told so, whether or not it is ever resumed.
    fair = {alert.kind for alert in _alerts(straight)} if len(script.allowed) > 1 else set()
    alerts = [f"{each.kind}: {each.message}" for each in _alerts(stopped) if each.kind not in fair]
    if marks or alerts:
        return Trial(script, Outcome.FALSE_ALARM, "; ".join(dict.fromkeys(marks + alerts)))
    # An earlier resume may have been stopped again before its check, so only the last must have one.
    for last in resumes[-1:]:
        if last.verdict == "unchecked" and script.stops[-1].repeatable(last.step) > 0:
            return Trial(script, Outcome.UNCHECKED, last.message)
    return Trial(script, Outcome.EXACT)


def try_script(script: Script, folder: Path) -> Trial:
    (folder / "script.py").write_text(script.text)
    straight, stopped = folder / "straight", folder / "stopped"
    if code := start(straight):
        return Trial(script, Outcome.ERROR, f"the straight run gave {code}\n{_output(straight)}")
    if "NaN" in (straight / "final.json").read_text():
        return Trial(script, Outcome.ERROR, "the weights are NaN, which would hide a difference")

    for index, stop in enumerate([*script.stops, None]):
        before = _history(stopped) if index else None
        code = start(stopped, str(stop or ""), entropy=index)
        if code == REFUSED and index:
            if _history(stopped) != before:
                reason = f"a refusal changed the record\n{_output(stopped)}"
                return Trial(script, Outcome.ERROR, reason)
            return Trial(script, Outcome.REFUSED, _output(stopped).split("tracker.errors.")[-1])
        if code != (_EXIT_CODES[stop.how] if stop else 0):
            reason = f"start {index + 1} gave {code}\n{_output(stopped)}"
            return Trial(script, Outcome.ERROR, reason)
    return _compare(script, straight, stopped)


def try_scripts(scripts: Iterable[Script], jobs: int | None = None) -> Iterator[Trial]:
    """Tries ``jobs`` scripts at a time, by default one for each core."""

    def in_new_folder(script: Script) -> Trial:
        with tempfile.TemporaryDirectory(prefix="script-", ignore_cleanup_errors=True) as folder:
            try:
                return try_script(script, Path(folder))
            except (TimeoutError, tracker.TrackerError) as error:
                return Trial(script, Outcome.ERROR, repr(error))

    with ThreadPoolExecutor(jobs or os.cpu_count()) as pool:
        yield from pool.map(in_new_folder, scripts)
