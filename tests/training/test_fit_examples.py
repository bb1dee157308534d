"""The training examples and the manual's snippets, run as they are."""

import math
import re
import runpy
import sys

import pytest

import tracker
from support.fitting import blobs, events, mlp
from support.manual import blocks


@pytest.fixture
def example(pytestconfig, monkeypatch, run_dir):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, str(run_dir), *arguments])
        runpy.run_path(str(pytestconfig.rootpath / "examples" / name), run_name="__main__")
        record = tracker.load(run_dir)
        assert record.status == "finished"
        return record

    return run


def last_shown(name, output):
    return float(re.findall(rf"valid .*{name} ([\d.]+)", output, re.IGNORECASE)[-1])


def test_own_loop(example):
    assert example("own_loop.py", "--epochs=5").metric("valid/accuracy").values[-1] > 0.88


def test_fit_digits(example):
    record = example("fit_digits.py", "--epochs=5")
    assert record.metric("valid/accuracy").values[-1] >= 0.95
    assert record.metric("test/accuracy").values[0] >= 0.95


def test_denoiser(example, capfd):
    record = example("denoiser.py", "--epochs=2")
    psnr = -10 * math.log10(record.metric("valid/loss").values[-1])
    assert psnr > -20 * math.log10(0.3) + 3  # well above that of the noisy images
    assert last_shown("psnr", capfd.readouterr().out) == pytest.approx(psnr, rel=0.01)
    assert [(image.width, image.height) for image in events(record.dir, "image")] == [(64, 24)]


def test_the_manuals_snippets_run(pytestconfig, monkeypatch, tmp_path):
    page = (pytestconfig.rootpath / "docs" / "training.md").read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRACKER_PLUGINS", "-tensorboard,-stats")
    names = {"model": mlp(), "train": blobs(20), "valid": blobs(10, 1), "test": blobs(10, 2)}
    for snippet in blocks("docs/training.md"):
        exec(snippet, names)
    assert names["outputs"].shape == (10, 3)
    runs = {folder.name: tracker.load(folder).status for folder in (tmp_path / "runs").iterdir()}
    assert runs == dict.fromkeys(re.findall(r'start\("runs/([\w-]+)"', page), "finished")
