"""``tracker import wandb``, on the folders that the real library writes."""

import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import tracker
from support.commands import invoke
from support.trainers import all_bytes, curves, of_type
from support.unedited import real_wandb
from tracker._record.summary import summarise

LOSSES = [(step, random.Random(step).random()) for step in range(300)]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    with real_wandb(folder) as (wandb, options):
        config = {"lr": 0.1, "net": {"depth": 2}, "api_key": "sesame-open-1"}
        labels = {"project": "p", "tags": ["base"], "notes": "why", "dir": folder, **options}
        with wandb.init(id="one", name="first try", config=config, **labels) as run:
            run.define_metric("valid/score", summary="max")
            for _, loss in LOSSES:
                run.log({"loss": loss})
            picture = wandb.Image(np.zeros((4, 5, 3), np.uint8))
            run.log({"valid": {"score": 3}, "odd": -math.inf, "nan": math.nan, "list": [1]}, 400)
            run.log({"one": picture, "two": [picture] * 2, "text": "x" * 70_000}, 401)
            run.log(
                {"table": wandb.Table(["a"], [[1]]), "bins": wandb.Histogram([1, 3], num_bins=2)}
            )
            run.config["later"] = True
            run.summary["final"] = 0.5
            Path(run.dir, "model.txt").write_text("weights")
            run.log_artifact(str(Path(run.dir, "model.txt")), "model")
        for name, step, code in ("a", 0, 0), ("b", 5, 3), ("c", 0, 0):
            run = wandb.init(id="again", name="again", **(labels | {"dir": folder / name}))
            run.log({"loss": step}, step=step)
            run.finish(code)
    return folder


def test_a_run_comes_with_every_point_and_its_media(written, tmp_path, caplog):
    arguments = "import", "wandb", written / "wandb", "--artifacts", "--into", tmp_path
    invoke(*arguments)
    assert invoke(*arguments).stdout == f"{tmp_path}/first-try: already there\n"
    record = tracker.load(folder := tmp_path / "first-try")
    points = curves(folder)
    assert math.isnan(points.pop("nan")[0][1])
    assert points == {
        "loss": LOSSES,
        "valid/score": [(400, 3)],
        "odd": [(400, -math.inf)],
        "summary/final": [(401, 0.5)],
    }
    assert record.config | {"api_key": 0} == {
        "lr": 0.1,
        "net": {"depth": 2},
        "api_key": 0,
        "later": True,
    }
    assert b"sesame" not in all_bytes(folder)
    assert (record.status, record.notes, summarise(folder).goal.mode) == (
        "finished",
        ["why"],
        "max",
    )
    assert {"base": "", "wandb.id": "one", "wandb.project": "p"}.items() <= record.tags.items()
    images = {each.name: each.width for each in of_type(folder, "image")}
    assert images == {"one": 5, "two/0": 5, "two/1": 5}
    assert [len(each.text) for each in of_type(folder, "text")] == [70_000]
    assert (of_type(folder, "table")[0].rows, of_type(folder, "histogram")[0].counts) == (1, [1, 1])
    invoke("get", folder, "model.txt", "-o", tmp_path / "got")
    assert (tmp_path / "got").read_text() == "weights"
    assert "left out 'list', 'artifact model'" in caplog.text


def test_attempts_are_one_run_unless_the_steps_begin_again(written, tmp_path):
    invoke("import", "wandb", *(written / name for name in "abc"), "--into", tmp_path)
    assert [(tracker.load(run).status, curves(run)) for run in sorted(tmp_path.iterdir())] == [
        ("failed", {"loss": [(0, 0), (5, 5)]}),
        ("finished", {"loss": [(0, 0)]}),
    ]


def test_a_cut_file_gives_a_prefix_and_damage_loses_only_its_block(written, tmp_path, caplog):
    (whole,) = (written / "wandb").glob("offline-run-*/*.wandb")
    data, copy = whole.read_bytes(), tmp_path / "wandb/run-1-one/run-one.wandb"
    copy.parent.mkdir(parents=True)

    def losses(contents):
        copy.write_bytes(contents)
        shutil.rmtree(tmp_path / "runs", ignore_errors=True)
        invoke("import", "wandb", tmp_path / "wandb", "--into", tmp_path / "runs")
        return curves(tmp_path / "runs/first-try")["loss"]

    for size in [2**15, 2**15 + 3, *random.Random(0).sample(range(5000, 2**16), 4)]:
        assert (found := losses(data[:size])) == LOSSES[: len(found)]
        assert summarise(tmp_path / "runs/first-try").status == "killed"
    assert "is cut short at byte" in caplog.text
    found = losses(data[:20_000] + b"?" * 4 + data[20_004:])
    assert set(found) < set(LOSSES)
    assert (found[0], found[-1]) == (LOSSES[0], LOSSES[-1])
    assert "is damaged at byte" in caplog.text

    for name, contents in {"empty": b"", "other": b"text", "begun": data[:20]}.items():
        (tmp_path / f"wandb/{name}.wandb").write_bytes(contents)
    result = invoke("import", "wandb", tmp_path / "wandb", "--into", tmp_path / "more", code=1)
    assert all(cause in result.stderr for cause in ("is empty", "is not a .wandb", "ends or is"))
    assert result.stdout.endswith("first-try: imported\n")
