"""What a run logs besides numbers, and the story of its attempts, in a real browser."""

import math

import pytest
import torch
from playwright.sync_api import expect

import tracker
from support.reports import MARKUP, add_media, make_run, serving
from support.viewer import numbers, report_of, rounded, viewing
from tracker import events


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    with tracker.start(tmp_path_factory.mktemp("media") / "runs" / "m", plugins=[]) as run:
        add_media(run)
    return tracker.load(run.dir)


@pytest.fixture(scope="module", params=["report", "ui"])
def view(request, browser, record):
    with serving(record.dir.parent) as server:
        address = server.url if request.param == "ui" else report_of(record.dir.parent)
        with viewing(browser, address) as viewer:
            yield viewer


def logged(record, kind):
    return {event.step: event for event in record.events() if isinstance(event, kind)}


def point_in(view, title, across, up):
    """Points at a heat map, by shares of its width and height, and returns the tooltip's pairs."""
    box = view.chart(title).locator(".surface").bounding_box()
    view.page.mouse.move(box["x"] + across * box["width"], box["y"] + (1 - up) * box["height"])
    return dict(view.cells("#tooltip"))


def test_histograms_are_drawn_over_time(view, record):
    view.tab("Histograms")
    histograms = logged(record, events.Histogram)
    last = histograms[300]
    low, high = (pick(edge for h in histograms.values() for edge in h.edges) for pick in (min, max))
    shown = point_in(view, "w · m", 0.95, (sum(last.edges[4:6]) / 2 - low) / (high - low))
    assert (shown["step"], numbers(shown["mean"])) == ("300", [rounded(last.sum / 1000, 5)])
    [(edges, count)] = [pair for pair in shown.items() if " to " in pair[0]]
    assert (numbers(edges), int(count)) == (
        [rounded(e, 5) for e in last.edges[4:6]],
        last.counts[4],
    )
    rows = view.csv("Save w · m as CSV")
    assert [int(row["count"]) for row in rows] == [n for h in histograms.values() for n in h.counts]

    # The map spans the steps from 15 to 315, and this drags over its first fifth.
    point_in(view, "w · m", 0.002, 0.5)
    view.page.mouse.down()
    point_in(view, "w · m", 0.2, 0.5)
    view.page.mouse.up()
    assert point_in(view, "w · m", 0.95, 0.5)["step"] == "60"
    view.page.keyboard.press("0")
    assert point_in(view, "w · m", 0.96, 0.5)["step"] == "300"


def test_each_reading_of_the_layers_is_a_heat_map(view, record):
    view.tab("Layers")
    layers = logged(record, events.Layers)
    for row, block in enumerate(layers[60].blocks):
        shown = point_in(view, "model/gradient_norm · m", 0.15, 1 - (row + 0.5) / 4)
        assert shown["step"] == "60"
        assert numbers(shown[block]) == [rounded(layers[60].values["gradient_norm"][row], 5)]
    assert math.isnan(layers[150].values["gradient_norm"][2])
    assert point_in(view, "model/gradient_norm · m", 0.45, 0.4)["blocks.1"] == "NaN"
    assert "not measured" in point_in(view, "model/update_ratio · m", 0.5, 0.6)
    assert b">blocks.0<" in view.download("Save model/update_ratio · m as SVG")


def test_images_enlarge_and_clips_play(view, record):
    page = view.page
    view.tab("Images")
    small = page.get_by_alt_text("m, step 2")
    width = small.bounding_box()["width"]
    small.click()
    large = page.get_by_role("dialog").get_by_role("img")
    expect(large).to_have_js_property("naturalWidth", 900)
    assert large.bounding_box()["width"] > 3 * width
    page.keyboard.press("Escape")

    view.tab("Audio")
    for step, sound in reversed(logged(record, events.Audio).items()):
        page.get_by_label("Step of tone").fill(str(step - 1))
        player = page.get_by_label(f"m, step {step}")
        expect(player).to_have_js_property("duration", sound.frames / sound.rate)
        assert player.evaluate("player => player.seekable.end(0)") == sound.frames / sound.rate

    view.tab("Video")
    expect(page.get_by_alt_text("m, step 2")).to_have_js_property("naturalWidth", 12)


def test_tables_texts_and_output_are_whole_and_stay_text(view, record):
    page = view.page
    view.tab("Tables")
    assert view.cells() == [[MARKUP, "0.5", str(2**60 + 1), ""], ["=1+1", "-3", "7", ""]]
    expect(page.get_by_alt_text("picture")).to_have_js_property("naturalWidth", 6)
    page.get_by_role("button", name="score").click()
    assert [row["input"] for row in view.csv("Save guesses as CSV")] == ["'=1+1", MARKUP]
    page.get_by_label("Filter rows of guesses").fill("script")
    page.get_by_label("Step of guesses").fill("0")
    view.settle()
    assert [row[1] for row in view.cells()] == ["0.25"]

    view.tab("Texts")
    texts = list(logged(record, events.Text).values())
    for index in (299, 0, 137):
        page.get_by_label("Step of story").fill(str(index))
        view.settle()
        assert page.locator("#panel pre").text_content() == texts[index].text
    page.reload()
    expect(page.locator("#panel figcaption")).to_have_text(f"m, step {texts[137].step}")

    view.tab("Output")
    assert page.locator("#panel pre").text_content() == f"epoch 1\nepoch 2\n{MARKUP}\n"
    expect(page.locator(".stderr")).to_have_text(MARKUP)


def test_kills_resumes_and_recoveries_are_marked_and_listed(browser, tmp_path):
    run = make_run(tmp_path / "runs" / "a", loss=[1] * 17)
    run.start(step=10, from_step=10).log(range(11, 21), loss=0)
    run.end("killed", step=20, reason="SIGTERM").start(step=20).log(range(21, 31), loss=0)
    run.add(events.Alert(step=25, kind="recovery", message="went back to step 22"))
    run.end("failed", step=30).start(step=30, edit=True).end("failed", step=30)
    with viewing(browser, report_of(tmp_path / "runs")) as view:
        marks = view.drawn("loss", "chart.lines[0].marks.map(mark => `${mark.kind} ${mark.x}`)")
        assert marks == ["kill 17", "resume 10", "kill 20", "resume 20", "alert 25", "kill 30"]
        view.point_at("loss", 17)
        expect(view.tooltip).to_contain_text("killed at step 17: the process died without warning")
        view.tab("Events")
        _, second, third = view.cells("[aria-label=Attempts]")
        assert second[4].startswith("resumed at step 10diverged")
        assert second[5] == "killedat step 20, after 11 sSIGTERM"
        assert third[4:6] == ["resumed at step 20", "failedat step 30, after 12 s"]
        assert [row[3] for row in view.cells("[aria-label^=Other]")] == ["recovery"]


def test_a_real_fork_is_marked_and_is_no_kill(browser, tmp_path):
    def train(folder, epochs):
        with tracker.start(folder, plugins=["checkpoint"]) as run:
            run.attach(model=torch.nn.Linear(1, 1))
            for _ in run.epochs(epochs):
                for _ in run.steps(range(3)):
                    run.log(loss=1 / run.step)

    train(tmp_path / "parent", 2)
    tracker.fork(tmp_path / "parent", tmp_path / "runs" / "child")
    train(tmp_path / "runs" / "child", 4)
    with viewing(browser, report_of(tmp_path / "runs")) as view:
        view.point_at("loss", 6)
        expect(view.tooltip).to_contain_text("child: forked from parent at step 6")
        view.tab("Events")
        forked, resumed = (row[4] for row in view.cells("[aria-label=Attempts]"))
        assert (forked, resumed[:17]) == ("forked from parent at step 6", "resumed at step 6")


def test_a_users_own_video_file_plays(browser, tmp_path):
    record = """async () => {
        const canvas = Object.assign(document.createElement("canvas"), {width: 32, height: 16});
        const recorder = new MediaRecorder(canvas.captureStream(), {mimeType: "video/webm"});
        const painter = setInterval(() => canvas.getContext("2d").fillRect(0, 0, 32, 16), 20);
        const parts = [];
        recorder.ondataavailable = ({data}) => parts.push(data);
        recorder.start(50);
        while (new Blob(parts).size < 300) await new Promise(go => setTimeout(go, 50));
        await new Promise(go => { recorder.onstop = go; recorder.stop(); });
        clearInterval(painter);
        return [...new Uint8Array(await new Blob(parts).arrayBuffer())];
    }"""
    with browser.new_page() as page:
        (file := tmp_path / "own.webm").write_bytes(bytes(page.evaluate(record)))
    with tracker.start(tmp_path / "runs" / "a", plugins=[]) as run:
        run.log_video("own", file, 10)
    with viewing(browser, report_of(tmp_path / "runs") + "#tab=Video") as view:
        expect(view.page.locator("video")).to_have_js_property("videoWidth", 32)
