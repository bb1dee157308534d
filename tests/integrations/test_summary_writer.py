import importlib
import io

import PIL.Image
import pytest
import torch

import tracker
from support.tensorboard import accumulator, scalars
from support.trainers import curves, of_type
from support.unedited import writer_logging
from tracker_integrations._adapters import unsupported
from tracker_integrations.tensorboard import SummaryWriter


@pytest.fixture(autouse=True)
def without_sinks(monkeypatch):
    monkeypatch.setenv("TRACKER_PLUGINS", "-tensorboard,-stats")
    unsupported.take_report()


@pytest.mark.parametrize("library", ["torch.utils.tensorboard", "tensorboardX"])
def test_the_same_script_gives_the_librarys_own_points(library, run_dir, tmp_path):
    writer_logging(importlib.import_module(library).SummaryWriter(str(tmp_path / "tensorboard")))
    writer_logging(SummaryWriter(run_dir))

    assert curves(run_dir) == scalars(tmp_path)
    real = accumulator(tmp_path)
    assert [event.name for event in of_type(run_dir, "image")] == ["one", "many"]
    for event in of_type(run_dir, "image"):
        (theirs,) = real.Images(event.name)
        pixels = PIL.Image.open(io.BytesIO(theirs.encoded_image_string)).tobytes()
        assert (event.step, PIL.Image.open(run_dir / event.path).tobytes()) == (theirs.step, pixels)
    (ours,), (theirs,) = of_type(run_dir, "histogram"), real.Histograms("weights")
    assert (ours.step, ours.sum) == (theirs.step, theirs.histogram_value.sum)
    assert [(e.step, e.text) for e in of_type(run_dir, "text")] == [(7, "hello")]
    assert tracker.load(run_dir).status == "finished"


def test_groups_hyperparameters_clips_and_a_writer_inside_another(run_dir):
    import matplotlib.figure
    from torch.utils.tensorboard.summary import hparams

    with SummaryWriter(logdir=run_dir) as writer, SummaryWriter(run_dir / "val") as inner:
        writer.add_scalar("loss", 1, 3)
        inner.add_scalar("loss", 2, 3)
        writer.add_scalars("pair", {"a": 1, "b": 2}, 4)
        writer.add_hparams({"lr": 0.1}, {"loss": 0.5, "score": 3})
        for summary in hparams({"depth": 2}, {}):  # as Lightning does
            writer._get_file_writer().add_summary(summary)
        writer.add_figure("figure", matplotlib.figure.Figure(figsize=(1, 1), dpi=50), 1)
        writer.add_audio("sound", torch.zeros(1, 40), 1, sample_rate=4000)
        writer.add_video("clip", torch.rand(2, 3, 3, 4, 5), 1)
        writer.add_embedding(torch.zeros(2, 2))
        writer.add_image("wrong", torch.zeros(5), 1)
    writer.add_scalar("loss", 7)  # this opens the run again, and must not replace its curve
    writer.close()

    assert curves(run_dir) == {
        "loss": [(3, 1), (4, 7)],
        "val/loss": [(3, 2)],
        "pair/a": [(4, 1)],
        "pair/b": [(4, 2)],
        "hparam/loss": [(0, 0.5)],
        "score": [(0, 3)],
    }
    assert tracker.load(run_dir).config == {"lr": 0.1, "depth": 2}
    sizes = [(e.width, e.height) for kind in ("image", "video") for e in of_type(run_dir, kind)]
    assert sizes == [(50, 50), (10, 4)]
    assert of_type(run_dir, "audio")[0].frames == 40
    (alert,) = of_type(run_dir, "alert")
    assert alert.message.endswith("1 of SummaryWriter.add_embedding, 1 of SummaryWriter.add_image")
