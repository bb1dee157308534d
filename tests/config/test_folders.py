"""Folders of medical images: their values, their split, and what a run notices about them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from tracker._cli import cli
from tracker.errors import ResumeError, UsageError
from tracker.training._config import _data, load

CONFIG = """
data: {path: p, size: 4}
model: linear
recipe: {epochs: 1, step: halting:step}
plugins: [checkpoint]
"""
HALTING = """
import os, torch

def step(model, batch):
    if os.path.exists("halt"):
        raise RuntimeError("halted")
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
"""


def save(path, values=((0,),), dtype="u1", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.array(values, dtype)).save(path, **options)


def fill(root="p", count=10):
    for name in "ab":
        for index in range(count):
            save(f"{root}/{name}/{index}.png")
    Path("c.yaml").write_text(CONFIG)
    Path("halting.py").write_text(HALTING)


def folder(**options):
    return _data.folder(path=Path("p"), size=2, **options)


def train(*arguments):
    return CliRunner().invoke(cli, ["train", *arguments], catch_exceptions=False).output


def test_changed_data_is_resumed_only_when_asked():
    fill()
    Path("halt").touch()
    with pytest.raises(RuntimeError, match="halted"):
        load("c.yaml").train()
    with pytest.raises(RuntimeError, match="halted"):  # and not refused
        load("runs/c/config.yaml").train()
    Path("halt").unlink()
    Path("p/a/0.png").rename("p/a/new.png")
    for config in ("c.yaml", "runs/c/config.yaml"):
        with pytest.raises(ResumeError, match=r"the data or .*data_found.*--resume"):
            train(config)
    changed, found = train("c.yaml", "--resume").splitlines()[:2]
    assert changed.startswith("Changed data_found:") and found == "16 train, 4 valid, 2 classes"


def test_a_fingerprint_follows_the_data_and_not_its_place():
    fill()
    shutil.copytree("p", "elsewhere")
    moved, here = _data.folder(path=Path("elsewhere").absolute()), folder()
    assert moved.fingerprint == here.fingerprint
    assert [Path(p).name for p in moved.valid.paths] == [Path(p).name for p in here.valid.paths]
    seen = []
    for name, x in [("a.npz", [1, 2]), ("b.npz", [1, 2]), ("a.npz", [1, 3])]:
        np.savez(name, x=x, y=[0, 1])
        seen.append(_data.npz(path=Path(name), valid=0).fingerprint)
    assert seen[0] == seen[1] != seen[2]


def test_a_new_image_moves_at_most_one_other():
    fill(count=30)
    for index in range(15):
        before = set(folder(check=False).valid.paths)
        save(new := f"p/a/0 new {index}.png")
        assert len((set(folder(check=False).valid.paths) ^ before) - {new}) <= 1


def test_patients_stay_on_one_side():
    for name, patients in [("a", range(10)), ("b", range(5, 15))]:
        for patient in patients:
            for index in range(3):
                save(f"p/{name}/{patient}/series/{index}.png")
    for seed in range(10):
        data = folder(test=0.2, seed=seed, check=False)
        sides = [{Path(path).parts[2] for path in split.paths} for split in data[:3]]
        assert sum(map(len, sides)) == 15 and not data.warnings
        assert all(set(split.targets) == {0, 1} for split in data[:3])
    for index in range(5):
        save(f"p/c/only/{index}.png")
    assert "too few subfolders of c " in folder().warnings[0]
    assert not folder(valid=0).warnings


def test_linked_patients_are_read_and_a_link_in_a_circle_is_not():
    save("p/a/0.png"), save("p/b/0.png"), save("archive/7/0.png")
    Path("p/a/7").symlink_to("../../archive/7")
    Path("archive/7/back").symlink_to("../../p/a")
    assert folder(valid=0).train.paths == ["p/a/0.png", "p/a/7/0.png", "p/b/0.png"]


def test_range_scales_deep_images_alone():
    save("p/a/ct.tif", [[-1000, 0], [500, 3000]], "f4"), save("p/b/0.png", [[51]])
    with pytest.raises(UsageError, match=r"ct\.tif \(its values run from -1000 to 3000.*set range"):
        folder(valid=0)
    data = folder(valid=0, range=(-1000, 1000))
    assert data.train[0][0][0].tolist() == [[0, 0.5], [0.75, 1]] and not data.warnings
    assert data.train[1][0].mean() == pytest.approx(0.2)
    assert "most values are outside" in folder(valid=0, range=(-160, 240)).warnings[0]
    with pytest.raises(UsageError, match="mostly outside 4000 to 5000"):
        folder(valid=0, range=(4000, 5000))
    with pytest.raises(UsageError, match="a low number and then a higher"):
        folder(range=(1, 1))


def test_a_nan_pixel_is_named():
    save("p/a/hole.tif", [[0, np.nan], [0, 0]], "f4"), save("p/b/0.png")
    with pytest.raises(UsageError, match=r"hole\.tif \(it has NaN"):
        folder(valid=0)
    with pytest.raises(UsageError, match=r"hole\.tif \(it has NaN"):
        folder(valid=0, check=False).train[0]


def test_each_doubt_is_told_once(caplog):
    for name in "ab":
        save(f"p/{name}/12.png", [[4095]], "u2")
        save(f"p/{name}/stack.tif", save_all=True, append_images=[Image.new("L", (1, 1))])
        Path(f"p/{name}/1.DCM").touch(), Path(f"p/{name}/notes.txt").touch()
    Path("p/a/head.nii.gz").touch()
    fill(count=3)
    output = train("c.yaml", "--check")
    assert "8 train, 2 valid, 2 classes; left out 2 .dcm, 1 .nii.gz\n" in output
    for doubt in ("convert to PNG", "only the first page", "nearly black"):
        assert caplog.text.count(doubt) == 1
    caplog.clear()
    train("c.yaml", "--check", "data.range=[0,4095]")
    assert "nearly black" not in caplog.text


def test_clients_inherit_the_image_options_and_must_agree_in_shape():
    fill(), fill("north", 2)
    settings = ["federated={rounds: 1, clients: {north: ./north}}", "data.classes=[a, b]"]
    settings += ["data.grayscale=true", "data.range=[0, 9]"]
    assert load("c.yaml", settings).data("north").train[0][0].shape == (1, 4, 4)
    with pytest.raises(UsageError, match=r"north have the shape \(3, 4, 4\).* data \(1, 4, 4\)"):
        load("c.yaml", [*settings, "federated.clients.north.grayscale=false"]).check()
    load("c.yaml", settings).train()
    load("runs/c/config.yaml").train(rewind_to=1)  # refused if the config read back differently


def test_transfer_takes_a_bare_source():
    fill(count=1)
    transfer = load("c.yaml", ["recipe.transfer=runs/x", "recipe.transfer.nth=2"]).recipe.transfer
    assert (transfer.source, transfer.nth) == (Path("runs/x"), 2)
