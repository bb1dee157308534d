"""The pages about ended runs and notebooks run as they are written."""

import shlex
from xml.etree import ElementTree

from click.testing import CliRunner
from jupyter_client.manager import run_kernel

import tracker
from support.manual import blocks
from tracker._cli import cli


def test_the_page_about_ended_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRACKER_CACHE", str(tmp_path / "cache"))
    exec("\n".join(blocks("docs/later.md", "python")), {})
    for line in "".join(blocks("docs/later.md", "sh")).splitlines():
        done = CliRunner().invoke(cli, shlex.split(line, comments=True)[1:], catch_exceptions=False)
        assert done.exit_code == 0, done.output
    record = tracker.load("runs/ended")
    assert (record.tags, record.notes) == ({"paper": "", "dataset": "v2"}, ["Used in table 2"])
    assert (tmp_path / "ended.safetensors").is_file()
    assert (tmp_path / "words.txt").read_text() == "a b c"
    assert list(tracker.load_runs(["runs", "shared"]).index) == ["ended", "uses", "prepare"]


def test_the_notebook_page_in_a_real_kernel(tmp_path):
    first, second = blocks("docs/notebooks.md", "python")
    pages = []

    def keep(message):
        if message["msg_type"] == "execute_result":
            pages.append(message["content"]["data"]["text/html"])

    with run_kernel(cwd=str(tmp_path)) as kernel:
        for cell in (first, first.replace("100", "40"), second):
            reply = kernel.execute_interactive(cell, output_hook=keep, timeout=120)
            assert reply["content"]["status"] == "ok", reply["content"]
    assert "running at step 100" in pages[0] and "finished at step 40" in pages[2]
    assert tracker.load(tmp_path / "runs/scratch").metric("loss").steps == list(range(1, 41))


def test_a_records_picture_keeps_a_spike_and_text_stays_text(run_dir):
    with tracker.start(run_dir, plugins=[]) as run:
        for step in range(2000):
            run.log({"<b>": {1234: 9.0, 7: float("nan")}.get(step, 1.0)})
    page = ElementTree.fromstring(tracker.load(run_dir)._repr_html_().replace("<br>", "<br/>"))
    heights = [point.split(",")[1] for point in page.find(".//polyline").get("points").split()]
    assert heights.count("0.0") == 1
    assert "<b>: 1" in "".join(page.itertext()) and "1 not finite" in "".join(page.itertext())
