"""Choosing between 60 runs and showing the choice to someone, in a real browser."""

import base64
import gzip
import json
import math
import re
from itertools import product
from statistics import mean, stdev
from urllib.parse import quote

import numpy as np
import pytest
from playwright.sync_api import expect
from scipy.stats import rankdata, spearmanr

import tracker
from support.reports import make_run, serving
from support.viewer import numbers, report_of, rounded, viewing
from tracker import events
from tracker._report import overview


@pytest.fixture(scope="module")
def settings(sweep):
    """Each setting's three records, by its rate."""
    records = [tracker.load(sweep / str(trial)) for trial in range(60)]
    return {records[i].config["lr"]: records[i::20] for i in range(20)}


@pytest.fixture
def view(browser, sweep):
    with viewing(browser, report_of(sweep), offline=True) as viewer:
        yield viewer


def results(records, name="valid/loss", pick=min):
    return [pick(record.metric(name).values) for record in records]


def spread(values):
    return [pytest.approx(mean(values), rel=5e-4), pytest.approx(stdev(values), abs=5e-5)]


def test_settings_are_ranked_by_their_mean_over_seeds(view, settings):
    view.page.get_by_label("Settings").check()
    rates = sorted(settings, key=lambda rate: mean(results(settings[rate])))
    rows = view.table()
    assert [float(row["configlr"]) for row in rows] == rates
    assert [numbers(row["minvalid/loss"]) for row in rows] == [
        spread(results(settings[rate])) for rate in rates
    ]
    decimals = {len(part) for row in rows for part in re.findall(r"\.(\d+)", row["minvalid/loss"])}
    assert len(decimals) == 1
    assert [row["Status"] for row in rows] == [
        "pruned" if "pruned" in settings[rate][0].tags else "finished" for rate in rates
    ]

    view.page.get_by_role("button", name="Columns", exact=True).click()
    expect(view.page.get_by_role("combobox", name="Add a column")).to_be_focused()
    view.pick("Add a column", "max.z/fifth")
    expect(view.page.get_by_role("button", name="max z/fifth")).to_be_in_viewport(ratio=0.9)
    view.page.get_by_label("Remove the column status").click()
    view.page.get_by_role("button", name="max z/fifth").click()
    rows = view.table()
    assert "Status" not in rows[0]
    highest = [results(settings[rate], "z/fifth", max) for rate in reversed(rates)]
    assert [numbers(row["maxz/fifth"]) for row in rows] == list(map(spread, highest))
    saved = view.csv("Save the table as CSV")
    assert [float(row["max.z/fifth sd"]) for row in saved] == pytest.approx(
        list(map(stdev, highest))
    )

    view.page.get_by_label("Filter runs").fill("seed=1")
    assert not any("±" in row["maxz/fifth"] for row in view.table())


def test_whole_groups_open_and_are_told_apart(view, settings):
    lines = view.drawn(
        "valid/loss", "chart.lines.map(line => [line.runs.length, line.style.color])"
    )
    assert [count for count, _ in lines] == [3] * 12
    assert len({color for _, color in lines}) == 12

    view.page.get_by_label("Show all listed runs").check()
    styles = view.drawn("valid/loss", "chart.lines.map(line => JSON.stringify(line.style))")
    assert len(set(styles)) == 20
    means = {
        rate: mean(record.metric("valid/loss").values[1] for record in records)
        for rate, records in settings.items()
    }
    top = max(means.values())
    rows = view.point_at("valid/loss", 2, top)
    for row, rate in zip(rows, sorted(means, key=means.get, reverse=True), strict=False):
        assert (f"lr={rate}" in row[0], numbers(row[1])) == (True, [rounded(means[rate], 5)])


def test_a_tooltip_shows_the_part_of_a_name_that_differs(browser, tmp_path):
    for i, rate in enumerate(["1e-3", "3e-4"]):
        name = f"resnet50-imagenet-cosine-lr_{rate}-warmup-mixup-{['adam', 'sgd'][i]}-long-final"
        make_run(tmp_path / "runs" / name, loss=[i, i]).end()
    with viewing(browser, report_of(tmp_path / "runs")) as view:
        assert [row[0] for row in view.point_at("loss", 1.1, 1)] == [
            "…lr_3e-4…sgd…",
            "…lr_1e-3…adam…",
        ]


def test_filters_take_any_field_and_alternatives_and_draw_at_once(view, settings):
    records = [record for each in settings.values() for record in each]
    for text, passes in {
        "lr<2e-4 or lr>0.04": lambda r: not 2e-4 <= r.config["lr"] <= 0.04,
        "(depth=1 | depth=4) act=gelu": lambda r: (
            r.config["model"] in ({"depth": depth, "act": "gelu"} for depth in (1, 4))
        ),
        "min.z/fourth<0.9 OR status=pruned": lambda r: (
            min(r.metric("z/fourth").values) < 0.9 or "pruned" in r.tags
        ),
        "-gelu -(seed=1 or seed=2) -": lambda r: (
            r.config["model"]["act"] == "relu" and r.config["seed"] == 0
        ),
        "trial=0": lambda r: r.dir.name == "0",
    }.items():
        view.page.get_by_label("Filter runs").fill(text)
        wanted = sorted(record.dir.name for record in records if passes(record))
        assert wanted == sorted(row["Run"] for row in view.table()), text
        assert wanted == sorted(view.drawn("valid/loss", "chart.lines.flatMap(line => line.runs)"))

    for text, words in {
        "dropuot<0.1": "No run has a key or metric called “dropuot”. Did you mean dropout?",
        "lr<1 or vaild/loss!=1": "Did you mean valid/loss?",
        "colour=red": "No run has a key or metric called “colour”.",
        "lr<1) seed=1": "closes a bracket",
        "lr<abc": "Compare lr with a number",
        "lr>5": "No run matches",
    }.items():
        view.page.get_by_label("Filter runs").fill(text)
        expect(view.page.locator("#runs")).to_contain_text(words)


def test_a_sweep_is_brushed_scattered_and_explained(view, settings):
    page = view.page
    view.tab("Sweep")
    best = {rate: mean(results(records)) for rate, records in settings.items()}

    first, *others = view.csv("Save Parameter importance as CSV")
    assert (first["parameter"], len(others)) == ("lr", 3)
    assert float(first["estimated share"]) > 0.8
    correlation = spearmanr(list(best), list(best.values())).statistic
    assert float(first["rank correlation"]) == pytest.approx(correlation)
    expect(view.chart("Parameter importance")).to_contain_text("20 of 20 settings, the pruned")

    parallel = view.chart("Parallel coordinates")
    expect(parallel.locator(".setting[stroke-dasharray]")).to_have_count(1)
    axis = parallel.locator('[data-axis="config.lr"]')
    x = axis.bounding_box()["x"] + 16
    ticks = [parallel.get_by_text(text, exact=True).bounding_box() for text in ("0.005", "0.0005")]
    page.mouse.move(x, ticks[0]["y"] + 7)
    page.mouse.down()
    page.mouse.move(x, ticks[1]["y"] + 7, steps=3)
    page.mouse.up()
    [low, high] = page.evaluate("page.view.brushes.get('config.lr')")
    assert (low, high) == pytest.approx((0.0005, 0.005), rel=0.1)
    brushed = {rate for rate in settings if low <= rate <= high}
    assert {float(row["configlr"]) for row in view.table()} == brushed
    expect(parallel.locator('.setting[opacity="0.85"]')).to_have_count(len(brushed))
    page.reload()
    assert {float(row["configlr"]) for row in view.table()} == brushed
    page.get_by_role("button", name="Clear brushes").click()

    view.pick("Result", "max.valid/accuracy")
    view.pick("Scatter against", "dropout")
    dots = view.chart("Scatter").locator(".setting")
    centres = dots.evaluate_all("dots => dots.map(dot => [dot.getBBox().x, dot.getBBox().y])")
    rows = view.csv("Save Scatter as CSV")
    points = [(float(row["config.dropout"]), float(row["max.valid/accuracy"])) for row in rows]
    assert sorted(points) == [
        pytest.approx(point)
        for point in sorted(
            (each[0].config["dropout"], mean(results(each, "valid/accuracy", max)))
            for each in settings.values()
        )
    ]
    for side, sign in [(0, 1), (1, -1)]:
        places, values = ([each[side] for each in pairs] for pairs in (centres, points))
        assert spearmanr(places, values).statistic == pytest.approx(sign, abs=0.01)
    top = max(range(20), key=lambda i: points[i][1])
    dots.nth(top).hover()
    assert numbers(dict(view.cells("#tooltip"))["max valid/accuracy"])[0] == rounded(
        points[top][1], 4
    )


def test_a_parameter_that_makes_trials_diverge_is_important(browser, tmp_path):
    for trial in range(16):
        config = {"lr": (trial + 1) / 17, "width": trial * 7 % 16}
        loss = 1 + trial * 5 % 8 / 100 if trial < 8 else math.nan
        make_run(tmp_path / "runs" / str(trial), config, loss=[loss]).add(
            events.Goal(name="loss", mode="min")
        ).end()
    with viewing(browser, report_of(tmp_path / "runs") + "#tab=Sweep") as view:
        expect(view.chart("Parameter importance")).to_contain_text("16 of 16 settings")
        first, other = view.csv("Save Parameter importance as CSV")
        assert (first["parameter"], float(first["estimated share"]) > 0.6) == ("lr", True)
        assert float(other["estimated share"]) < 0.2
        assert view.table()[0]["configlr"] == "≈ 0.05882"


def test_importance_finds_known_effects_and_none_in_noise(view):
    def shares(columns, scores):
        arguments = [[np.asarray(column).tolist() for column in columns], list(scores)]
        return view.page.evaluate("given => importances(...given)", arguments)

    grid = list(product([1e-4, 1e-3, 1e-2], ["adam", "sgd"], [0, 0.01]))
    scores = [0.1 * round(math.log10(lr) + 3) ** 2 + 0.08 * (o == "sgd") + w for lr, o, w in grid]
    columns, ranks = [np.array(column) for column in zip(*grid, strict=True)], rankdata(scores)
    effects = [np.var([ranks[c == value].mean() for value in c]) / ranks.var() for c in columns]
    assert shares(columns, scores) == pytest.approx(effects, abs=0.01)

    square = np.array(list(product([-1, 0, 1], repeat=2))).T
    assert shares(square, (square**2).sum(0).tolist()) == pytest.approx([0.5, 0.5], abs=0.02)

    random = np.random.default_rng(0)
    draws = random.random((6, 200))
    scores = 2 * draws[0] + 2 * abs(draws[1] - 0.5)  # the variances are as 4 to 1
    assert shares(draws, scores) == pytest.approx([0.8, 0.2, 0, 0, 0, 0], abs=0.07)
    by_chance = [sum(shares(random.random((8, 20)), random.random(20))) for _ in range(20)]
    assert mean(by_chance) < 0.2


def test_a_small_grid_reads_well_on_a_phone(browser, tmp_path):
    grid = product([0.01, 0.001], ["adam", "sgd"], [0, 1], [0, 1])
    for i, (lr, optimizer, decay, seed) in enumerate(grid):
        config = {"lr": lr, "optimizer": optimizer, "decay": decay, "seed": seed}
        name = f"lr{lr}-resnet50-imagenet-{optimizer}-decay{decay}-s{seed}"
        run = make_run(tmp_path / "runs" / name, config, loss=[1 + i // 2 + 4 * seed]).end()
        log = run.dir / "log/0001.jsonl"
        log.write_text(log.read_text().replace('"time":17', f'"time":{17 + i}'))
    make_run(tmp_path / "runs/other", {"lr": 1}, loss=[1], accuracy=[1]).end()
    phone = {"viewport": {"width": 390, "height": 844}}
    with viewing(browser, report_of(tmp_path / "runs"), **phone) as view:
        page = view.page
        assert "lastaccuracy" in view.table()[0]
        expect(view.rows.first).to_have_text(name)
        expect(page.locator("th[aria-sort=descending]")).to_have_text("Started")
        page.get_by_label("Filter runs").fill("-other")
        assert "lastaccuracy" not in view.table()[0]
        page.get_by_role("button", name="Run", exact=True).click()
        assert [row["configlr"] for row in view.table()] == ["0.001"] * 8 + ["0.01"] * 8

        page.get_by_label("Settings").check()
        expect(page.locator("#runs td", has_text="±").first).to_be_in_viewport(ratio=0.99)
        assert view.rows.first.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
        view.tab("Sweep")
        axis = view.chart("Parallel coordinates").locator('[data-axis="min.loss"]').bounding_box()
        assert axis["x"] + axis["width"] < 390
        expect(view.chart("Parameter importance").locator("svg")).to_contain_text("no order")
        bars = view.chart("Scatter").locator("path[opacity]:not(.setting)")
        heights = bars.evaluate_all("bars => bars.map(bar => bar.getBBox().height)")
        assert heights == pytest.approx([heights[0]] * 8, abs=0.2)


def test_an_enlarged_chart_is_scrolled_to(browser, sweep):
    link = f"{report_of(sweep)}#large={quote(json.dumps(['z/fourth']))}"
    with viewing(browser, link, viewport={"width": 1280, "height": 700}) as view:
        expect(view.page.locator('[data-title="z/fourth"]')).to_be_in_viewport(ratio=0.99)
        view.page.get_by_label("Enlarge valid/accuracy").click()
        expect(view.page.locator('.large[data-title="valid/accuracy"]')).to_be_in_viewport(
            ratio=0.99
        )


def test_a_finger_brushes_an_axis_of_choices(browser, sweep):
    phone = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
    with viewing(browser, report_of(sweep) + "#tab=Sweep", **phone) as view:
        label = view.chart("Parallel coordinates").get_by_text("gelu", exact=True)
        label.evaluate("label => label.scrollIntoView({block: 'center', inline: 'center'})")
        box, device = label.bounding_box(), view.page.context.new_cdp_session(view.page)
        for kind, shifts in {"touchStart": [-30], "touchMove": [30], "touchEnd": []}.items():
            points = [{"x": box["x"] + box["width"], "y": box["y"] + shift} for shift in shifts]
            device.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        expect(view.rows).to_have_count(30)
        assert {row["configmodel.act"] for row in view.table()} == {"gelu"}


def seen(view):
    """What a view shows, as far as the test below has changed it."""
    chart = (
        "[chart.view, chart.figure.node.className, chart.lines.map(l => [l.runs, l.smoothed?.ys])]"
    )
    return (
        view.table(),
        view.drawn("train/loss", f"JSON.stringify({chart})"),
        view.page.get_by_label("Filter runs").input_value(),
        view.page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor"),
    )


@pytest.mark.parametrize("live", [False, True], ids=["report", "ui"])
def test_a_view_survives_a_reload_a_link_and_a_saved_page(browser, sweep, tmp_path, live):
    with (
        serving(sweep) as server,
        viewing(browser, server.url if live else report_of(sweep)) as view,
    ):
        page = view.page
        opening = seen(view)
        page.get_by_label("Filter runs").fill("act=gelu lr<0.01 or trial=2")
        page.get_by_label("Show 2", exact=True).uncheck()
        page.get_by_role("button", name="config lr").click()
        page.get_by_role("button", name="Columns", exact=True).click()
        view.pick("Add a column", "z/fourth")
        page.get_by_label("Group seeds").uncheck()
        page.get_by_label("Time", exact=True).check()
        page.get_by_label("Smoothing").fill("1")
        page.get_by_label("Log scale").check()
        page.get_by_label("Filter charts").fill("train")
        page.get_by_label("Enlarge train/loss").click()
        page.get_by_label("Switch between light and dark").click()
        view.drag("train/loss", 3, 4)
        chosen, link = seen(view), page.url
        assert all(now != before for now, before in zip(chosen, opening, strict=True))
        held = f"holds the {len(chosen[0]) - 1} selected runs"
        expect(page.locator("header").get_by_text(held)).to_be_visible()
        (saved := tmp_path / "saved.html").write_bytes(view.download("Save page"))

        page.reload()
        assert seen(view) == chosen
        page.goto(link.partition("#")[0] + "#")
        expect(page.get_by_label("Filter runs")).to_have_value("")
        page.goto(link)
        expect(page.get_by_label("Log scale")).to_be_checked()
        assert seen(view) == chosen
    with viewing(browser, saved.as_uri(), offline=True) as view:
        table, chart, _, colour = chosen
        assert seen(view) == ([row for row in table if row["Run"] != "2"], chart, "", colour)


def unpacked(html):
    """All that a saved page holds apart from its scripts, as text."""
    data = re.search('type="application/json">(.*?)</script>', html)[1]
    parts = [json.loads(data)["overview"], *dict(json.loads(data)["packed"]).values()]
    texts = [gzip.decompress(base64.b64decode(part)).decode() for part in parts]
    return "".join([html.partition("<script>")[0], *texts])


@pytest.mark.parametrize("live", [False, True], ids=["report", "ui"])
def test_a_saved_page_holds_nothing_of_the_other_runs(browser, tmp_path, live):
    folder = tmp_path / "runs"
    for seed, name in enumerate(["a-unticked", "b-kept", "c-kept"]):
        make_run(folder / name, {"seed": seed}, loss=[2, 1]).end()
    make_run(folder / "filtered", {"filtered_key": "filtered_value"}, filtered_metric=[1]).end()
    with (
        serving(folder) as server,
        viewing(browser, server.url if live else report_of(folder)) as view,
    ):
        view.page.get_by_label("Filter runs").fill("-filtered")
        view.page.evaluate("page.change({large: ['w · a-unticked'], step: 1, run: 'a-unticked'})")
        view.page.get_by_label("Show a-unticked").uncheck()
        (saved := tmp_path / "saved.html").write_bytes(view.download("Save page"))
    held = unpacked(saved.read_text())
    assert [word in held for word in ("b-kept", "unticked", "filtered")] == [True, False, False]
    assert server.token not in held
    with viewing(browser, saved.as_uri(), offline=True) as view:
        assert view.drawn("loss", "chart.lines.map(line => line.runs)") == [["b-kept", "c-kept"]]


def test_a_damaged_link_keeps_its_sound_parts(browser, sweep):
    parts = (
        'log=true&zoom=[["Curves",[5,1]]]&smoothing=9&on=3&columns=["nothing"]&x=z&tab=?&steps={'
    )
    with viewing(browser, f"{report_of(sweep)}#{parts}") as view:
        assert view.drawn("valid/loss", "[chart.view.log, chart.range]") == [True, [1, 10]]


def test_metrics_with_no_room_in_the_table_come_on_request(browser, sweep, settings, monkeypatch):
    monkeypatch.setattr(overview, "_METRIC_CELLS", 120)
    link = f"#columns={quote(json.dumps(['last.z/fifth']))}&filter=trial=0"
    with serving(sweep) as server, viewing(browser, server.url + link) as view:
        [[last]] = [numbers(row["lastz/fifth"]) for row in view.table()]
        assert last == rounded(tracker.load(sweep / "0").metric("z/fifth").values[-1], 4)
    with viewing(browser, report_of(sweep, most_bytes=10**7) + link) as view:
        expect(view.page.locator("#problems")).to_contain_text("no values of z/fifth")


def test_a_goal_to_maximise_ranks_the_highest_first_and_csv_holds_no_formula(browser, tmp_path):
    for name, value in [("=low", 1), ("@high", 2)]:
        run = make_run(tmp_path / "runs" / name, {"+key": "-x"}, score=[-value, value])
        run.add(events.Goal(name="score", mode="max")).end()
    with viewing(browser, report_of(tmp_path / "runs") + "#rows=settings") as view:
        assert [(row["Setting"], row["maxscore"]) for row in view.table()] == [
            ("@high", "2"),
            ("=low", "1"),
        ]
        assert [row["setting"] for row in view.csv("Save the table as CSV")] == ["'@high", "'=low"]
        view.chart("score")
        first = view.csv("Save score as CSV")[0]
        assert (first["line"], first["value"]) == ("'@high", "-2")
