"""Finding runs, summarising them, and the parts that draw them."""

import math
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracker
from support.handmade import EPOCH, HandmadeRun
from tracker._record import summary as summaries
from tracker._record.summary import leave_summary, summarise
from tracker._shared.thin import thin
from tracker._view.configs import config_differences
from tracker._view.curves import plot, sparkline
from tracker._view.discover import find_runs, labels, short_labels
from tracker._view.live import Curve
from tracker._view.terminal import cells, fit
from tracker.errors import LogError
from tracker.events import EpochEnd, Goal, Metrics


def test_runs_are_found_once_and_no_link_is_followed(tmp_path):
    top = tmp_path / "top"
    for name in "b/seed", "a/seed", "a/seed/nested", "../outside":
        HandmadeRun(top / name)
    (top / "link").symlink_to(tmp_path / "outside")
    (top / "loop").symlink_to(top)
    (top / "c" / "log").mkdir(parents=True)
    (tmp_path / "alias").symlink_to(top)
    runs = find_runs([top, top / "a", tmp_path / "alias"])
    assert runs == [top / "a/seed", top / "b/seed"]
    assert labels(runs) == short_labels(runs) == ["a/seed", "b/seed"]
    assert labels(runs[:1]) == ["seed"]
    assert find_runs([top / "link"]) == [top / "link"]
    with pytest.raises(LogError, match="is not a folder"):
        find_runs([top / "missing"])


def test_a_summary_tells_the_surviving_history(run_dir):
    made = HandmadeRun(run_dir).add(Goal(name="score", mode="max"))
    for step, value in enumerate([math.nan, 2.0, 5.0, 5.0, 99.0], 1):
        made.add(Metrics(step=step, values={"score": value, "void": math.nan}))
        made.add(EpochEnd(step=step, epoch=step, seconds=1, total_seconds=step))
    made.time += 1000
    made.start(from_step=4).add(Metrics(step=5, values={"score": 3.0})).end("failed", reason="oh")
    for summary in summarise(run_dir), summarise(run_dir):
        assert dict(summary.metrics["score"]) == {
            "count": 5,
            "last": 3.0,
            "last_step": 5,
            "min": 2.0,
            "min_step": 2,
            "max": 5.0,
            "max_step": 3,
        }
        assert math.isnan(summary.metrics["void"].min)
        assert dict(summary.best) == {"name": "score", "mode": "max", "value": 5.0, "step": 3}
        assert (summary.status, summary.reason, summary.step, summary.epoch) == (
            "failed",
            "oh",
            5,
            4,
        )
        assert (summary.started, summary.updated, summary.seconds) == (EPOCH, EPOCH + 1014, 11 + 2)
        assert (summary.dir, summary.name, summary.attempts) == (run_dir, run_dir.name, 2)


def test_the_goal_falls_back_on_the_usual_losses(run_dir):
    made = HandmadeRun(run_dir).log([1], accuracy=0)
    assert summarise(run_dir).best is None
    for name in "loss", "train/loss", "valid/loss":
        made.log([2], **{name: 0})
        assert summarise(run_dir).best.name == name


def test_the_status_follows_the_lock(run_dir):
    with tracker.start(run_dir, plugins=[]) as run:
        run.log(loss=1.0)
        assert summarise(run_dir).status == "running"
        shutil.copytree(run_dir, orphan := run_dir.with_name("orphan"))
    assert (summarise(run_dir).status, summarise(orphan).status) == ("finished", "killed")


def test_a_left_summary_serves_a_copy_without_reading_its_log(run_dir, tmp_path, monkeypatch):
    HandmadeRun(run_dir).log(range(5), loss=0).end()
    leave_summary(run_dir)
    shutil.copytree(run_dir, tmp_path / "copy")
    monkeypatch.delattr(summaries, "_from_log")
    summary = summarise(tmp_path / "copy")
    assert (summary.name, summary.step) == ("copy", 4)


def test_a_cached_summary_is_never_stale(run_dir):
    made = HandmadeRun(run_dir).log(range(5), loss=0)
    log = run_dir / "log" / "0001.jsonl"

    def seen():
        first, cached = summarise(run_dir), summarise(run_dir)
        assert first == cached
        return first.metrics["loss"].max, len(first.problems)

    assert seen() == (4, 0)
    made.log([5], loss=0)
    assert seen() == (5, 0)
    log.write_text(log.read_text().replace('"loss":5.0', '"loss":7.0'))
    assert seen() == (7, 0)
    made.start(from_step=3)
    assert seen() == (3, 0)
    (run_dir / ".cache" / "summary.json").write_text('{"version": 1}')
    assert seen() == (3, 0)
    log.write_text(log.read_text().replace('"loss":3.0', '"loss":###'))
    assert seen() == (2, 1)


def test_an_unreadable_run_gives_a_problem(run_dir, tmp_path):
    HandmadeRun(run_dir).end()
    assert summarise(run_dir).status == "finished"
    (run_dir / "log").rename(tmp_path / "log")
    (run_dir / "log").symlink_to(tmp_path / "log")
    summary = summarise(run_dir)
    assert summary.status is None
    assert "links are not followed" in summary.problems[0]


def test_config_differences():
    first = {"same": 1, "nan": math.nan, "flag": True, "m": {"depth": 2, "x": [1]}, "only": None}
    second = {"same": 1.0, "nan": float("nan"), "flag": 1, "m": {"depth": 3, "x": [1]}}
    assert config_differences([first, second]) == {
        "flag": {0: True, 1: 1},
        "m.depth": {0: 2, 1: 3},
        "only": {0: None},
    }


@given(st.lists(st.floats(), max_size=200), st.integers(7, 60), st.booleans())
def test_thinning_keeps_the_ends_the_extremes_and_each_kind_of_non_number(items, limit, by_step):
    values = np.array(items)
    kept = thin(values, limit, np.arange(len(items)) ** 2 if by_step else None).tolist()
    assert len(kept) <= limit
    assert kept == sorted(set(kept))
    if items:
        assert (kept[0], kept[-1]) == (0, len(items) - 1)

    def marks(numbers):
        finite = [n for n in numbers if math.isfinite(n)] or [0]
        return min(finite), max(finite), {repr(n) for n in numbers if not math.isfinite(n)}

    assert marks([items[index] for index in kept]) == marks(items)


def test_a_growing_curve_stays_small_and_keeps_every_spike():
    curve, spikes = Curve(), range(777, 100_000, 5000)
    for step in range(100_000):
        curve.add(step, 0.0, 9.0 if step in spikes else math.nan if step == 50 else step % 2)
    steps, _, values = curve.arrays()
    assert len(steps) <= 4000
    assert steps[values == 9].tolist() == list(spikes)
    assert steps[np.isnan(values)].tolist() == [50]
    assert np.diff(steps).max() < 500


def test_a_plot():
    values = np.array([0, 0, 8, 0, math.nan, 0, 0, 0.0])
    assert plot(np.arange(8), values, 16, 4) == [
        "          8│⢀⣇  ",
        "          0│⣸⢸⣀⣀",
        "           └──!─",
        "            0  7",
    ]
    assert sparkline(np.array([0, 0, 1, 1, math.inf, 0, 7, 7]), 4) == "▁▂!█"


@given(st.lists(st.tuples(st.integers(-(2**63) + 1, 2**63 - 1), st.floats()), min_size=1))
@pytest.mark.filterwarnings("error")
def test_any_series_can_be_drawn(points):
    steps, values = map(np.array, zip(*points, strict=True))
    assert [len(line) for line in plot(steps, values, 40, 8)] == [40] * 8
    assert len(sparkline(values, 5)) == min(5, len(points))


@given(st.text(), st.integers(1, 30))
def test_fitted_text_is_no_wider_than_asked(text, width):
    assert cells(fit(text, width)) <= width
