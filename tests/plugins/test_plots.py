import csv
import math
import shutil

import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

import tracker
from support.feeding import flushed, opened
from tracker import events
from tracker_plugins.plots import PlotsSink, _figures


@pytest.fixture
def figures(monkeypatch):
    """Each figure that is saved."""
    drawn, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *a, **k: drawn.append(a[0]) or save(*a, **k))
    return drawn


def sink(folder, state=None, **options):
    return opened(PlotsSink(PlotsSink.Options(**options)), folder, state)


def rows(folder, name="learning_curve"):
    with (folder / "plots" / f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def metrics(name, values):
    return [events.Metrics(step=i, values={name: value}) for i, value in enumerate(values, 1)]


def lines(axes):
    return {line.get_label().strip(): line.get_xydata().tolist() for line in axes.lines}


def train(folder, plugin, losses, **options):
    with tracker.start(
        folder, config={"classes": 10}, plugins=["checkpoint", plugin], **options
    ) as run:
        run.attach(model=torch.nn.Linear(1, 1))
        for epoch in run.epochs(len(losses)):
            for _ in run.steps(range(2)):
                run.log(loss=4 / epoch)
            for _ in run.steps(range(1), "valid"):
                run.log(loss=losses[epoch - 1], accuracy=epoch / 4)


def test_the_picture_and_its_table(run_dir, figures):
    train(run_dir, PlotsSink(PlotsSink.Options(perplexity=True)), [3.0, 0.0, 1000.0])
    assert rows(run_dir) == [
        [
            *("step", "train/loss", "valid/loss", "valid/accuracy"),
            *("train/perplexity", "valid/perplexity", "checkpoint"),
        ],
        ["2", "4.0", "3.0", "0.25", str(math.exp(4)), str(math.exp(3)), ""],
        ["4", "2.0", "0.0", "0.5", str(math.exp(2)), "1.0", "best last"],
        ["6", str(4 / 3), "1000.0", "0.75", str(math.exp(4 / 3)), "inf", "final last"],
    ]
    loss, accuracy, perplexity = figures[-1].axes
    assert loss.get_ylim() == (0, 2 * math.log(10))
    assert lines(loss)["best checkpoint"] == [[4, 0.0]]
    assert lines(accuracy)["valid/accuracy"] == [[2, 0.25], [4, 0.5], [6, 0.75]]
    assert perplexity.get_yscale() == "log"
    assert Image.open(run_dir / "plots/learning_curve.png").width > 1000


def test_by_name_a_rewind_leaves_only_the_surviving_curve(run_dir):
    train(run_dir, "plots", [1.0, 2.0, 3.0])
    train(run_dir, "plots", [None, 5.0], rewind_to=2)
    assert [row[:3] for row in rows(run_dir)[1:]] == [["2", "4.0", "1.0"], ["4", "2.0", "5.0"]]


@pytest.mark.parametrize(
    ("losses", "classes", "limits"),
    [
        ([9.0, 1.0], 10, (0, 2 * math.log(10))),
        ([9.0, 3.0, math.nan], 2, (0, 6.0)),
        ([1e6, 2.0, 2.0, 1.0, 1.0], None, (0, 12 * 1.05)),
        ([4.0, 2.0, math.inf], None, (0, 4.2)),
        ([-1.0, -3.0], 10, (-3.1, -0.9)),
        ([math.nan], 10, None),
    ],
)
def test_the_loss_axis(losses, classes, limits):
    assert _figures.loss_range(losses, classes) == (limits and pytest.approx(limits))


def test_redraws_are_bounded_but_the_end_is_always_drawn(tmp_path, figures):
    live = sink(tmp_path, interval=1e6)
    for event in metrics("train/loss", [3.0, 2.0, 1.0]):
        state = flushed(live, [event])
    assert len(figures) == 1
    after_a_crash = sink(tmp_path, state, interval=1e6)
    after_a_crash.on_close()
    assert len(rows(tmp_path)) == 4
    flushed(after_a_crash, [events.Metrics(step=4, values={"train/loss": 0.5})])
    assert len(figures) == 2
    flushed(after_a_crash, [events.End(status="finished")])
    after_a_crash.on_close()
    assert (len(figures), len(rows(tmp_path))) == (3, 5)


def test_a_long_run_is_thinned_the_same_however_it_is_delivered(tmp_path):
    history = metrics("loss", [math.nan, *range(2, 1003), 1e9, *range(1004, 5001)])
    whole = flushed(sink(tmp_path / "whole"), history)
    state = flushed(sink(tmp_path / "parts"), history[:1234])
    assert flushed(sink(tmp_path / "parts", state), history[1234:]) == whole
    table = rows(tmp_path / "parts")
    assert 300 < len(table) <= 1001 and table[-1][0] == "5000"
    assert ["1003", "1000000000.0", ""] in table
    assert table[1] == ["1", "nan", ""]


def test_many_training_values_do_not_crowd_out_validation(tmp_path):
    values = {f"train/part_{n}": 0.0 for n in range(40)} | {"train/loss": 2.0, "train/f1": 0.75}
    history = [
        events.Metrics(step=step, values=means)
        for step in (1, 2)
        for means in (values, {"valid/loss": 3.0, "valid/f1": 0.5})
    ]
    flushed(sink(tmp_path), history)
    header, *_, last = rows(tmp_path)
    assert header == ["step", "train/loss", "valid/loss", "train/f1", "valid/f1", "checkpoint"]
    assert last == ["2", "2.0", "3.0", "0.75", "0.5", ""]


def test_lost_output_is_redrawn_and_unusable_state_asks_for_the_history(tmp_path):
    state = flushed(sink(tmp_path), metrics("loss", [1.0]))
    shutil.rmtree(tmp_path / "plots")
    sink(tmp_path, state).on_close()
    assert rows(tmp_path)[1] == ["1", "1.0", ""]
    assert sink(tmp_path, {"series": 3}).wants_all_again
    assert sink(tmp_path, state, scores=["f1"]).wants_all_again


def test_names_stay_text_and_wild_values_are_survived(tmp_path, figures):
    names = ["=1+1", r"$\nosuch{$", "_x\x1b[31m漢" + "y" * 300]
    wild = [1e308, -1e308, math.nan, math.inf, 1.0]
    history = [event for name in ["loss", *names] for event in metrics(name, wild)]
    flushed(sink(tmp_path, scores=names, perplexity=True), history)
    assert rows(tmp_path)[0][2:5] == ["'=1+1", names[1], "_x\\x1b[31m漢" + "y" * 300]
    assert figures[0].axes[2].get_title() == r"\$\nosuch{\$"
    assert figures[0].axes[3].get_legend().get_texts()[0].get_text().startswith(" _x\\x1b")


def test_nothing_is_written_through_a_link(tmp_path):
    (tmp_path / "run").mkdir(), (tmp_path / "elsewhere").mkdir()
    (tmp_path / "run/plots").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(tracker.errors.LogError):
        flushed(sink(tmp_path / "run"), metrics("loss", [1.0]))
    assert not list((tmp_path / "elsewhere").iterdir())


def test_clients(tmp_path, figures):
    costs = events.Costs(compute_seconds=2, copy_seconds=0.5, communication_seconds=1)
    history = [
        events.ClientResult(step=step, client=name, examples=7, values=values, costs=costs)
        for step in (1, 2)
        for name, values in (("site 10", {"loss": 1 / step}), ("=private", {}))
    ]
    history.append(events.ClientFailure(step=1, client="site 9", kind="empty", message=""))
    flushed(sink(tmp_path), history)
    assert rows(tmp_path, "clients")[1:] == [
        ["site 10", "1", "1.0", "2", "0", "7", "4.0", "1.0", "2.0"],
        ["site 10", "2", "0.5", "2", "0", "7", "4.0", "1.0", "2.0"],
        ["'=private", "", "", "2", "0", "7", "4.0", "1.0", "2.0"],
        ["site 9", "", "", "0", "1", "0", "0.0", "0.0", "0.0"],
    ]
    curves, times = figures[0].axes
    assert lines(curves) == {"site 10": [[1, 1.0], [2, 0.5]]}
    labels = [label.get_text() for label in times.get_yticklabels()]
    assert labels == ["=private", "site 9 (failed 1x)", "site 10"]
    assert [(bar.get_x(), bar.get_width()) for bar in times.patches[2::3]] == [
        (0, 4),
        (4, 1),
        (5, 2),
    ]
