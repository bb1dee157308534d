"""What is shared is what was seen, and the page changes nothing that its user chose."""

import math

import numpy as np
import pytest
from playwright.sync_api import expect

import tracker
from support.reports import make_run, serving
from support.viewer import report_of, viewing
from tracker import events

PROMPT = "Answer the question below in plain words, and think about it step by step. " * 5
STYLES = "chart.lines.map(line => [line.label, line.style.color])"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A sweep whose largest batch fails, and a run with many clients, histograms and a table."""
    folder = tmp_path_factory.mktemp("sharing") / "runs"
    for trial in range(16):
        prompt = PROMPT + ["Be brief. ", "Be very thorough. "][trial // 8] + PROMPT
        config = {"batch": 32 << trial % 4, "lr": trial * 7 % 16, "prompt": prompt}
        run = make_run(folder / f"trial-{trial}", config, loss=[2, 1 + trial * 5 % 7 / 10])
        run.end(*(["failed"] if trial % 4 == 3 else []), reason="out of memory" * (trial % 4 == 3))
    with tracker.start(folder / "wide", plugins=[]) as run:
        for client in range(300):
            values = dict.fromkeys("abcde", 0.0) | {"loss": client}
            run.emit(events.ClientResult(step=1, client=f"c{client}", examples=1, values=values))
        for level in (1, 5):
            run.log_histogram("w", np.arange(10.0) * level, step=1)
        run.log_table("t", [{"score": -math.inf}, {"score": 1.0}], step=1)
    return folder


@pytest.fixture(scope="module")
def window(browser, folder):
    with serving(folder) as server, viewing(browser, server.url) as viewer:
        yield viewer


@pytest.fixture
def view(window):
    window.page.evaluate("page.change(openingView())")
    return window


def test_a_parameter_that_makes_trials_fail_is_named_and_important(view):
    view.page.get_by_label("Filter runs").fill("trial")
    view.tab("Sweep")
    first, *others = view.cells("[aria-label^='What predicts']")
    assert first == ["batch = 256", "4 of 4", "0 of 12", "≈ 100%"]
    assert {row[3] for row in others} == {"no more than chance"}
    expect(view.page.locator("#panel")).to_contain_text("4 of 16 trials failed, 4 with “out of mem")
    marked = view.chart("Parallel coordinates").locator(".setting[stroke='#c42b3a']")
    expect(marked).to_have_count(4)
    top = view.csv("Save Parameter importance as CSV")[0]
    assert (top["parameter"], float(top["estimated share"]) > 0.5) == ("batch", True)


def test_long_config_values_show_where_they_differ(view):
    view.page.get_by_label("Filter runs").fill("run=trial-0 or run=trial-8")
    assert [row["configprompt"] for row in view.table()] == ["…brief.…", "…very thorough.…"]
    view.tab("Config")
    expect(view.page.locator("#panel mark")).to_have_text(["brief", "very thorough"])


def test_every_client_histogram_and_infinity_is_there(view):
    view.page.get_by_label("Filter runs").fill("wide")
    view.tab("Clients")
    assert view.drawn("loss by client", "chart.lines.map(line => line.ys[0])") == [*range(300)]
    view.tab("Histograms")
    for title, highest in [("w · wide", 9), ("w #2 · wide", 45)]:
        view.chart(title)
        assert float(view.csv(f"Save {title} as CSV")[-1]["to"]) == highest
    view.tab("Tables")
    assert [row["score"] for row in view.csv("Save t as CSV")] == ["-Infinity", "1"]


def test_a_filter_ticks_no_unticked_run_and_escape_leaves_the_axis(view):
    page = view.page
    page.get_by_label("Filter runs").fill("trial-1")
    page.get_by_label("Show trial-10").uncheck()
    page.get_by_label("Filter runs").fill("trial")
    expect(page.get_by_label("Show trial-10")).not_to_be_checked()
    box = page.get_by_role("combobox", name="Metric as the horizontal axis")
    box.press_sequentially("lo")
    box.press("Escape")
    page.get_by_label("Filter charts").click()
    assert (view.drawn("loss", "chart.view.axis"), box.input_value()) == ("step", "")


def test_colours_survive_a_reload_and_a_saved_page(browser, folder, tmp_path):
    with viewing(browser, report_of(folder) + "#filter=trial-1") as view:
        _, *others = view.drawn("loss", STYLES)
        view.page.get_by_label("Show trial-1", exact=True).uncheck()
        assert view.drawn("loss", STYLES) == others
        (saved := tmp_path / "saved.html").write_bytes(view.download("Save page"))
        view.page.reload()
        assert view.drawn("loss", STYLES) == others
    with viewing(browser, saved.as_uri()) as view:
        assert view.drawn("loss", STYLES) == others


def test_a_watched_run_stays_ticked_and_a_saved_page_keeps_its_zoom(browser, tmp_path, monkeypatch):
    monkeypatch.setattr("tracker._report.fitting._MOST_THINNED", 100)
    monkeypatch.setattr("tracker._report.fitting._POINT_BYTES", (4000, 4000))
    folder, losses = tmp_path / "runs", np.random.default_rng(0).random(5000).tolist()
    with tracker.start(folder / "watched", plugins=[]) as run, serving(folder) as server:
        for loss in losses:
            run.log(loss=loss)
        with viewing(browser, server.url) as view:
            view.drag("loss", 2000, 3000)
            for index in range(13):
                with tracker.start(folder / f"new-{index}", plugins=[]):
                    pass
            expect(view.rows).to_have_count(14)
            expect(view.page.get_by_label("Show watched")).to_be_checked()
            expect(view.page.get_by_label("Show new-0")).not_to_be_checked()
            seen = view.csv("Save loss as CSV")
            (saved := tmp_path / "saved.html").write_bytes(view.download("Save page"))
    assert {float(row["value"]) for row in seen} > set(losses[2050:2950])
    with viewing(browser, saved.as_uri()) as view:
        assert view.drawn("loss", "chart.lines[0].xs.length") < 1200
        assert view.csv("Save loss as CSV") == seen
        expect(view.chart("loss")).not_to_contain_text("thinned")
