import io
import json
import math
import shutil
import subprocess
import sys

import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import tensorboard
from support.feeding import flushed, full_disk, opened
from tracker import events
from tracker.errors import LogError
from tracker_plugins.tensorboard import TensorBoardSink


def losses(first, last, offset=0.0):
    return [
        events.Metrics(step=step, time=1000.0 + step, values={"loss": step + offset})
        for step in range(first, last + 1)
    ]


def points(first, last, offset=0.0):
    return [(step, step + offset) for step in range(first, last + 1)]


def picture(folder, name="picture", **fields):
    folder.mkdir(parents=True, exist_ok=True)
    PIL.Image.new("RGB", (3, 2), (255, 0, 0)).save(folder / "red.png")
    return events.Image(**{"name": name, "path": "red.png", "width": 3, "height": 2, **fields})


def histogram(name, **fields):
    fields = {"edges": [0, 1, 2, 3, 4], "counts": [0, 3, 1, 0], **fields}
    return events.Histogram(name=name, sum=7.0, sum_squares=13.0, **fields)


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    return tmp_path_factory.mktemp("logdir")


@pytest.fixture(scope="module")
def server(logdir):
    with tensorboard.serve(logdir) as running:
        yield running


def test_scalars_keep_their_step_time_and_odd_values(run_dir):
    values = {"zero": 0.0, "nan": math.nan, "inf": -math.inf, "huge": 1e39}
    flushed(opened(TensorBoardSink(), run_dir), [events.Metrics(step=7, time=12.5, values=values)])

    found = tensorboard.scalars(run_dir)
    assert math.isnan(found.pop("nan")[0][1])
    assert found == {"zero": [(7, 0.0)], "inf": [(7, -math.inf)], "huge": [(7, math.inf)]}
    assert tensorboard.accumulator(run_dir).Scalars("zero")[0].wall_time == 12.5


def test_an_event_that_cannot_be_shown_is_left_out_with_a_warning(run_dir, tmp_path, caplog):
    picture(tmp_path)
    bad = [
        picture(run_dir, path="gone.png"),
        picture(run_dir, path="../../red.png"),
        histogram("ragged", edges=[0, 1]),
        events.Metrics(step=2**70, values={"loss": 1.0}),
    ]
    silent = [histogram("all NaN", edges=[], counts=[]), events.Unknown(type="acme.thing")]
    flushed(opened(TensorBoardSink(), run_dir), [*bad, *silent, *losses(1, 2)])

    tags = tensorboard.accumulator(run_dir).Tags()
    assert (tags["images"], tags["histograms"]) == ([], [])
    assert tensorboard.scalars(run_dir) == {"loss": points(1, 2)}
    assert caplog.text.count("left out") == len(bad)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from(["saved", "written", "lost"]))))
def test_each_point_is_written_once_wherever_the_follower_dies(tmp_path_factory, script):
    folder = tmp_path_factory.mktemp("run")
    sink, state, cursor = opened(TensorBoardSink(), folder), None, 0
    for count, fate in script:
        batch = losses(cursor + 1, cursor + count)
        if fate == "saved":
            state, cursor = flushed(sink, batch), cursor + count
            continue
        sink.on_events(batch)
        if fate == "written":
            sink.on_flush()
        sink = opened(TensorBoardSink(), folder, state)
        assert not sink.wants_all_again
    flushed(sink, losses(cursor + 1, cursor + 1))

    assert tensorboard.scalars(folder) == {"loss": points(1, cursor + 1)}


def test_a_full_disk_is_retried_without_doubling_anything(run_dir):
    sink = opened(TensorBoardSink(), run_dir)
    flushed(sink, losses(1, 3))
    sink.on_events(losses(4, 6))
    with full_disk(), pytest.raises(OSError, match="No space"):
        sink.on_flush()
    flushed(sink, losses(7, 8))

    assert tensorboard.scalars(run_dir) == {"loss": points(1, 8)}


@pytest.mark.parametrize("damage", ["deleted", "cut short", "foreign name", "nonsense"])
def test_lost_output_or_a_bad_state_asks_for_the_history_again(run_dir, damage):
    state = flushed(opened(TensorBoardSink(), run_dir), losses(1, 5))
    (run_dir / "precious").write_text("x" * 10_000)
    if damage == "deleted":
        shutil.rmtree(run_dir / "tensorboard")
    elif damage == "cut short":
        next((run_dir / "tensorboard").iterdir()).write_bytes(b"short")
    else:
        state = {**state, "file": ["../precious", 1]} if damage == "foreign name" else [1, 2]

    sink = opened(TensorBoardSink(), run_dir, state)
    assert sink.wants_all_again
    flushed(sink, losses(1, 5))
    assert tensorboard.scalars(run_dir) == {"loss": points(1, 5)}
    assert (run_dir / "precious").stat().st_size == 10_000


def test_a_rebuild_spares_the_users_own_event_files(run_dir):
    sink = opened(TensorBoardSink(), run_dir)
    flushed(sink, [events.Config(values={"lr": 1}), *losses(1, 2)])
    theirs = run_dir / "tensorboard" / "events.out.tfevents.1700000000.host"
    theirs.touch()
    sink.on_reset()
    assert list(theirs.parent.iterdir()) == [theirs]


def test_a_linked_folder_is_not_followed(run_dir, tmp_path):
    run_dir.mkdir(parents=True)
    (run_dir / "tensorboard").symlink_to(tmp_path)
    with pytest.raises(LogError, match="links are not followed"):
        opened(TensorBoardSink(), run_dir)


@pytest.mark.cold
def test_the_sink_needs_no_torch_and_leaves_tensorboardx_alone(tmp_path):
    script = """
import pathlib, sys
from tracker.plugin import SinkContext
from tracker_plugins.tensorboard import TensorBoardSink
sink = TensorBoardSink()
assert not {"tensorboardX", "numpy", "google.protobuf"} & set(sys.modules)
sink.on_open(SinkContext(pathlib.Path("."), "id", 1, True))
sink.on_flush()
assert not {"torch", "numpy", "tensorboardX"} & set(sys.modules)

from tensorboardX import SummaryWriter
import torch
with SummaryWriter("own/tensorboard") as writer:
    writer.add_scalar("theirs", torch.tensor(2.0), 1)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert tensorboard.scalars(tmp_path / "own") == {"theirs": [(1, 2.0)]}


def test_names_and_kinds_stay_apart_in_the_server(server, logdir):
    folder, run = logdir / "names", "names/tensorboard"
    names = ["a@b", "a b", "a:b", "/a_b", "a_b", "a(b)", "é\n", "x" * 500, "system/cpu", "both"]
    state = flushed(
        opened(TensorBoardSink(), folder),
        [events.Metrics(step=1, values={name: index for index, name in enumerate(names)})],
    )
    later = [
        events.SystemSample(step=1, values={"cpu": 50}),
        events.SystemSample(step=1, values={"cpu": 60}),
        picture(folder, "both", step=4),
        histogram("both", step=5),
    ]
    flushed(opened(TensorBoardSink(), folder, state), later)

    expected = {name: [(1, index)] for index, name in enumerate(names)}
    expected["system/cpu (system)"] = [(1, 50), (2, 60)]
    assert server.settled_scalars(expected, run) == expected

    (image,) = server.get("plugin/images/images", run=run, tag="both (image)")
    png = server.fetch("plugin/images/individualImage", blob_key=image["query"].split("=")[1])
    assert (image["step"], PIL.Image.open(io.BytesIO(png)).getpixel((0, 0))) == (4, (255, 0, 0))
    ((_, step, bins),) = server.get("plugin/histograms/histograms", run=run, tag="both (histogram)")
    assert (step, bins) == (5, [[1, 2, 3], [2, 3, 1]])


def test_text_is_shown_as_text(server, logdir):
    text = "# not a title\r<b>*plain*</b>\n\n![x](y.png)"
    notes = [events.Note(step=3, text="first"), events.Note(step=3, text="second")]
    flushed(opened(TensorBoardSink(), logdir / "text"), [events.Text(name="t", text=text), *notes])

    def shown(tag):
        found = tensorboard.until(
            lambda: server.get("plugin/text/text", run="text/tensorboard", tag=tag)
        )
        return [item["text"] for item in found]

    escaped = "# not a title\n&lt;b&gt;*plain*&lt;/b&gt;\n\n![x](y.png)"
    assert shown("t") == [f"<pre><code>{escaped}\n</code></pre>"]
    assert shown("notes") == [f"<pre><code>step 3: {n.text}\n</code></pre>" for n in notes]


def test_the_hparams_dashboard_has_the_latest_config(server, logdir, tmp_path):
    config = {"lr": 0.5, "net": {"deep": True, "sizes": [1, 2]}, "seed": 2**60, "init": None}
    sink = opened(TensorBoardSink(), tmp_path / "hparams")
    flushed(sink, [events.Config(values={"lr": 0.1}), *losses(1, 1)])
    flushed(sink, [events.Config(values=config), *losses(2, 2)])
    shutil.move(tmp_path / "hparams", logdir)

    request = {"startIndex": 0, "sliceSize": 10, "allowedStatuses": ["STATUS_UNKNOWN"]}
    assert server.settled_scalars({"loss": points(1, 2)}, "hparams/tensorboard")
    reply = server.get("plugin/hparams/session_groups", request=json.dumps(request))
    (group,) = [g for g in reply["sessionGroups"] if g["name"] == "hparams/tensorboard"]
    assert group["hparams"] == {
        "lr": 0.5,
        "net.deep": True,
        "net.sizes": "[1, 2]",
        "seed": "1152921504606846976",
        "init": "null",
    }
    assert [(m["name"]["tag"], m["value"]) for m in group["metricValues"]] == [("loss", 2.0)]


def test_clients_share_a_chart(server, logdir):
    results = [
        events.ClientResult(step=1, client=client, examples=1, values={"loss": loss, "loss/x": 9})
        for client, loss in [("north", 1), ("south", 2)]
    ]
    flushed(opened(TensorBoardSink(), logdir / "clients"), results)

    layout = tensorboard.until(lambda: server.get("plugin/custom_scalars/layout"))
    (pattern,) = layout["category"][0]["chart"][0]["multiline"]["tag"]
    chart = server.get("plugin/custom_scalars/scalars", run="clients/tensorboard", tag=pattern)
    curves = {tag: [point[1:] for point in curve] for tag, curve in chart["tag_to_events"].items()}
    assert curves == {"clients/loss/north": [[1, 1]], "clients/loss/south": [[1, 2]]}


def test_a_running_server_follows_growth_a_cut_and_a_rebuild(server, logdir):
    def sees(expected):
        return server.settled_scalars({"loss": expected}, "live/tensorboard")["loss"] == expected

    sink = opened(TensorBoardSink(), logdir / "live")
    state = flushed(sink, losses(1, 10))
    assert sees(points(1, 10))
    flushed(sink, losses(11, 15))
    assert sees(points(1, 15))

    sink = opened(TensorBoardSink(), logdir / "live", state)
    flushed(sink, losses(11, 12, offset=0.5))
    assert sees(points(1, 10) + points(11, 12, offset=0.5))

    sink.on_reset()
    flushed(sink, losses(1, 4))
    assert sees(points(1, 4))
