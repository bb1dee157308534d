"""The page's table, charts and tabs in a real browser."""

import json
import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from support.handmade import HandmadeRun
from support.reports import MARKUP, add_image, append_points, make_run, serving
from support.viewer import report_of, viewing
from tracker import events
from tracker._cli import cli

SVG_TAGS = {"svg", "g", "rect", "path", "text"}


@pytest.fixture
def view(browser, study):
    with viewing(browser, report_of(study), offline=True) as viewer:
        yield viewer


def test_the_table_sorts_filters_and_selects(view):
    page = view.page
    expect(view.rows).to_have_text(["base-0", "base-1", "base-2", "federated", "wild"])
    expect(page.locator("#problems")).to_contain_text(re.compile("future.*upgrade"))

    best = page.get_by_role("button", name=re.compile("^best"))
    best.press("Enter")
    expect(view.rows).to_have_text(["wild", "base-0", "base-1", "base-2", "federated"])
    page.keyboard.press("Enter")  # the focus has survived the sort
    expect(view.rows).to_have_text(["base-2", "base-1", "base-0", "wild", "federated"])

    for text, names in [
        ("lr >= 1e-2", ["wild", "federated"]),
        ("FAILED", ["wild"]),
        ("base seed!=1 depth=4", ["base-2", "base-0"]),
        ("valid/loss<0.15", ["base-0", "wild"]),
        ("nothing-like-it", []),
    ]:
        page.get_by_label("Filter runs").fill(text)
        expect(view.rows).to_have_text(names)
    page.get_by_label("Filter runs").fill("")

    page.get_by_label("Show wild").uncheck()
    assert view.drawn("loss", "chart.lines.map(line => line.label)") == ["base"]
    page.get_by_label("Show all listed runs").check()
    assert view.drawn("loss", "chart.lines.map(line => line.label)") == ["base", "wild"]
    page.get_by_label("Show all listed runs").uncheck()
    expect(page.locator("#panel")).to_contain_text("Select runs")


def test_the_time_tab_shows_the_records_goodput(browser, tmp_path):
    run = HandmadeRun(tmp_path / "runs" / "a").log(range(1, 12), loss=0).start(supersedes=True)
    run.add(events.Supersede(step=1, of="metrics", names=["loss"])).log(range(1, 6), loss=0)
    with viewing(browser, report_of(tmp_path / "runs"), offline=True) as view:
        view.tab("Time")
        assert view.cells() == [["a", "22%", "3 s", "4 s", "10 s", "0 s", "1 s"]]


def test_the_filter_agrees_with_ls(browser, tmp_path):
    configs = {
        "a": {"lr": 0.1, "ver": "1.1", "sizes": [1, 2], "about": "big net", "cap": None},
        "b": {"lr": 0.01, "ver": "1.10", "sizes": [3], "about": "small", "cap": 3},
        "c": {"lr": 1, "ver": 1.1},
    }
    for name, config in configs.items():
        make_run(tmp_path / "runs" / name, config, loss=[1]).end()
    with viewing(browser, report_of(tmp_path / "runs"), offline=True) as view:
        for text, names in {
            "lr==0.1": "a",
            "ver=1.1": "ac",
            "ver=1.10": "bc",
            "ver='1.1'": "a",
            "ver>1": "abc",
            "config.lr <= 1e-2": "b",
            "cap!=3": "ac",
            "cap=None": "a",
            "sizes!=[1,2]": "bc",
            "about~all": "b",
            "about='big net'": "a",
            "max.loss>=1": "abc",
            "started>2023-01-31": "abc",
            "time<1": "",
        }.items():
            listed = CliRunner().invoke(cli, ["ls", str(tmp_path / "runs"), "--json", "-w", text])
            assert [run["run"] for run in json.loads(listed.stdout)] == list(names), text
            view.page.get_by_label("Filter runs").fill(text)
            expect(view.rows).to_have_text(list(names))


def test_news_is_listed_but_not_marked_as_an_alert(browser, tmp_path):
    alerts = [events.Alert(step=1, kind="x", message=m, level=m) for m in ("info", "warning")]
    make_run(tmp_path / "runs/a", loss=[1, 2]).add(*alerts).end()
    with viewing(browser, report_of(tmp_path / "runs"), offline=True) as view:
        assert view.drawn("loss", "chart.lines[0].marks.map(mark => mark.text)") == ["a: warning"]
        view.tab("Events")
        expect(view.page.locator("#panel")).to_contain_text("info")


def test_curves_show_seeds_spikes_nans_and_marks(view):
    page = view.page
    view.point_at("loss", 15, 50)
    # The mean of 1, 2 and 6 is 3, and their sample variance (4 + 1 + 9) / 2 = 7.
    expect(view.tooltip).to_contain_text(f"base3± {math.sqrt(7):.3} (n = 3)step 15")
    assert view.cells("#tooltip")[0] == ["wild", "50", "", "step 15"]
    view.point_at("loss", 30)
    expect(view.tooltip).to_contain_text("wild: NaN at step 30")
    expect(view.tooltip).to_contain_text("wild: loss is nan")
    view.point_at("loss", 20)
    expect(view.tooltip).to_contain_text("resumed at step 20")
    expect(view.tooltip).to_contain_text("checkpoints/step20.pt")

    painted = """(canvas, colours) => {
        const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        const seen = new Set(new Uint32Array(data.buffer));
        return colours.map(rgb => seen.has(new Uint32Array(Uint8Array.of(...rgb, 255).buffer)[0]));
    }"""
    cross, alert, first_line = [0xC4, 0x2B, 0x3A], [0xD9, 0x8C, 0x00], [0x2F, 0x6F, 0xE4]
    for title, wanted in [("loss", [True, True, True]), ("valid/loss", [False, False, True])]:
        canvas = view.chart(title).locator("canvas")
        assert canvas.evaluate(painted, [cross, alert, first_line]) == wanted

    page.get_by_label("Group seeds").uncheck()
    assert view.drawn("loss", "chart.lines.map(line => line.ys[0])") == [1, 2, 6, 2.95]

    page.get_by_label("Smoothing").fill("1")
    weights = {step: 1 - abs(step - 15) / (0.12 * 39) for step in range(11, 20)}
    total = sum(w * (50 if step == 15 else 3 - step / 20) for step, w in weights.items())
    smoothed = view.drawn("loss", "[...chart.lines.at(-1).smoothed.ys]")
    assert smoothed[14] == pytest.approx(total / sum(weights.values()))
    assert smoothed[5] == pytest.approx(3 - 6 / 20)  # a straight line stays, and the spike is far
    assert view.drawn("loss", "chart.scale.from(chart.heightRange[1])") > 50

    page.get_by_label("Log scale").check()
    low, high = view.drawn("loss", "chart.heightRange")
    assert (low + high) / 2 == pytest.approx(math.log10(50) / 2)


def test_zoom_axes_and_keys(view):
    page = view.page
    view.drag("loss", 10, 20)
    assert view.drawn("valid/loss", "chart.range") == pytest.approx([10, 20], abs=0.3)
    view.chart("loss").locator(".u-over").dblclick()
    assert view.drawn("loss", "chart.range") == [1, 40]

    page.mouse.move(0, 0)
    plot = view.chart("loss").locator(".plot")
    plot.press("+")
    assert view.drawn("loss", "chart.range") == [10.75, 30.25]
    plot.press("0")
    assert view.drawn("loss", "chart.range") == [1, 40]
    plot.press("End")
    expect(view.tooltip).to_contain_text("step 40")

    page.get_by_label("Epoch").check()
    assert view.drawn("loss", "chart.range") == pytest.approx([0.1, 4])
    expect(view.chart("loss")).to_contain_text("runs with no epochs are left out")
    page.get_by_label("Time", exact=True).check()
    # One event a second, and the day between the two attempts does not count.
    assert view.drawn("loss", "chart.range") == [2, 43]

    page.get_by_role("tab", name="Curves").press("ArrowRight")
    expect(page.get_by_role("tab", name="Sweep")).to_be_focused()


def test_config_images_clients_system_and_events(view):
    page = view.page
    view.tab("Config")
    assert [row[0] for row in view.cells()] == ["dir", "recipe.lr", "recipe.seed"]
    assert view.cells()[2] == ["recipe.seed", "0", "1", "2", "not set", "0"]
    page.get_by_label("Also show keys").check()
    expect(page.get_by_role("rowheader", name="depth")).to_be_visible()

    view.tab("Images")
    grey = """async image => {
        await image.decode();
        const context = new OffscreenCanvas(1, 1).getContext("2d");
        context.drawImage(image, 0, 0);
        return context.getImageData(0, 0, 1, 1).data[0];
    }"""
    assert page.get_by_alt_text("wild, step 30").evaluate(grey) == 150
    page.get_by_label("Step of samples").press("ArrowLeft")
    assert page.get_by_alt_text("wild, step 20").evaluate(grey) == 100

    view.tab("Clients")
    panel = page.locator("#panel")
    expect(panel).to_contain_text("Compute 12 s 40%Data copy 3 s 10%Communication 9 s 30%")
    expect(panel).to_contain_text("Without data copy 27 s; without communication too 18 s")
    north, south = view.cells()
    assert north[:6] == ["north", "3", "0", "30", "10", "9 s"]
    assert (south[:3], south[-1]) == (["south", "2", "1"], "round 2, no_answer: gone")
    assert view.drawn("loss by client", "[...chart.lines[0].ys]") == [30, 15, 10]
    expect(view.chart("loss by client").locator(".key > span")).to_have_text(["north", "south"])

    view.tab("System")
    view.chart("memory/used").locator(".plot").press("End")
    expect(view.tooltip).to_contain_text("3 GB")

    view.tab("Events")
    kinds = [row[3] for row in view.cells("[aria-label^=Other]") if row[0] == "wild"]
    assert kinds == ["best checkpoint", "checkpoint", "non_finite"]
    expect(panel.locator("pre")).to_contain_text("line 3")


def test_dark_and_narrow(browser, study):
    options = {"viewport": {"width": 360, "height": 700}, "color_scheme": "dark"}
    with viewing(browser, report_of(study), **options) as view:
        body = view.page.locator("body")
        expect(body).to_have_css("background-color", "rgb(16, 19, 24)")
        for name in ["Sweep", "Config", "Images", "Clients", "System", "Events", "Curves"]:
            view.tab(name)
            assert view.page.evaluate("document.documentElement.scrollWidth") == 360
        dark = view.drawn("loss", "chart.lines[0].style.color")
        view.page.get_by_label("Switch between light and dark").click()
        expect(body).to_have_css("background-color", "rgb(245, 246, 248)")
        assert view.drawn("loss", "chart.lines[0].style.color") != dark


def test_markup_stays_text_and_odd_numbers_draw(browser, tmp_path):
    name = "<img src=x onerror=window.ran=1> $data &amp;"
    odd = {
        "huge": [1, 1e30, 1.7e308, -1.7e308, math.inf],
        "tiny": [5e-324, 1e-300],
        "zeros": [0, 0],
        "lost": [math.nan] * 2,
        "constructor": [1e15, 1e15 + 1],
    }
    config = {MARKUP: MARKUP, "__proto__": "\x1b[31m[red]=1+1"}
    run = make_run(tmp_path / name / name, config, **{MARKUP: [1, 2]}, **odd)
    run.add(events.Tags(tags={MARKUP: ""}), events.Alert(step=2, kind=MARKUP, message=MARKUP))
    run.add(events.ClientFailure(step=1, client=MARKUP, kind=MARKUP, message=MARKUP))
    run.add(events.Metrics(step=2**62, values={"far": 1}))
    add_image(run, MARKUP, 1, np.zeros((2, 2), np.uint8)).end()
    make_run(tmp_path / name / "plain", {"__proto__": 1}).end()

    with viewing(browser, report_of(tmp_path / name)) as view:
        page = view.page
        expect(page.locator("h1")).to_have_text(name)
        expect(view.rows).to_have_text([name, "plain"])
        expect(page.locator("#runs")).to_contain_text("\\x1b[31m[red]=1+1")
        for log in (False, True):
            page.get_by_label("Log scale").set_checked(log)
            for title in [*odd, "far", MARKUP]:
                assert view.drawn(title, "chart.heightRange.every(Number.isFinite)")
        view.chart(MARKUP).locator(".plot").press("End")
        expect(view.tooltip).to_contain_text(MARKUP)
        picture = ElementTree.fromstring(view.download(f"Save {MARKUP} as SVG"))
        assert {node.tag.partition("}")[2] for node in picture.iter()} <= SVG_TAGS
        assert all(text in "".join(picture.itertext()) for text in (MARKUP, name))
        view.pick("Metric as the horizontal axis", "tiny")
        assert view.drawn("constructor", "[...chart.lines[0].xs]") == odd["tiny"]
        for tab in ["Config", "Images", "Clients", "Events"]:
            view.tab(tab)
            expect(page.locator("#panel")).to_contain_text(MARKUP)
        assert page.locator("img").count() == 0


def test_tabs_that_come_late_do_not_move_the_charts(browser, tmp_path):
    folder = tmp_path / "runs"
    add_image(make_run(folder / "a", loss=[1, 2]), "samples", 1, np.zeros((3, 5), np.uint8)).end()
    with serving(folder) as server, viewing(browser, server.url) as view:
        page, held = view.page, []
        page.route("**/api/extras?*", lambda route: held.append(route))
        with page.expect_request("**/api/extras?*"):
            page.reload()
        before = view.chart("loss").bounding_box()
        expect(page.get_by_role("tab", name="Images")).to_have_count(0)
        for route in held:
            route.continue_()
        expect(page.get_by_role("tab", name="Images")).to_be_visible()
        assert view.chart("loss").bounding_box() == before


def test_live_updates_keep_zoom_and_selection(browser, tmp_path):
    folder = tmp_path / "runs"
    folder.mkdir()
    with serving(folder) as server, viewing(browser, server.url) as view:
        page = view.page
        expect(page.locator("#runs")).to_contain_text("No runs here yet")
        make_run(folder / "idle", loss=[1, 2]).end()
        run = append_points(
            make_run(folder / "long"), ((s, {"loss": s % 7}) for s in range(20_000))
        )
        add_image(run, "samples", 1, np.zeros((3, 5), np.uint8))
        expect(page.locator("#runs")).to_contain_text("19,999")
        page.get_by_label("Show idle").uncheck()

        gaps = """[...chart.lines[0].xs].flatMap((x, i, xs) =>
            x > chart.range[0] && x < chart.range[1] ? [x - xs[i - 1]] : [])"""
        assert max(view.drawn("loss", gaps)) > 7
        view.drag("loss", 5000, 6200)
        assert set(view.drawn("loss", gaps)) == {1}
        zoom = view.drawn("loss", "chart.range")

        box = page.get_by_label("Show long").element_handle()
        run.add(events.Metrics(step=30_000, values={"loss": 9, "accuracy": 1}))
        make_run(folder / "sweep" / "new", loss=[3]).end()
        expect(view.rows).to_have_text(["idle", "long", "sweep/new"])
        view.chart("accuracy")
        assert view.drawn("loss", "chart.whole") == [0, 30_000]
        assert view.drawn("loss", "chart.lines.map(line => line.label)") == ["long", "sweep/new"]
        assert view.drawn("loss", "chart.range") == zoom
        expect(page.get_by_label("Show idle")).not_to_be_checked()
        assert box.evaluate("box => box.isConnected")  # or a click on it could have been lost

        view.tab("Images")
        expect(page.get_by_alt_text("long, step 1")).to_have_js_property("naturalWidth", 5)
