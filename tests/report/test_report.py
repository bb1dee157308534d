"""What goes into a report, and the command that writes it."""

import math
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracker
from support.reports import add_image, append_points, curve_of, decoded, embedded, make_run, unpack
from tracker import events
from tracker._report.curves import Clock, Curve, aligned
from tracker._report.packing import build_report
from tracker._report.plain import evenly_spaced, line, settings
from tracker.errors import LogError


def cli(*arguments, cwd):
    command = [sys.executable, "-m", "tracker", "report", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def test_the_command_writes_a_file_and_names_the_damaged_run(study, tmp_path):
    done = cli(study, cwd=tmp_path)
    assert (done.returncode, done.stdout[:25]) == (0, "Wrote report.html (5 runs")
    assert re.fullmatch(r"Warning: future: .*upgrade tracker.*\n", done.stderr)
    html = (tmp_path / "report.html").read_text()
    policy = re.search('Content-Security-Policy" content="(.*?)"', html)[1]
    assert policy.startswith("default-src 'none'")
    assert not re.search(r"unsafe|self|http|\*", policy)
    assert str(study) not in html

    done = cli(study / "wild", "-o", "report.html/inside", cwd=tmp_path)
    assert done.returncode == 1
    assert re.fullmatch(r"Error: cannot write report.html/inside: .*--output\n", done.stderr)


def test_nothing_to_report_is_an_error(study, tmp_path):
    for path, reason in [
        (tmp_path, "holds none"),
        (tmp_path / "absent", "not a folder"),
        (study / "future", "upgrade"),
    ]:
        with pytest.raises(LogError, match=reason):
            build_report([path])
    assert "holds none" in build_report([study / "wild", tmp_path]).problems[0]


def test_a_real_run_shows_its_surviving_history(run_dir):
    with tracker.start(run_dir, plugins=[]) as run:
        for step in (1, 2, 3):
            run.log(loss=float(step), step=step)
    with tracker.start(run_dir, plugins=[], resume=True, step=1) as run:
        run.log(loss=20.0, step=2)
        overview, runs = unpack(build_report([run_dir]).html)
    assert [(row["name"], row["status"]) for row in overview["runs"]] == [(run_dir.name, "running")]
    curve = curve_of(runs[run_dir.name], "loss")
    assert (curve["steps"], curve["values"]) == ([1, 2], [1, 20])


def test_a_damaged_line_is_named_and_the_rest_shown(tmp_path):
    run = make_run(tmp_path / "a", loss=[1])
    with (run.dir / "log/0001.jsonl").open("ab") as log:
        log.write(b"\xff not an event\n")
    run.log([2], loss=0).end()
    report = build_report([tmp_path])
    assert report.problems[0].startswith("a: log/0001.jsonl, line 5")
    assert curve_of(unpack(report.html)[1]["a"], "loss")["values"] == [1, 2]


@pytest.mark.parametrize(
    ("adam", "sgd", "grouped"),
    [
        ({"seed": 1, "lr": 1}, {"lr": 1.0, "seed": 2}, True),
        ({"recipe": {"seed": 1}, "dir": "x"}, {"recipe": {"seed": 2}, "dir": "y"}, True),
        ({"randomSeed": 1, "out": "r/adam/"}, {"randomSeed": 2, "out": "r/sgd"}, True),
        ({"random_state": 1, "DATA_SEED": 1}, {"random_state": 2, "DATA_SEED": 2}, True),
        ({"seed": 1, "optimizer": "adam"}, {"seed": 2, "optimizer": "sgd"}, False),
        ({"seed": 1, "data": {"dir": "x"}}, {"seed": 2, "data": {"dir": "y"}}, False),
        ({"seed": 1, "on": True}, {"seed": 2, "on": 1}, False),
        ({"seed_fraction": 0.1}, {"seed_fraction": 0.2}, False),
        ({"seed": 1}, {"seed": 1}, False),
        ({}, {}, False),
    ],
)
def test_which_runs_are_seeds_of_one_experiment(tmp_path, adam, sgd, grouped):
    make_run(tmp_path / "adam", adam)
    make_run(tmp_path / "sgd", sgd)
    overview, _ = unpack(build_report([tmp_path]).html)
    assert [row["group"] for row in overview["runs"]] == [0 if grouped else None] * 2


def test_groups_are_named_after_their_runs_or_else_their_settings(tmp_path):
    for name, lr in [("low-seed10", 1), ("low-seed11", 1), ("x", 2), ("y", 2)]:
        make_run(tmp_path / name, {"lr": lr, "seed": name})
    overview, _ = unpack(build_report([tmp_path]).html)
    assert [group["label"] for group in overview["groups"]] == ["low", "lr=2"]


@pytest.mark.parametrize(
    ("names", "label"),
    [
        (["2030-01-31_10-00-00_ab12cd", "2030-01-31_10-05-00_0f3e21"], "2 seeds"),
        (["adam_20300131-1000", "adam_20300131-1005"], "adam"),
        (["mellow-otter-417", "misty-river-120"], "like mellow-otter-417"),
    ],
)
def test_no_group_is_named_by_a_time_or_a_part_of_a_word(tmp_path, names, label):
    for seed, name in enumerate(names):
        make_run(tmp_path / name, {"seed": seed})
    assert unpack(build_report([tmp_path]).html)[0]["groups"][0]["label"] == label


@pytest.mark.parametrize(
    ("rates", "labels"),
    [((0.12345, 0.5), ["lr≈0.123", "lr=0.5"]), ((0.12345, 0.12346), ["lr=0.12345", "lr=0.12346"])],
)
def test_a_label_rounds_a_setting_only_while_it_stays_distinct(tmp_path, rates, labels):
    for trial in range(4):
        make_run(tmp_path / str(trial), {"recipe": {"lr": rates[trial % 2], "seed": trial}})
    overview, _ = unpack(build_report([tmp_path]).html)
    assert [group["label"] for group in overview["groups"]] == labels


def test_a_run_of_another_kind_does_not_flood_the_table(tmp_path):
    for name, rate in [("a", 1), ("b", 2)]:
        make_run(tmp_path / name, dict.fromkeys("abcdefgh", 0) | {"rate": rate})
    make_run(tmp_path / "other")
    overview, _ = unpack(build_report([tmp_path]).html)
    assert overview["keys"] == ["rate"]
    assert overview["runs"][0]["config"]["h"] == "0"  # the filter still finds it


def test_ten_million_points_keep_their_spikes_nans_and_mean():
    steps = np.arange(10_000_000)
    values = (steps % 10 == 0).astype(float)  # its extremes average 0.5, and it averages 0.1
    values[[1_234_567, 7_654_321, 5_000_001]] = 99, -99, math.nan
    curve = Curve(len(steps), lambda: (steps, steps / 10, values))
    points = decoded(aligned([(curve, Clock([(0, 1e6)]))], 2000)[0])
    at = dict(zip(points["steps"], points["values"], strict=True))
    assert len(at) <= 2000
    assert (at[1_234_567], at[7_654_321], math.isnan(at[5_000_001])) == (99, -99, True)
    assert {step + side for step in (1_234_567, 5_000_001) for side in (-1, 1)} <= at.keys()
    pairs = [(n, mean) for n, mean in zip(points["counts"], points["means"], strict=True) if n]
    assert sum(n for n, _ in pairs) == 9_999_999
    assert sum(n * mean for n, mean in pairs) == pytest.approx(1_000_000)


@given(
    st.lists(st.dictionaries(st.integers(0, 300), st.floats(), min_size=1), min_size=1, max_size=3),
    st.integers(1, 60),
    st.none() | st.tuples(st.integers(-5, 150), st.integers(150, 400)),
)
def test_thinned_curves_hold_logged_points_at_the_same_steps(series, limit, window):
    series = [dict.fromkeys(range(0, 300, 3 + i), 1.0) | own for i, own in enumerate(series)]
    curves = [Curve.of([(step, 0.0, value) for step, value in each.items()]) for each in series]
    sent = [decoded(each) for each in aligned([(c, Clock([])) for c in curves], limit, window)]
    low, high = window or (0, 300)
    anywhere = {step for curve in sent for step in curve["steps"] if low <= step <= high}
    for logged, curve in zip(series, sent, strict=True):
        np.testing.assert_array_equal(curve["values"], [logged[step] for step in curve["steps"]])
        assert anywhere & logged.keys() <= set(curve["steps"])


def test_curves_that_fit_are_whole_and_exact(seeds):
    _, runs = unpack(build_report([seeds]).html)
    for name, run in runs.items():
        logged = tracker.load(seeds / name).metric("loss").values
        np.testing.assert_array_equal(curve_of(run, "loss")["values"], logged)


def test_a_crowded_run_fits_its_budget_and_says_what_is_left_out(tmp_path):
    random = np.random.default_rng(0)
    run = make_run(tmp_path / "a", {f"key{i}": random.bytes(100).hex() for i in range(600)})
    names = [*(f"layer/{i}" for i in range(300)), "valid/loss"]
    rows = random.random((120, len(names))).tolist()
    append_points(run, ((s, dict(zip(names, row, strict=True))) for s, row in enumerate(rows)))
    for step in range(41):
        add_image(run, "noise", step, random.integers(0, 256, (48, 48, 3), np.uint8))
    run.add(*(events.Alert(kind="k", message=random.bytes(300).hex()) for _ in range(300)))

    report = build_report([tmp_path], shared_bytes=200_000)
    assert 150_000 < len(dict(embedded(report.html)["packed"])["a"]) <= 200_000
    packed = unpack(report.html)[1]["a"]
    assert packed["details"]["metrics"][0]["name"] == "valid/loss"
    assert {0, 8, 24, 40} <= {frame["step"] for frame in packed["extras"]["albums"][0]["frames"]}
    for total in ["301 metrics", "41 images", "600 config keys", "300 k events"]:
        assert any(f" of {total}" in text for text in report.omissions)


def test_a_run_uses_the_room_that_others_leave(tmp_path):
    random, run = np.random.default_rng(0), make_run(tmp_path / "media")
    for step in range(41):
        add_image(run, "noise", step, random.integers(0, 256, (48, 48, 3), np.uint8))
    for name in "abcd":
        make_run(tmp_path / name, loss=[1])
    assert build_report([tmp_path], shared_bytes=1_000_000).omissions == []
    [omission] = build_report([tmp_path], shared_bytes=1_000_000, most_bytes=220_000).omissions
    assert "of 41 images" in omission


def test_a_report_has_all_of_a_steps_pictures_and_whole_tables(tmp_path):
    random = np.random.default_rng(0)
    with tracker.start(tmp_path / "a", plugins=[]) as run:
        for step in range(12):
            rows = [{"text": random.bytes(100).hex()} for _ in range(130)]
            run.log_table("guesses", rows, step=step)
            run.log_image("grid", np.full((2, 2), step, np.uint8), step=0)
    report = build_report([tmp_path], shared_bytes=200_000)
    packed = unpack(report.html)[1]["a"]
    tables, images = (album["frames"] for album in packed["extras"]["albums"])
    assert (len(images), tables[-1]["step"]) == (12, 11)
    assert {len(packed["attachments"][frame["id"]]["rows"]) for frame in tables} == {130}
    assert report.omissions == [f"a: {len(tables)} of 12 tables are shown."]


def test_of_many_runs_the_newest_have_curves_and_all_have_rows(tmp_path):
    for name, started in [("a", 1), ("b", 3), ("c", 2)]:
        log = make_run(tmp_path / name, loss=[1]).dir / "log/0001.jsonl"
        log.write_text(log.read_text().replace('"time":17', f'"time":{started}7'))
    overview, runs = unpack(build_report([tmp_path], most_bytes=1).html)
    assert [row["detailed"] for row in overview["runs"]] == [False, True, False]
    assert list(runs) == ["b"]
    assert "1 of 3 runs" in overview["omissions"][0]


def test_files_come_only_from_inside_the_run(tmp_path):
    pixels = np.zeros((2, 2), np.uint8)
    outside = add_image(make_run(tmp_path / "outside"), "i", 1, pixels).dir / "media/0.png"
    run = add_image(make_run(tmp_path / "a"), "good", 1, pixels)
    (run.dir / "media/link.png").symlink_to(outside)
    (run.dir / "linked").symlink_to(outside.parent)
    paths = ["media/link.png", "linked/0.png", "../outside/media/0.png", str(outside)]
    for path in [*paths, "log/0001.jsonl", "media/absent.png", "media"]:
        run.add(events.Image(name="bad", path=path, width=2, height=2))
    (run.dir / "media/link.wav").symlink_to(outside)
    (run.dir / "media/page.html").write_text("<script></script>")
    for path in [*paths, "media/link.wav", "media/page.html"]:
        run.add(events.Audio(name="bad", path=path))
        run.add(events.Table(name="bad", path=path, rows=1, columns=1))
    run.add(*(events.Artifact(name="bad", path=p, size=outside.stat().st_size) for p in paths))
    report = build_report([run.dir])
    packed = unpack(report.html)[1]["a"]
    assert [album["name"] for album in packed["extras"]["albums"]] == ["good"]
    assert len(packed["attachments"]) == 1
    assert "media/link.png" in report.problems[0]


def test_different_settings_read_differently():
    values = [1, "1", True, "true", None, "null", "", [1], 0.001, "x" * 999, "x" * 1000]
    texts = settings((str(index), value) for index, value in enumerate(values))
    assert len(set(texts.values())) == len(values)
    assert settings([("a", 1.0), ("b", "adam"), ("c", [2.0])]) == {
        "a": "1",
        "b": "adam",
        "c": "[2]",
    }
    assert line("a\n\ud800") == "a\\n\\ud800"


@given(st.integers(0, 200), st.integers(0, 50))
def test_spaced_items_are_distinct_in_order_and_include_the_ends(count, limit):
    chosen = evenly_spaced(range(count), limit)
    assert chosen == sorted(set(chosen))
    assert len(chosen) == min(count, limit)
    if len(chosen) > 1:
        assert (chosen[0], chosen[-1]) == (0, count - 1)
