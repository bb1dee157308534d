"""``ls``, ``show``, ``compare``, ``export``, ``completion`` and the DataFrames."""

import csv
import io
import math
import os
import subprocess
import sys

import pandas as pd
import pytest
from click.shell_completion import BashComplete

import tracker
from support.commands import invoke, strict
from support.handmade import EPOCH, HandmadeRun
from tracker._cli import cli
from tracker.errors import TrackerError
from tracker.events import Alert, Config, Goal, Metrics, Note, SystemSample, Tags

HOSTILE = "[red]<script>\x1b[2J\x9b\u202e"


def listed(*arguments):
    return " ".join(run["run"] for run in strict(invoke("ls", "--json", *arguments).stdout))


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sweep = {
        "r2": ({"lr": 0.01, "model": {"name": "ResNet"}, "amp": True}, [0.9, 0.2, 0.4], "finished"),
        "r10": ({"lr": 0.001, "model": {"name": "vit"}, "amp": False}, [0.8, 0.5, 0.3], "finished"),
        "r1": ({"lr": 1, "model": {"name": "vit"}}, [math.nan, math.nan], "failed"),
    }
    for order, (name, (config, losses, status)) in enumerate(sweep.items()):
        made = HandmadeRun(tmp_path / "runs" / name)
        made.add(Config(values=config | {"shared": 7}), Tags(tags={"data": str(order), name: ""}))
        made.add(*(Metrics(step=s, values={"valid/loss": v}) for s, v in enumerate(losses, 1)))
        made.end(status)
    return tmp_path / "runs"


def test_ls_shows_what_differs(runs):
    header, *rows = (line.split() for line in invoke("ls", "-s", "best").stdout.splitlines())
    assert " ".join(header) == "run status step best valid/loss started time lr amp model.name tags"
    assert [row[:4] + row[6:10] for row in rows] == [
        ["r2", "finished", "3", "0.2", "0:06", "0.01", "true", "ResNet"],
        ["r10", "finished", "3", "0.3", "0:06", "0.001", "false", "vit"],
        ["r1", "failed", "2", "-", "0:05", "1", "-", "vit"],
    ]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["-w", "lr=1e-3"], "r10"),
        (["-w", " config.lr >= 0.01 "], "r1 r2"),
        (["-w", "lr<1", "-w", "model.name==vit"], "r10"),
        (["-w", "model.name~resnet"], "r2"),
        (["-w", "model.name='vit'"], "r1 r10"),
        (["-w", "amp=True"], "r2"),
        (["-w", "amp=1"], ""),
        (["-w", "amp!=true"], "r1 r10"),
        (["-w", "best<0.25"], "r2"),
        (["-w", "valid/loss<0.35"], "r10"),
        (["-w", "valid/loss=nan"], "r1"),
        (["-w", "max.valid/loss>0.85"], "r2"),
        (["-w", "data>0"], "r1 r10"),
        (["-w", "started>2024-01-01"], ""),
        (["-w", "started<2024-01-01"], "r1 r10 r2"),
        (["--tag", "r2"], "r2"),
        (["--tag", "data=1"], "r10"),
        (["--status", "FAILED", "--status", "killed"], "r1"),
        (["-s", "run"], "r1 r2 r10"),
        (["-s", "-lr"], "r1 r2 r10"),
        (["-s", "-best"], "r10 r2 r1"),
        (["-s", "-model.name", "-s", "lr"], "r10 r1 r2"),
        (["-s", "best", "-n", "1"], "r2"),
        (["-w", "time<6"], "r1"),
    ],
)
def test_ls_filters_and_sorts(runs, arguments, expected):
    assert listed(*arguments) == expected


def test_an_odd_run_and_long_tags_do_not_crowd_the_listing(tmp_path):
    for index in range(4):
        config = {"width": index, "dir": f"out/{index}"}
        HandmadeRun(tmp_path / f"r{index}").add(Config(values=config)).end()
    odd = Config(values=dict.fromkeys("abcdefghij", 1))
    HandmadeRun(tmp_path / "odd").add(odd, Tags(tags={"from": "x" * 300})).end()
    lines = invoke("ls", tmp_path).stdout.splitlines()
    assert lines[0].split()[-3:] == ["time", "width", "tags"]
    assert max(map(len, lines)) < 100
    assert "x" * 300 in invoke("ls", tmp_path, "-c", "from").stdout


@pytest.mark.parametrize("name", ["val_loss", "val/loss", "eval_loss", "eval/loss"])
def test_other_trainers_validation_losses_rank_runs(tmp_path, name):
    for run, train, valid in ("a", 1, 9), ("b", 2, 3):
        HandmadeRun(tmp_path / run).add(Metrics(values={"loss": train, name: valid})).end()
    assert listed(tmp_path, "-s", "best", "-w", f"goal={name}") == "b a"


@pytest.mark.parametrize("parent", ["runs", "runs/sweep"])
def test_a_listed_name_stands_for_its_run(tmp_path, monkeypatch, parent):
    monkeypatch.chdir(tmp_path)
    HandmadeRun(tmp_path / parent / "nan").log([1], inner=0).end()
    assert listed() == listed("nan") == "nan"
    for command in "show", "compare", "watch", "export":
        assert "inner" in invoke(command, "nan").stdout
    assert "1 run" in invoke("report", "nan").stdout
    HandmadeRun(tmp_path / "nan").log([1], outer=0).end()
    assert "outer" in invoke("show", "nan").stdout


def test_a_linked_log_is_named_and_hides_no_runs(runs):
    (runs / "log").symlink_to(runs / "r1" / "log")
    assert listed() == "r1 r10 r2"
    assert "log is a link" in invoke("ls").stderr


def test_what_lies_beside_the_runs_may_be_given_with_them(runs):
    (runs / "mlflow.db").touch()
    (runs / "mlflow-artifacts").mkdir()
    everything = sorted(runs.iterdir())
    for command in "ls", "compare":
        result = invoke(command, *everything)
        assert {"r1", "r2", "r10"} <= set(result.stdout.split())
        assert result.stderr.count("is not a run") == 2
    assert "3 runs" in invoke("report", *everything).stdout
    assert len(invoke("export", *everything, code=1).stdout.splitlines()) == 1 + 8
    assert len(tracker.load_runs(runs.iterdir())) == 3


def test_the_draft_of_an_import_or_fork_is_no_run(runs):
    HandmadeRun(runs / ".r3.77.partial")
    assert listed() == "r1 r10 r2"


def test_the_output_may_be_under_the_home_folder(runs, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    invoke("export", "r2", "--output=~/p.csv")
    assert (tmp_path / "home/p.csv").is_file()


def test_the_outputs_name_chooses_the_format(runs, tmp_path):
    for name in "p.json", "p.NDJSON", "p.jsonl":
        invoke("export", "r2", "-o", name)
        assert [strict(line)["step"] for line in (tmp_path / name).read_text().split()] == [1, 2, 3]
    assert "give --format" in invoke("export", "r2", "-o", "p.tsv", code=2).stderr
    assert not (tmp_path / "p.tsv").exists()
    for arguments in ["p.tsv", "--format", "csv"], ["plain"]:
        invoke("export", "r2", "-o", *arguments)
        assert (tmp_path / arguments[0]).read_text().startswith("run,name,")


def test_a_run_that_was_never_validated_does_not_rank_first(runs):
    HandmadeRun(runs / "early").log([0], loss=0.01).end("failed")
    assert listed("-s", "best") == "r2 r10 early r1"
    assert listed("-s", "-best") == "r10 r2 early r1"


def test_the_best_of_a_rising_goal_comes_first(tmp_path):
    for name, base in ("a", 1), ("b", 5):
        HandmadeRun(tmp_path / name).add(Goal(name="acc", mode="max")).log([0], acc=base)
    assert listed(tmp_path, "-s", "best") == "b a"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ls", "-w", "lr"], "is not a condition"),
        (["ls", "-w", "lr=<1"], "is not a condition"),
        (["ls", "-w", "lr<small"], "lr is a number"),
        (["ls", "-w", "started>yesterday"], "is not a time"),
        (["ls", "-s", "LR"], "did you mean 'lr'"),
        (["ls", "nowhere"], "nowhere is not a folder"),
        (["show", "runs/r1/log"], "is not a run and holds none"),
        (["show", "runs/r1", "-m", "valid/los"], "did you mean 'valid/loss'"),
        (["export", "runs", "-m", "acc*"], "no metric matches"),
        (["export", "runs", "-m", "system/*"], "no metric matches"),
        (["export", "runs", "-o", "runs/r1/log/0001.jsonl/p.csv"], "cannot write .*--output"),
        (["watch", "runs/r1", "-m", "valid/loss", "-m", "acc"], "no metric matches 'acc'"),
    ],
)
def test_bad_arguments_name_the_cure(runs, arguments, message):
    with pytest.raises(TrackerError, match=message):
        invoke(*arguments)


def test_an_empty_folder_is_no_error(tmp_path):
    assert "No runs under" in invoke("ls", tmp_path).stderr
    assert listed(tmp_path, "-w", "lr=1") == ""


def test_compare_gives_best_and_last_and_only_the_keys_that_differ(runs):
    text = invoke("compare", runs / "r2", runs / "r10").stdout
    lines = [" ".join(line.split()) for line in text.splitlines()]
    expected = ["best valid/loss 0.2 at 2 0.3 at 3", "lr 0.01 0.001", "last valid/loss 0.4 0.3"]
    assert set(expected) <= set(lines)
    assert "shared" not in text
    data = strict(invoke("compare", runs, "--json").stdout)
    assert data["differing"] == ["amp", "lr", "model.name"]
    assert data["runs"][0]["config"] == {"lr": 1, "model.name": "vit"}
    assert data["runs"][0]["metrics"]["valid/loss"]["last"] == "NaN"


def test_compare_shows_how_values_that_look_alike_differ(tmp_path):
    for name, config in {"a": {"lr": 0.1, "on": "-"}, "b": {"lr": "0.1"}}.items():
        HandmadeRun(tmp_path / name).add(Config(values=config))
    lines = [line.split() for line in invoke("compare", tmp_path).stdout.splitlines()]
    assert lines[-2:] == [["lr", "0.1", '"0.1"'], ["on", '"-"', "-"]]


def test_show_keeps_the_lines_of_a_note(run_dir):
    HandmadeRun(run_dir).add(Note(text="first\r\nsecond"))
    assert invoke("show", run_dir).stdout.endswith("notes\nfirst\nsecond\n")


def test_show(runs):
    text = invoke("show", runs / "r2", "-m", "valid/*").stdout
    assert "valid/loss 0.2 at step 2" in text
    assert "model.name  ResNet" in text
    assert "0.9│" in text
    data = strict(invoke("show", runs / "r2", "--json").stdout)
    assert (data["status"], data["best"]["value"], data["config"]["shared"]) == ("finished", 0.2, 7)


def test_damaged_runs_are_named_and_the_others_shown(runs, caplog):
    (runs / "r1" / "log" / "0001.jsonl").write_text('{"type":"header","format":99}\n')
    log = runs / "r2" / "log" / "0001.jsonl"
    log.write_text(log.read_text().replace("0.9", "#"))
    for command in "ls", "compare":
        result = invoke(command, runs)
        assert "r1 is left out" in result.stderr
        assert "upgrade" in result.stderr
        assert f"{log}, line 5" in result.stderr
        assert {"r1", "r2", "r10"} & set(result.stdout.split()) == {"r2", "r10"}
    result = invoke("export", runs, "nowhere", code=1)
    assert [line.split(",")[0] for line in result.stdout.split()[1:]] == ["r10"] * 3 + ["r2"] * 2
    assert "upgrade" in result.stderr
    assert "nowhere" in result.stderr
    caplog.clear()
    assert list(tracker.load_runs(runs).index) == ["r10", "r2"]
    assert len(tracker.load_metrics(runs)) == 5
    assert caplog.text.count("upgrade") == 2


@pytest.mark.parametrize("as_json", [[], ["--json"]])
@pytest.mark.parametrize("command", [["ls"], ["compare"], ["show", "-m", "*"], ["watch"]])
def test_users_text_stays_text(tmp_path, command, as_json):
    for name in "a", "b":
        made = HandmadeRun(tmp_path / (name + HOSTILE))
        made.add(Config(values={HOSTILE: name + HOSTILE}), Tags(tags={HOSTILE: HOSTILE}))
        made.add(
            Note(text=HOSTILE), Alert(kind="x", message=HOSTILE), Goal(name=HOSTILE, mode="min")
        )
        made.log([1, 2], **{HOSTILE: 0}).end("failed", reason=HOSTILE)
    result = invoke(*command, tmp_path, *as_json)
    assert not set("\x1b\x9b\u202e") & set(result.output)
    if as_json:
        assert repr(HOSTILE) in repr(strict(result.stdout))
    else:
        assert result.stdout.count(r"[red]<script>\x1b[2J\x9b\u202e") >= 3


def test_a_folder_name_that_is_not_text_and_a_screen_that_is_only_ascii(tmp_path):
    try:
        HandmadeRun(tmp_path / os.fsdecode(b"caf\xe9")).log([1, 2], é=0).end()
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    for command in "ls", "show", "compare", "watch":
        assert "caf\\udce9" in repr(invoke(command, tmp_path).stdout).replace("\\\\", "\\")
        assert strict(invoke(command, tmp_path, "--json").stdout)
    command = [sys.executable, "-m", "tracker", "show", tmp_path, "-m", "*"]
    text = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}).decode()
    assert "\\xe9" in text
    assert "|**" in text


def test_export_formats_hold_the_same_rows(run_dir, tmp_path):
    names = ["=1+1", 'a,"b"\nc', "\x1b[2J"]
    made = HandmadeRun(run_dir).add(Metrics(step=1, values=dict.fromkeys(names, 0.1)))
    made.add(Metrics(step=9, values={"gone": 1})).start(from_step=1)
    made.add(Metrics(step=2, values=dict(zip(names, [math.nan, -math.inf, 1e-9], strict=True))))
    times = [EPOCH + 1] * 3 + [EPOCH + 4] * 3
    columns = [run_dir.name] * 6, names * 2, [1, 1, 1, 2, 2, 2], times
    expected = list(zip(*columns, [0.1, 0.1, 0.1, math.nan, -math.inf, 1e-9], strict=True))

    def normal(rows):
        return repr([(r, n, int(s), float(t), float(v)) for r, n, s, t, v in rows])

    header, *rows = csv.reader(io.StringIO(invoke("export", run_dir, "--format", "csv").stdout))
    assert header == ["run", "name", "step", "time", "value"]
    assert [row[1] for row in rows[:3]] == ["'=1+1", names[1], "\\x1b[2J"]
    restored = ([row[0], name, *row[2:]] for row, name in zip(rows, names * 2, strict=True))
    assert normal(restored) == normal(expected)

    lines = invoke("export", run_dir, "--format", "jsonl").stdout.splitlines()
    assert normal([strict(line)[key] for key in header] for line in lines) == normal(expected)

    invoke("export", run_dir, "-o", tmp_path / "points.parquet")
    piped = io.BytesIO(invoke("export", run_dir, "--format", "parquet").stdout_bytes)
    files = map(pd.read_parquet, [tmp_path / "points.parquet", piped])
    for frame in (*files, tracker.load_metrics(run_dir)):
        assert list(frame) == header
        assert normal(frame.itertuples(index=False)) == normal(expected)

    assert len(invoke("export", run_dir, "-m", "=*").stdout.splitlines()) == 3


@pytest.mark.parametrize("command", ["export", "ls"])
def test_a_reader_that_leaves_is_no_failure_of_a_run(run_dir, command):
    HandmadeRun(run_dir).log(range(500), loss=0)
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed:
        arguments = [sys.executable, "-m", "tracker", command, run_dir]
        done = subprocess.run(arguments, stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_system_samples_come_only_when_asked_for(run_dir, monkeypatch):
    made = HandmadeRun(run_dir).add(SystemSample(step=1, values={"cpu/use": 5, "memory": 6}))
    made.log([1], loss=0).add(SystemSample(step=1, values={"cpu/use": 7}))
    monkeypatch.chdir(run_dir)
    loss = (run_dir.name, "loss", 1, EPOCH + 2, 1)
    cpu = [(run_dir.name, "system/cpu/use", 1, EPOCH + t, value) for t, value in [(1, 5), (3, 7)]]
    for names, expected in [([], [loss]), (["*"], [loss]), (["system/cpu/*", "*"], [loss, *cpu])]:
        text = invoke("export", ".", *(f"--metric={name}" for name in names)).stdout
        for frame in pd.read_csv(io.StringIO(text)), tracker.load_metrics(".", names):
            assert list(frame.itertuples(index=False)) == expected
    with pytest.raises(TrackerError, match="did you mean 'system/memory'"):
        tracker.load_metrics(".", "system/memroy")


def test_show_gives_system_samples_and_compare_says_where_they_are(run_dir):
    made = HandmadeRun(run_dir).log([1], loss=0)
    for step, use in enumerate([5, 9, 2, 3]):
        made.add(SystemSample(step=step, values={"memory": 6, "cpu": use}))
    shown = strict(invoke("show", run_dir, "-m", "system/c*", "-m", "*", "--json").stdout)
    assert list(shown["metrics"]) == ["loss", "system/cpu"]
    assert shown["metrics"]["system/cpu"] == {
        "count": 4,
        "last": 3,
        "min": 2,
        "max": 9,
        "last_step": 3,
        "min_step": 2,
        "max_step": 1,
    }
    assert "system/cpu 3 2 9 4" in " ".join(
        invoke("show", run_dir, "-m", "system/*").stdout.split()
    )
    for command in "compare", "watch":
        with pytest.raises(TrackerError, match="only `tracker show`"):
            invoke(command, run_dir, "-m", "system/*")


def test_a_run_shows_no_goal_that_it_has_not_logged(tmp_path):
    HandmadeRun(tmp_path / "a").log([1], other=0).end()
    HandmadeRun(tmp_path / "b").add(Goal(name="score", mode="max")).log([1], loss=0).end()
    HandmadeRun(tmp_path / "c").log([1], loss=0).end()
    goals = [run["goal"] for run in strict(invoke("ls", tmp_path, "--json").stdout)]
    assert goals == [None, None, {"name": "loss", "mode": "min"}]
    rows = invoke("ls", tmp_path, "-c", "goal").stdout.splitlines()[1:]
    assert [row.split()[4] for row in rows] == ["-", "-", "loss"]


def test_runs_as_a_data_frame(runs):
    frame = tracker.load_runs()
    assert frame["config.lr"].to_dict() == {"r1": 1, "r10": 0.001, "r2": 0.01}
    assert frame["best"].idxmin() == "r2"
    row = frame.loc["r2"]
    assert (row["best_step"], row["last.valid/loss"], row["tag.data"]) == (2, 0.4, "0")
    assert row["started"] == pd.Timestamp("2023-11-14 22:13:20Z")
    points = tracker.load_metrics([runs / "r2", runs / "r10"], "valid/*")
    points = points.join(frame["config.lr"], on="run")
    assert points.groupby("config.lr")["value"].max().to_dict() == {0.001: 0.8, 0.01: 0.9}
    with pytest.raises(TrackerError, match="did you mean 'valid/loss'"):
        tracker.load_metrics(runs, ["valid/loss", "valid/los"])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("show r1", "r1 r10"),
        ("compare r2 ", "other r1 r10 r2 runs/"),
        ("ls --sort be", "best best_step"),
        ("ls --column mo", "model.name"),
        ("ls --sort max.v", "max.valid/loss"),
        ("ls --tag d", "data"),
        ("show other --metric ", "score"),
        ("export --metric v", "valid/loss"),
        ("show nowhere --metric ", ""),
        ("replay r1 --to s", "stats"),
        ("plugins st", "stats"),
    ],
)
def test_completion_offers_what_commands_take(runs, line, expected):
    HandmadeRun(runs / "other").log([1], score=0, **{"$(date)": 0})
    HandmadeRun(runs / "r1;date")
    *words, begun = line.split(" ")
    offered = BashComplete(cli, {}, "tracker", "").get_completions(words, begun)
    assert [(item.type, item.value) for item in offered] == [("plain", w) for w in expected.split()]


def test_completion_falls_back_on_folders(runs):
    offered = BashComplete(cli, {}, "tracker", "").get_completions(["show"], "runs/")
    assert [item.type for item in offered] == ["dir"]


def test_bash_completes_commands_choices_and_runs(runs):
    script = """
        eval "$(tracker completion bash)"
        COMP_WORDS=(tracker com); COMP_CWORD=1; _tracker_completion tracker
        COMP_WORDS=(tracker ls --status fa); COMP_CWORD=3; _tracker_completion tracker
        COMP_WORDS=(tracker show r2); COMP_CWORD=2; _tracker_completion tracker
        echo "${COMPREPLY[@]}"
    """
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    output = subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path})
    assert output.split() == [b"compare", b"completion", b"failed", b"r2"]
    assert "#compdef tracker" in invoke("completion", "zsh").stdout
    assert "complete --no-files --command tracker" in invoke("completion", "fish").stdout
