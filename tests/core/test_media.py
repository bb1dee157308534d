"""Tables, audio, video and nested mappings: in the log, in TensorBoard and in MLflow."""

import base64
import io
import json
import math
import os
import wave
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageSequence

import tracker
from support import tensorboard
from support.fitting import events, points
from support.mlflow_server import client, mlflow_points, mlflow_runs
from tracker.errors import UsageError
from tracker.events import Output
from tracker_plugins.mlflow import MlflowSink
from tracker_plugins.tensorboard import TensorBoardSink
from tracker_plugins.tensorboard._markdown import markdown_table

TONE = np.sin(np.arange(800) / 5) / 2
CLIP = np.arange(3, dtype=np.uint8).reshape(3, 1, 1, 1) * np.full((3, 6, 8, 3), 100, np.uint8)


def logged(run_dir, method, *arguments):
    with tracker.start(run_dir, plugins=[]) as run:
        getattr(run, f"log_{method}")("name", *arguments)
    (event,) = events(run_dir, method)
    return event, run_dir / event.path


def test_nested_mappings_become_paths(run_dir):
    with tracker.start(run_dir, plugins=[]) as run:
        run.log(a=1.0)
        run.log({"a": {"b": torch.tensor(2), 3: {"c": 4, "none": None}}}, d={"e": 5.0})
        endless = {}
        endless["again"] = endless
        run.log(endless)
    assert points(run_dir) == {"a": [(1, 1)], "a/b": [(2, 2)], "a/3/c": [(2, 4)], "d/e": [(2, 5)]}


@pytest.mark.parametrize(
    "rows",
    [
        [{"text": "é", "score": np.float32(0.5)}, {"score": math.inf}],
        {"text": ["é", None], "score": torch.tensor([0.5, math.inf])},
        pd.DataFrame({"text": pd.array(["é", pd.NA]), "score": [0.5, math.inf]}),
    ],
)
def test_every_form_of_a_table_gives_the_same_file(run_dir, rows):
    event, file = logged(run_dir, "table", rows)
    expected = {"columns": ["text", "score"], "data": [["é", 0.5], [None, "Infinity"]]}
    assert (event.rows, event.columns, json.loads(file.read_bytes())) == (2, 2, expected)


def test_a_confusion_matrix_keeps_its_labels_and_a_picture_its_pixels(run_dir, tmp_path):
    matrix = pd.crosstab(pd.Series(["a", "b", "b"], name="true"), pd.Series(["a", "a", "b"]))
    found = json.loads(logged(run_dir, "table", matrix)[1].read_bytes())
    assert found == {"columns": ["true", "a", "b"], "data": [["a", 1, 0], ["b", 1, 1]]}
    file = logged(tmp_path / "other", "table", [{"x": Image.new("RGB", (2, 2), "red")}])[1]
    png = base64.b64decode(json.loads(file.read_bytes())["data"][0][0]["png"])
    assert Image.open(io.BytesIO(png)).getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize("samples", [np.stack([TONE, -TONE]), torch.tensor(np.c_[TONE, -TONE])])
def test_audio_keeps_its_channels_whichever_way_they_lie(run_dir, samples):
    with wave.open(str(logged(run_dir, "audio", samples, 8000)[1])) as sound:
        assert (sound.getnchannels(), sound.getframerate()) == (2, 8000)
        read = np.frombuffer(sound.readframes(800), np.int16).reshape(800, 2) / 32767
    np.testing.assert_allclose(read, np.c_[TONE, -TONE], atol=1e-4)


@pytest.mark.parametrize(
    "frames", [CLIP, torch.tensor(CLIP).permute(0, 3, 1, 2) / 255, list(map(Image.fromarray, CLIP))]
)
def test_video_keeps_its_frames_and_its_length(run_dir, frames):
    event, file = logged(run_dir, "video", frames, 30)
    shown = [
        (frame.convert("L").getpixel((0, 0)), frame.info["duration"])
        for frame in ImageSequence.Iterator(Image.open(file))
    ]
    assert [level for level, _ in shown] == [0, 100, 200]
    assert (sum(length for _, length in shown), event.width, event.height) == (100, 8, 6)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("table", [[[1, 2]]], "list of mappings"),
        ("table", [{"a": [1], "b": [1, 2]}], "equally long"),
        ("table", [iter(dict, 1)], "200,000 rows"),
        ("audio", [TONE], "rate is None"),
        ("audio", [np.zeros((20, 20)), 8000], "channels"),
        ("audio", ["missing.wav"], "existing"),
        ("video", [[CLIP[0], CLIP[0, :3]], 4], "same size"),
        ("video", [CLIP, 0], "fps"),
    ],
)
def test_unusable_media_are_named(run_dir, method, arguments, message):
    with pytest.raises(UsageError, match=message):
        logged(run_dir, method, *arguments)


@given(st.text(st.characters(codec="ascii", min_codepoint=33), min_size=1, max_size=30))
def test_a_cell_stays_text_in_tensorboard(text):
    from html import unescape

    from tensorboard.plugin_util import markdown_to_safe_html

    html = markdown_to_safe_html(markdown_table({"columns": ["c"], "data": [[text]]}))
    cell = html.partition("<td>")[2].partition("</td>")[0]
    assert "<" not in cell and unescape(cell) == text


def test_tensorboard_and_mlflow_get_each_kind(run_dir, mlflow_uri, tmp_path):
    sinks = [TensorBoardSink(), MlflowSink(MlflowSink.Options(uri=mlflow_uri))]
    with mock.patch.dict(os.environ), tracker.start(run_dir, plugins=sinks) as run:
        run.log_table("rows", [{"said": "hello"}], step=2)
        run.log_audio("sound", TONE, 8000, step=3)
        run.log_video("clip", CLIP, 5, step=4)
        run.log_histogram("spread", np.arange(101), step=5, bins=100)
        run.emit(Output(text="printed\n"))
    files = {kind: (run_dir / events(run_dir, kind)[0].path) for kind in ("audio", "video")}

    board = tensorboard.accumulator(run_dir)
    assert board.Audio("sound")[0].encoded_audio_string == files["audio"].read_bytes()
    assert board.Images("clip")[0].encoded_image_string == files["video"].read_bytes()
    assert b"| hello |" in board.Tensors("rows")[0].tensor_proto.string_val[0]
    assert b"printed" in board.Tensors("output")[0].tensor_proto.string_val[0]

    store, run_id = client(mlflow_uri), mlflow_runs(mlflow_uri, run_dir)[0].info.run_id
    experiment = store.get_run(run_id).info.experiment_id
    table = store.load_table(experiment, "tables/rows/2.json", [run_id])
    assert table["said"].tolist() == ["hello"]
    store.download_artifacts(run_id, "", str(tmp_path))
    assert (tmp_path / "audio/sound/3.wav").read_bytes() == files["audio"].read_bytes()
    assert (tmp_path / "video/clip/4.gif").read_bytes() == files["video"].read_bytes()
    assert (tmp_path / "tracker/output.txt").read_text() == "printed\n"
    found = mlflow_points(mlflow_uri, run_dir)
    assert found["histogram/spread/mean"] == [(5, 50)]
    assert found["histogram/spread/p95"][0][1] == pytest.approx(95, abs=1)
