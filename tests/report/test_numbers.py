"""Every number on a chart is what ``tracker.load`` gives, or is marked as approximate."""

import io
import math
import re
from contextlib import ExitStack
from xml.etree import ElementTree

import numpy as np
import PIL.Image
import pytest
from playwright.sync_api import expect

import tracker
from support.reports import LOST, SECOND_SPIKE, SPIKE, append_points, make_run, serving
from support.viewer import numbers, report_of, rounded, viewing
from tracker._report import packing


@pytest.fixture(scope="module")
def losses(seeds):
    """By seed and step. No run has a step 0."""
    return np.array(
        [[math.nan, *tracker.load(run).metric("loss").values] for run in sorted(seeds.iterdir())]
    )


@pytest.fixture(scope="module")
def addresses(seeds):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_LEAST_BYTES", 1)
        small = report_of(seeds, shared_bytes=400_000)
    with serving(seeds) as server:
        yield {"whole": report_of(seeds), "thinned": small, "live": server.url}


@pytest.fixture
def open_at(browser, addresses):
    with ExitStack() as stack:
        yield lambda source, view="", **options: stack.enter_context(
            viewing(browser, f"{addresses[source]}#{view}", **options)
        )


def check_group(row, losses):
    """Compares a tooltip's row with the logged values at the step that it names."""
    _, mean, spread, place = row
    step = int(numbers(place)[-1])
    values = losses[:, step][np.isfinite(losses[:, step])]
    assert numbers(mean) == [rounded(values.mean(), 5)]
    assert numbers(spread)[:2] == [rounded(values.std(ddof=1), 3), len(values)]
    assert "≈" not in mean
    return step


@pytest.mark.parametrize("source", ["whole", "thinned", "live"])
def test_the_mean_and_sd_of_seeds_are_those_of_the_logged_values(open_at, losses, source):
    view = open_at(source)
    note = view.chart("loss").locator(".note")
    assert ("thinned" in note.text_content()) == (source == "thinned")
    for x in (100, 2500, 9000):
        assert check_group(view.point_at("loss", x)[0], losses) == pytest.approx(x, abs=200)
    for height in (7, 10, 40):
        assert check_group(view.point_at("loss", SPIKE + 40, height)[0], losses) == SPIKE
        expect(view.tooltip).to_contain_text("adam-seed2: 50 at step 7,003, the furthest")
    assert check_group(view.point_at("loss", SPIKE, 50)[0], losses) == SPIKE
    expect(view.tooltip.get_by_text("adam-seed2: 50 at step 7,003", exact=True)).to_be_visible()

    rows = view.csv("Save loss as CSV")
    at = losses[:, [int(row["step"]) for row in rows]]
    assert len(rows) > 1000
    assert [float(row["value"]) for row in rows] == pytest.approx(np.nanmean(at, 0), rel=1e-12)
    assert [float(row["sd"]) for row in rows] == pytest.approx(np.nanstd(at, 0, ddof=1), rel=1e-9)
    assert {row["note"] for row in rows} == {"thinned" if source == "thinned" else ""}

    view.page.get_by_label("Show adam-seed0").uncheck()
    check_group(view.point_at("loss", 5000)[0], losses[1:])


def test_long_live_curves_are_thinned_alike_and_made_whole_by_a_zoom(browser, tmp_path):
    logged = np.random.default_rng(0).random((2, 12_000))
    for seed, values in enumerate(logged.tolist()):
        run = make_run(tmp_path / f"s{seed}", {"seed": seed})
        append_points(run, ((step, {"loss": value}) for step, value in enumerate(values))).end()
    with serving(tmp_path) as server, viewing(browser, server.url) as view:
        expect(view.chart("loss")).to_contain_text(re.compile("≈ thinned to .* of 24,000 points"))
        for x in (10, 6000):
            check_group(view.point_at("loss", x)[0], logged)
        rows = view.csv("Save loss as CSV")
        assert [float(row["value"]) for row in rows] == pytest.approx(logged.mean(0), rel=1e-12)
        assert {row["note"] for row in rows} == {""}
        view.drag("loss", 5000, 7000)
        expect(view.chart("loss")).not_to_contain_text("thinned")
        check_group(view.point_at("loss", 6000)[0], logged)


@pytest.mark.parametrize("source", ["whole", "thinned", "live"])
def test_a_zoom_shows_each_spike_one_step_wide_and_the_nan(open_at, losses, source):
    view = open_at(source, 'filter=seed=2&zoom=[["Curves",[6990,7030]]]')
    drawn = dict(view.drawn("loss", "d3.zip(...chart.plot.data.at(-2))"))
    for step in (SPIKE, SECOND_SPIKE):
        assert drawn[step] > 10 * max(drawn[step - 1], drawn[step + 1])
        name, value, _, place = view.point_at("loss", step, 10)[0]
        assert (name, numbers(value), numbers(place)) == ("adam-seed2", [losses[2, step]], [step])
    assert [drawn[step] is None for step in (LOST - 1, LOST, LOST + 1)] == [False, True, False]
    view.point_at("loss", LOST)
    expect(view.tooltip).to_contain_text("adam-seed2: NaN at step 7,019")
    expect(view.tooltip).not_to_contain_text("±")


def test_smoothing_is_labelled_and_leaves_the_sd_alone(open_at, losses):
    view = open_at("whole")
    expect(view.chart("loss")).not_to_contain_text("smoothed")
    view.page.get_by_label("Smoothing").fill("0.3")
    expect(view.chart("loss")).to_contain_text("≈ smoothed")
    [row] = view.point_at("loss", 3000)
    step = check_group(row, losses)
    assert numbers(row[2].partition("smoothed ≈")[2]) == [pytest.approx(0.5 + 1 / step, abs=0.005)]
    band = view.drawn("loss", "chart.lines[0].smoothed.sds[300]")
    assert band == pytest.approx(losses[:, 2500:3500].std(0, ddof=1).mean(), rel=0.1)


def test_seeds_that_end_early_or_log_at_other_steps_say_so(browser, tmp_path):
    for seed, steps in enumerate([(0, 10, 20, 30), (0, 20)]):
        run = make_run(tmp_path / "runs" / f"s{seed}", {"seed": seed})
        run.time += 100 * seed
        run.log(steps, loss=4 * seed).end()
    with viewing(browser, report_of(tmp_path / "runs")) as view:
        assert [view.point_at("loss", x)[0][1:3] for x in (10, 20, 29)] == [
            ["≈ 12", "± 2.83 (n = 2, 1 interpolated)"],
            ["22", "± 2.83 (n = 2)"],
            ["30", "(n = 1 of 2)"],
        ]
        expect(view.chart("loss")).to_contain_text("≈ seeds are interpolated")
        view.page.get_by_label("Time", exact=True).check()
        assert view.point_at("loss", 52)[0][3] == "≈ 52 s, step 0"
        assert view.drawn("loss", "chart.lines[0].scattered") is False


@pytest.mark.parametrize("source", ["thinned", "live"])
def test_any_metric_is_an_axis(open_at, losses, source):
    view = open_at(source)
    view.pick("Metric as the horizontal axis", "tokens")
    assert view.drawn("loss", "chart.range") == [512, 5_120_000]
    title, ticks = view.drawn("loss", "[chart.plot.axes[0].label, chart.plot.axes[0]._values]")
    assert (title, "4M" in ticks) == ("tokens", True)
    [row] = view.point_at("loss", 512 * SPIKE, 30)
    assert check_group(row, losses) == SPIKE
    assert numbers(row[3]) == [512 * SPIKE, SPIKE]

    view.page.get_by_label("Filter runs").fill("seed=0")
    view.pick("Metric as the horizontal axis", "loss")
    assert view.drawn("tokens", "chart.lines[0].scattered")
    rows = view.csv("Save tokens as CSV")
    exact = [row for row in rows if "approximate" not in row["note"]]
    assert len(exact) > 100
    assert [float(row["loss"]) for row in exact] == [losses[0, int(row["step"])] for row in exact]
    assert (len(exact) < len(rows)) == ("≈ loss is interp" in view.chart("tokens").text_content())


def test_a_chart_is_saved_with_its_legend_and_notes(open_at):
    view = open_at("thinned", "smoothing=0.5")
    view.chart("loss")
    picture = ElementTree.fromstring(view.download("Save loss as SVG"))
    words = list(picture.itertext())
    assert {"loss", "step", "adam (mean ± sd of 5 seeds)", "≈ smoothed"} <= set(words)
    assert any(text.startswith("≈ thinned") for text in words)
    image = PIL.Image.open(io.BytesIO(view.download("Save loss as PNG"))).convert("RGB")
    assert image.size == tuple(
        2 * int(float(picture.get(side)) + 0.5) for side in ("width", "height")
    )
    blue = (np.asarray(image) == (0x2F, 0x6F, 0xE4)).all(2)
    assert blue[:780].any(0).sum() > 1000, "the line crosses the plot"
    assert blue[850:].any(), "the legend is below it"


def test_fingers_read_and_zoom_a_chart(open_at, losses):
    phone = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
    view = open_at("whole", **phone)
    view.page.touchscreen.tap(*view.spot("loss", SPIKE, 30))
    assert check_group(view.cells("#tooltip")[0], losses) == SPIKE
    box = view.tooltip.bounding_box()
    assert 0 <= box["x"] <= box["x"] + box["width"] <= 390
    expect(view.page.get_by_role("spinbutton", name="Step")).to_have_value(str(SPIKE))

    view.page.get_by_role("button", name="Close").tap()  # the tap has selected its step too
    device = view.page.context.new_cdp_session(view.page)
    moves = {"touchStart": (4000, 6000), "touchMove": (1000, 9000), "touchEnd": ()}
    for kind, spots in {
        kind: [view.spot("loss", x) for x in xs] for kind, xs in moves.items()
    }.items():
        points = [{"x": x, "y": y} for x, y in spots]
        device.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    expect(view.page.locator("#reset-zoom")).to_be_enabled()
    assert view.drawn("loss", "chart.range") == pytest.approx([3750, 6250], abs=60)
    view.page.get_by_role("button", name="Reset zoom").tap()
    assert view.drawn("loss", "chart.range") == [1, 10_000]
