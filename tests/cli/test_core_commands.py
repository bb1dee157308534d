import json
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

import tracker
from support import tensorboard
from support.handmade import HandmadeRun
from support.jobs import train
from support.processes import python
from tracker._cli import main
from tracker.events import SinkInfo


@pytest.fixture
def cli(monkeypatch, capsys):
    """The command's real entry point, in this process."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["tracker", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(returncode=ended.value.code, stdout=stdout, stderr=stderr)

    return call


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    def picture(run, where):
        if where == "after":
            run.log_image("done", torch.ones(2, 2))

    run_dir = tmp_path_factory.mktemp("cli") / "run"
    train(run_dir, plugins=["checkpoint", "stats"], during=picture)
    return run_dir


@pytest.fixture
def copy(original, run_dir):
    return shutil.copytree(original, run_dir)


def test_replay_is_safe_to_repeat_and_equals_live(cli, copy):
    live = (copy / "Stats").read_text()
    (copy / "Stats").unlink()
    for _ in range(2):
        assert cli("replay", copy, "--to", "stats", "--to", "tensorboard").returncode == 0
        assert (copy / "Stats").read_text() == live
        assert tensorboard.scalars(copy) == tensorboard.logged_scalars(copy)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("replay RUN --to nowhere", "choose from: alerts"),
        ("replay RUN --to console", "is a callback"),
        ("replay RUN --to stats -o stats.colour=red", "no option 'colour'"),
        ("replay RUN --to stats -o mlflow.uri=x", "not being fed"),
        ("replay RUN --to stats -o uri", "NAME.OPTION=VALUE"),
        ("replay RUN", "Missing option '--to'"),
        ("replay nothing --to stats", "is not a folder"),
        ("sync nothing -o stats.a=1", "is not a folder"),
        ("sync RUN -o mlflow.uri=x", "not being fed"),
        ("check .", "is not a run"),
        ("rewind RUN --to 3", "it has step"),
        ("rewind nothing --to 3", "is not a run"),
        ("fork RUN RUN", "in use"),
        ("plugins nothing", "choose from"),
        ("reply", "did you mean 'replay'"),
    ],
)
def test_an_error_is_one_line(cli, original, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    done = cli(*[original if word == "RUN" else word for word in arguments.split()])
    (line,) = done.stderr.splitlines()
    assert done.returncode != 0
    assert message in line
    assert not list(tmp_path.iterdir())


def test_one_bad_run_does_not_stop_the_others(cli, copy, tmp_path):
    done = cli("replay", tmp_path / "nothing", copy, "--to", "tensorboard")
    assert (done.returncode, (copy / "tensorboard").is_dir()) == (1, True)


def test_one_bad_sink_does_not_stop_the_others(cli, copy):
    (copy / "Stats").unlink()
    (copy / "tensorboard").write_text("in the way")
    done = cli("replay", copy, "--to", "tensorboard", "--to", "stats", "--timeout", 0)
    assert (done.returncode, (copy / "Stats").is_file()) == (1, True)
    assert "tensorboard" in done.stderr


def test_a_folder_of_runs_or_a_listed_name_will_do(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, sink in ("a", "stats"), ("b", "plots"):
        HandmadeRun(tmp_path / "runs" / name, sinks=[SinkInfo(name=sink)]).log([1], loss=0).end()
    done = cli("sync", "runs", "-o", "plots.perplexity=true")  # one run has no use for it
    assert done.stdout == "runs/a -> stats: up to date\nruns/b -> plots: up to date\n"
    assert cli("replay", "runs", "a", "--to", "stats").stdout.count("up to date") == 2
    assert cli("check", "b").stdout.startswith("runs/b\n")


def test_check_reports_each_kind_of_damage_and_each_sink(cli, copy):
    done = cli("check", copy)
    assert (done.returncode, done.stdout.count("whole")) == (0, 3)
    shutil.rmtree(copy / "sinks")
    next((copy / "media").iterdir()).write_bytes(b"x")
    tracker.load(copy).best.path.write_bytes(b"x")
    log = copy / "log" / "0001.jsonl"
    log.write_bytes(log.read_bytes().replace(b'"step":3,', b'"step":?,'))
    done = cli("check", copy)
    assert (done.returncode, done.stdout.count("DAMAGED")) == (1, 3)
    assert "0001.jsonl, line " in done.stdout
    assert "events behind" in done.stdout
    assert cli("sync", copy).returncode == 0
    assert "sink stats: up to date" in cli("check", copy).stdout


@pytest.mark.parametrize("junk", [b"?", b"?" * 40], ids=["shorter", "longer"])
def test_check_tells_an_edited_log_from_a_rewound_one(cli, copy, junk):
    log = copy / "log" / "0001.jsonl"
    log.write_bytes(log.read_bytes().replace(b'"step":3,', junk))
    found = cli("check", copy).stdout
    assert "sink stats: the log was cut or edited" in found
    assert "abandoned" not in found
    assert cli("sync", copy).returncode == 0
    assert "sink stats: up to date" in cli("check", copy).stdout


def test_check_names_a_sink_that_a_rewind_left_ahead(cli, run_dir):
    made = HandmadeRun(run_dir, sinks=[SinkInfo(name="stats")]).log([1, 2], loss=0).end()
    cli("sync", run_dir)
    made.start(from_step=1)
    assert "sink stats: holds events that were abandoned" in cli("check", run_dir).stdout


@pytest.mark.parametrize("junk", [b"junk\n", b"junk", b"\0" * 99, b'{"loss": 1}\n'])
def test_a_log_of_nothing_but_damage_is_no_run(cli, tmp_path, monkeypatch, junk):
    monkeypatch.chdir(tmp_path)
    HandmadeRun(tmp_path / "runs" / "good").log([1], loss=0).end()
    (log := tmp_path / "runs/dead/log/0001.jsonl").parent.mkdir(parents=True)
    log.write_bytes(junk)
    for command in "ls", "compare", "show", "watch":
        done = cli(command, "runs")
        assert (done.returncode, "good" in done.stdout, "dead" in done.stdout) == (0, True, False)
        assert "dead is left out" in done.stderr
    for command in "ls", "show", "watch", "export", "report", "check", "sync", "replay --to stats":
        done = cli(*command.split(), "dead")
        assert (done.returncode, "holds no valid event" in done.stderr) == (1, True), command


@pytest.mark.parametrize("begun", [b"", b'{"type":"hea', b'{"type":"header","format":1}\n'])
def test_a_run_that_has_written_nothing_yet_is_not_damaged(cli, run_dir, begun):
    (run_dir / "log").mkdir(parents=True)
    (run_dir / "log" / "0001.jsonl").write_bytes(begun)
    for command in "ls", "show", "export", "check":
        done = cli(command, run_dir)
        assert (done.returncode, done.stderr) == (0, "")


def test_sync_takes_no_address_from_the_folder(cli, copy):
    log = copy / "log" / "0001.jsonl"
    header, start, rest = log.read_bytes().split(b"\n", 2)
    planted = {"name": "mlflow", "options": {"uri": "http://127.0.0.1:9"}, "destination": "there"}
    start = json.dumps(json.loads(start) | {"sinks": [planted]}).encode()
    log.write_bytes(b"\n".join([header, start, rest]))
    assert "never taken from a run folder" in cli("sync", copy).stderr


def test_plugins_lists_kinds_and_options(cli):
    listing = cli("plugins").stdout
    assert "checkpoint (callback, on by default" in listing
    assert "mlflow (sink" in listing
    assert "patience = 5" in listing


def test_help_imports_only_click():
    code = """
import sys, tracker._cli
tracker._cli.cli.main(["--help"], standalone_mode=False)
print("heavy:", {"pydantic", "numpy", "torch", "rich"} & set(sys.modules))
"""
    assert "heavy: set()" in python(code).stdout
