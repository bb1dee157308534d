"""A run's story, and the way from a spike to its cause, in a real browser."""

import json
import statistics
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

import tracker
from support.reports import MARKUP, serving
from support.troubles import COMMAND, DIP, SPIKE, make_branches, make_crashes
from support.viewer import numbers, report_of, rounded, viewing

RANKS = "loss over ranks"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("troubles") / "it's runs"
    make_crashes(folder / "crashes")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRACKER_CACHE", str(folder.parent / "cache"))
        make_branches(folder)
    return folder


@pytest.fixture(scope="module")
def logged(folder):
    return list(tracker.load(folder / "crashes").events())


@pytest.fixture(scope="module", params=["report", "ui"])
def window(request, browser, folder):
    """The report is so small that it thins the long run's curves."""
    options = {"timezone_id": "UTC", "locale": "en-US", "permissions": ["clipboard-read"]}
    with serving(folder) as server:
        address = server.url if request.param == "ui" else report_of(folder, shared_bytes=1)
        with viewing(browser, address, **options) as viewer:
            yield viewer


@pytest.fixture
def view(window):
    window.page.evaluate("page.change(openingView())")
    return window


def of(logged, kind):
    return [event for event in logged if event.type == kind]


def value_at(logged, name, step):
    return next(
        e.values[name] for e in of(logged, "metrics") if e.step == step and name in e.values
    )


def card(view, title):
    view.settle()
    return view.page.locator("#step").locator(f"[aria-label^='{title}']")


def test_each_attempt_has_its_time_host_cause_verdict_and_cost(view, logged, folder):
    view.page.get_by_label("Filter runs").fill("crashes")
    view.tab("Events")
    rows = view.cells("[aria-label=Attempts]")
    (first, third, fourth), (_, unopened) = of(logged, "start"), of(logged, "failure")
    began = [first.time, unopened.launched, third.time, fourth.time]
    clocks = [datetime.fromtimestamp(time, UTC).strftime("%b %d, %H:%M:%S") for time in began]
    hosts = ["a2 ranks", "b", "c2 ranks", "c2 ranks"]
    assert [row[1:4] for row in rows] == [
        [*each] for each in zip("1234", clocks, hosts, strict=True)
    ]
    assert "rank 1 on b hung" in rows[0][5]
    assert rows[1][4:6] == [
        "never opened the run",
        "failedafter 22 srank 1 on b: ImportErrorTracebackTraceback:\nImportError",
    ]
    assert rows[2][4].startswith("resumed at step 3,000reproduced")
    assert rows[2][5].endswith("ValueError: one\ntwo")
    # A start takes a second to its first step, and the fixture gives the pauses.
    assert [row[6] for row in rows[1:]] == [
        "24 s22 s starting2 s down",
        "1m 1s1 s starting1m down",
        "8 s8 s starting",
    ]

    view.page.get_by_text("No rank moved for 45 s at step 3,040").click()
    expect(view.page.locator(".hang p")).to_have_text(
        [
            "rank 1 on b at step 3,040, in a training step, not where the others are",
            "rank 0 on a at step 3,040, in a training step",
        ]
    )
    expect(view.page.locator(".hang pre").first).to_have_text("main read_batch (data.py:42)")
    view.page.get_by_label("Select step 3000 of crashes").click()
    expect(view.page.locator(".hang pre").first).to_be_visible()  # drawing again has not folded it

    view.tab("Time")
    assert view.cells()[0][2] == f"{1 + 22 + 1 + 8} s"


def test_forks_and_rewinds_are_called_so_and_abandoned_branches_are_drawn_on_request(view):
    rows = {row["Run"]: row for row in view.table()}
    assert (rows["fork"]["Status"], rows["fork"]["Parent"]) == ("forked", "rewound at step 8")
    view.page.get_by_label("Filter runs").fill("run=rewound")
    lines = "chart.lines.map(line => [line.label, [...line.xs], [...line.ys]])"
    kept = ["rewound", [*range(1, 9)], [1, 2, 3, 4, -5, -6, -7, -8]]
    assert view.drawn("score", lines) == [kept]
    view.page.get_by_label("Abandoned branches").check()
    lost = [*range(5, 13)]
    assert view.drawn("score", lines) == [kept, ["rewound, abandoned in attempt 1", lost, lost]]
    view.point_at("score", 4)
    expect(view.tooltip).to_contain_text("rewound: rewound to step 4")
    view.tab("Events")
    told = [(row[1], row[4][:17]) for row in view.cells("[aria-label=Attempts]")]
    assert told == [("1", "started"), ("", "rewound to step 4"), ("2", "resumed at step 4")]


def test_a_step_that_a_fork_inherited_is_left_to_its_parent(view):
    view.page.evaluate("location.hash = '#step=6&run=fork'")
    expect(card(view, "Train it again")).to_contain_text("forked from rewound at step 8. Select")


def test_a_click_on_a_spike_shows_its_batch_rank_and_layers_in_every_tab(view, logged):
    page = view.page
    page.mouse.click(*view.spot(RANKS, SPIKE, 15))
    expect(card(view, "Values")).to_contain_text("loss on rank 0")
    expect(card(view, "Batch")).to_have_text("BatchEpoch 2, batch 1,821 (counted from 0) of 2,500")
    low = value_at(logged, "loss", SPIKE)
    ranks = numbers(card(view, "Ranks").text_content())
    assert ranks == [40, 1, rounded(low, 5), 0, rounded((40 + low) / 2, 5)]
    assert view.cells("#step [aria-label=Values]")[1] == [
        "valid/loss",
        "2",
        "at step 5,000, 678 steps later",
    ]
    expect(card(view, "Layers")).to_contain_text("at step 4,320, 2 steps earlier")
    norms = {event.step: event.values["gradient_norm"][2] for event in of(logged, "layers")}
    block, value, ratio = view.cells("#step [aria-label=Layers]")[0]
    assert (block, numbers(value)) == ("blocks.1", [rounded(norms[4320], 5)])
    assert numbers(ratio)[0] == pytest.approx(norms[4320] / statistics.median(norms.values()), 0.06)

    view.tab("Layers")
    title = "model/gradient_norm · crashes"
    expect(view.chart(title)).to_contain_text(
        "nearest reading to step 4,322 is at step 4,320, 2 st"
    )
    view.tab("Images")
    expect(page.locator("#panel output")).to_have_text(
        "at step 4,000, 322 steps earlier than the selected one"
    )
    view.tab("Output")
    expect(page.locator("#panel mark")).to_have_text("step 4325")
    expect(page.locator("#panel mark")).to_be_in_viewport()
    view.tab("Events")
    assert [cells[1] for cells in view.cells("[aria-label=Attempts]", ".selected")] == ["3"]

    for step, words in [(5001, "Epoch 3, batch 0 (counted from 0)"), (6002, "It is not known")]:
        page.get_by_role("spinbutton", name="Step").fill(str(step))
        page.keyboard.press("Enter")
        expect(card(view, "Batch")).to_contain_text(words)
        expect(card(view, "Train it again")).to_have_count(int(step == 5001))


def test_thinning_keeps_the_one_block_that_stood_out(view):
    view.tab("Layers")
    title = "model/gradient_norm · crashes"
    expect(view.chart(title)).to_contain_text("of 1,200 steps")
    rows = [row for row in view.csv(f"Save {title} as CSV") if row["block"] == "blocks.1"]
    assert [row["step"] for row in rows if float(row["value"]) > 0.5] == ["4320"]


def test_the_keyboard_reaches_spikes_and_the_command_is_safe_to_paste(view, folder, tmp_path):
    plot = view.chart(RANKS).locator(".plot")
    for key, step in [("ArrowDown", SPIKE), ("ArrowDown", DIP), ("ArrowUp", SPIKE)]:
        plot.press(key)
        plot.press("Enter")
        expect(view.page.get_by_role("spinbutton", name="Step")).to_have_value(str(step))
    redo = card(view, "Train it again")
    expect(redo).to_contain_text("A secret in this command is masked")
    redo.get_by_role("button", name="Copy").click()
    copied = view.page.evaluate("navigator.clipboard.readText()")
    spy = f"tracker() {{ {sys.executable} -c 'import sys, json; print(json.dumps(sys.argv))' \"$@\"; }}"
    done = subprocess.run(["bash", "-c", f"{spy}\n{copied}"], capture_output=True, check=True)
    _, name, run, *rest = json.loads(done.stdout)
    launcher = ["torchrun", "--standalone", "--nproc-per-node=2", "--no-python"]
    assert (name, rest) == ("redo", ["--step", str(SPIKE), "--", *launcher, *COMMAND])
    assert (folder / "crashes").samefile(run)


def test_ranks_have_a_band_and_stragglers_and_nodes_are_shown(view, logged):
    [row] = view.point_at(RANKS, DIP, 0.3)
    low, mean, high = (
        value_at(logged, f"ranks/loss/{part}", DIP) for part in ("min", "mean", "max")
    )
    assert numbers(" ".join(row[1:])) == [rounded(mean, 5), low, rounded(high, 4), DIP]
    assert view.drawn(RANKS, "chart.scale.from(chart.heightRange[1])") > 40
    assert view.drawn(RANKS, "chart.lines[0].band.highs.every(Number.isFinite)")
    view.tab("Ranks")
    assert view.cells("[aria-label^=Alerts]")[0][-1] == "rank 1 costs the job 50%"
    assert [row[1:] for row in view.cells("[aria-label^=Time]")] == [
        ["straggler1", "0.4 s", "0.22 s", "0.1 s"],
        ["0", "0.4 s", "0.02 s", "0 s"],
    ]
    view.tab("System")
    assert view.drawn("memory/used", "chart.lines.map(line => [line.label, line.ys[0]])") == [
        ["crashes, node 0 (c)", 1e9],
        ["crashes, node 1 (b)", 3e9],
    ]


def test_output_is_divided_keeps_its_place_and_says_how_to_turn_it_on(view):
    view.tab("Output")
    first, rank, third = view.page.locator(".divider").all_text_contents()
    assert (first, rank) == ("Attempt 1, started, Nov 14, 22:13:20 on a", "Rank 1")
    assert third.startswith("Attempt 3, resumed at step 3,000")
    expect(view.page.locator("#panel .empty")).to_contain_text("TRACKER_PLUGINS=+output")
    text = view.page.locator("pre.output")
    text.evaluate("text => new Promise(go => { text.onscroll = go; text.scrollTop = 333; })")
    view.tab("Time")
    view.tab("Output")
    expect(text).to_have_js_property("scrollTop", 333)


def test_artifacts_download_and_have_their_lineage(view):
    view.tab("Artifacts")
    large, small = view.cells("[aria-label=Files]")
    assert (small[1:3], small[4:6], large[4]) == (["page.html", "3"], ["76 B", "user"], "1.1 MB")
    [read] = view.cells("[aria-label=Lineage]")
    assert (read[0], *read[3:]) == ("user", "artifactpage.html", "maker at step 3")
    assert view.download("Download page.html").decode() == MARKUP
    if view.page.evaluate("page.source.live"):
        assert view.download("Download large one") == bytes(1_100_000)
    else:
        assert large[6].endswith("maker' --step 3 -- 'large one'Copy")


def test_a_box_with_nothing_in_it_leaves_no_blank_chart(view):
    mouse = view.page.mouse
    start, end = view.spot(RANKS, 500, 35), view.spot(RANKS, 2000, 15)
    mouse.move(*start)
    mouse.down()
    mouse.move(*end, steps=3)
    mouse.up()
    expect(view.chart(RANKS)).to_contain_text("nothing lies at the zoom's height")
    assert view.drawn(RANKS, "chart.scale.from(chart.heightRange[1])") < 2
    expect(view.chart("valid/loss")).to_contain_text("nothing was logged in this zoom")
    view.chart(RANKS).locator(".u-over").dblclick()
    assert view.drawn(RANKS, "[chart.range, page.view.step]") == [[1, 6000], None]
