"""``tracker import csv``, on tables as people and spreadsheets save them."""

import math

import pytest

import tracker
from support.commands import invoke
from support.trainers import curves

CLEAN = "loss,step,val_acc\n1.5,0,\n0.25,1,0.75\nnan,1000,\n"
POINTS = {"loss": [(0, 1.5), (1, 0.25), (1000, math.nan)], "val_acc": [(1, 0.75)]}


@pytest.fixture
def bring(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def bring(text, *options, code=0):
        (tmp_path / "a.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return invoke("import", "csv", "a.csv", *options, code=code)

    return bring


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " ; ").replace(".", ","),
        CLEAN.upper(),
        "Results, step by step\nstep\n\n" + CLEAN.replace("\n", "\n,,\n\n"),
        CLEAN.replace(",\n", "\n"),
        CLEAN.replace(",\n", ",N/A\n").replace(",1,", ', "1.0",'),
        "step,loss,val_acc,\n1000,nan,,\nstep,loss,val_acc,\n0,1.5,,\n1,.25,7.5E-1,\n",
    ],
)
def test_however_it_was_saved_the_points_are_the_same(bring, text, caplog):
    bring(text)
    assert repr(curves("runs/a")) == repr(POINTS)
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch,loss\n1,2\n", "with --step-column"),
        ("step,loss\n1,2\nmean,2\n", "line 3: the step is 'mean'"),
        ("step;loss\n1.000;2\n", "line 2: the step is '1.000'"),
        ("step;loss\n1;1,234\n", "line 2: 'loss' is '1,234'"),
        ("step;loss\n1;0,5\n2;1.234\n", "line 3: 'loss' is '1.234'"),
        ("step,loss\n1,2\n2,50%\n", "line 3: 'loss' is '50%'"),
        ("step,loss\n1,0,5\n", "line 2: more cells"),
        ("step,loss,loss\n1,2,3\n", "two columns called 'loss'"),
        ("step,loss\n", "no numbers"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_is_unclear_is_named_and_not_imported(bring, tmp_path, text, message):
    assert message in bring(text, code=1).stderr
    assert not list(tmp_path.glob("runs/*"))


def test_options_settle_it_and_what_is_left_out_is_named(bring, caplog):
    text = ";Epoch;Loss;Split\n0;1;1,234;train\n1;2;5;train\n2;3;1,2"
    bring(text, "--step-column", "Epoch", "--decimal-comma")
    assert curves("runs/a") == {"Loss": [(1, 1.234), (2, 5)]}
    assert "left out 'column 1', 'Split'" in caplog.text
    assert "line 4, which was cut short" in caplog.text


def test_a_bad_file_stops_no_other_and_settings_build_no_object(tmp_path):
    settings = {
        "0": "a: !!python/tuple [1, 2]\nb: !!python/name:torch.relu ''\n"
        f"c: !!python/object/apply:os.mkdir ['{tmp_path}/made']\napi_key: sesame-open-1\n",
        "1": "a: [",
    }
    for version, text in settings.items():
        (folder := tmp_path / "logs" / version).mkdir(parents=True)
        (folder / "metrics.csv").write_text(CLEAN)
        (folder / "predictions.csv").write_text("id,label\n")
        (folder / "hparams.yaml").write_text(text)
    arguments = "import", "csv", tmp_path / "nowhere.csv", tmp_path / "logs", "--into", tmp_path
    errors = invoke(*arguments, code=1).stderr.splitlines()
    assert ["No such file" in errors[0], "not valid YAML" in errors[1], len(errors)] == [1, 1, 2]
    config = tracker.load(tmp_path / "logs-0").config
    assert "sesame" not in config.pop("api_key")
    assert config == {"a": [1, 2], "b": "torch.relu", "c": [f"{tmp_path}/made"]}
    assert not (tmp_path / "made").exists()
    assert "logs-0: already there" in invoke(*arguments, code=1).stdout
