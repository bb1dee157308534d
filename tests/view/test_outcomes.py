"""The terminal says first how a run ended, and why."""

import random
import re
from pathlib import Path

import pytest

import tracker
from support.commands import invoke, strict
from support.handmade import HandmadeRun
from tracker._cli import cli
from tracker._shared import naming
from tracker._view import details
from tracker.events import (
    Config,
    Failure,
    Frame,
    Hang,
    Metrics,
    Output,
    Parent,
    RankState,
    Stack,
)


def failure(message, **fields):
    return Failure(cause="signal", message=message, rank=1, host="n1", launched=0, **fields)


def test_show_leads_with_the_outcome_and_ends_with_the_config(run_dir, monkeypatch):
    made = HandmadeRun(run_dir).add(Config(values={f"key{i}": i for i in range(240)}))
    made.log([1, 2], loss=0).end("failed", reason="ValueError: no data")
    lines = [" ".join(line.split()) for line in invoke("show", run_dir).stdout.splitlines()]
    assert lines[1:3] == ["status failed: ValueError: no data", "best loss 1 at step 1"]
    assert lines[-241:] == ["config", *(f"key{i} {i}" for i in range(240))]
    monkeypatch.setattr(details, "screen_width", lambda: 80)
    assert " 19\nand 220 more keys" in invoke("show", run_dir).stdout


def test_ls_and_show_say_why_each_run_ended(tmp_path):
    HandmadeRun(tmp_path / "died").log([1], loss=0)
    HandmadeRun(tmp_path / "fine").add(failure("rank 1 got SIGKILL")).start().end()
    HandmadeRun(tmp_path / "raised").end("failed", reason="ValueError: " + "x" * 500)
    made = HandmadeRun(tmp_path / "gave up").add(failure("rank 1 got SIGKILL", step=3)).start()
    made.end("failed", reason="lost a peer").add(failure("rank 1 again", step=5, gave_up="twice"))
    reasons = {run["run"]: run["reason"] for run in strict(invoke("ls", tmp_path, "--json").stdout)}
    assert reasons.pop("raised").startswith("ValueError")
    assert reasons == {"died": "the process died", "fine": "", "gave up": "rank 1 again; twice"}
    lines = invoke("ls", tmp_path).stdout.splitlines()
    assert lines[0].endswith("reason")
    assert lines[1].endswith("the process died")
    assert max(map(len, lines)) < 160
    assert "reason" not in invoke("ls", tmp_path, "-w", "run=fine").stdout

    text = invoke("show", made.dir).stdout
    assert "step 3: rank 1 got SIGKILL (restarted)" in text
    assert "step 5: rank 1 again (not restarted: twice)" in text
    failures = strict(invoke("show", made.dir, "--json").stdout)["failures"]
    assert [each["step"] for each in failures] == [3, 5]


def test_show_prints_the_stacks_of_every_hang(run_dir):
    made = HandmadeRun(run_dir)
    assert "No hang" in invoke("show", run_dir, "--stacks").stdout
    for function in "read\x1b", "write":
        stack = Stack(name="MainThread", frames=[Frame(function=function, file="a.py", line=7)])
        ranks = [
            RankState(rank=0, step=4, place="in a step", stacks=[stack], collectives=["reduce 9"]),
            RankState(rank=1, host="n1", pid=5, condition="stopped", problem="no permission"),
        ]
        made.add(Hang(seconds=60, suspects=[1], ranks=ranks))
    text = invoke("show", run_dir, "--stacks").stdout
    assert text.index(r"read\x1b (a.py:7)") < text.index("write (a.py:7)")
    assert text.count("rank 0: step 4, in a step\n  collective: reduce 9") == 2
    assert "rank 1 (process 5 on n1): step 0, stopped, not where the others are" in text
    assert "no stacks: no permission" in text


def test_other_ranks_output_is_marked(run_dir):
    HandmadeRun(run_dir).add(Output(text="a\n"), Output(text="b\nc\n", rank=2)).end()
    assert tracker.load(run_dir).output == "a\n[rank 2] b\n[rank 2] c\n"


@pytest.mark.parametrize("command", ["show", "compare"])
def test_series_over_ranks_come_only_when_asked_for_and_are_no_goal(run_dir, command):
    values = {"loss": 2, "ranks/val_loss/min": 1}
    HandmadeRun(run_dir).add(Metrics(step=1, values=values)).end()
    assert "ranks/" not in invoke(command, run_dir).stdout
    assert "ranks/val_loss/min" in invoke(command, run_dir, "-m", "ranks/*").stdout
    assert strict(invoke("ls", run_dir, "--json").stdout)[0]["goal"]["name"] == "loss"


def test_a_new_fork_and_a_rewound_run_do_not_read_as_killed(tmp_path):
    parent = Parent(run_id="1", name="trunk", step=4)
    HandmadeRun(tmp_path / "a", step=4, parent=parent).end("killed", reason="forked at step 4")
    HandmadeRun(tmp_path / "b").end().start(step=2).end("killed", reason="rewound to step 2")
    text = invoke("ls", tmp_path, "-c", "parent").stdout
    assert [(words[1], words[4]) for words in map(str.split, text.splitlines()[1:])] == [
        ("forked", "trunk"),
        ("rewound", "-"),
    ]
    assert "killed" not in invoke("show", tmp_path / "a").stdout
    assert not invoke("ls", tmp_path, "--status", "killed").stdout


def test_help_lists_every_command_once_under_a_task():
    text = invoke("--help").stdout
    names = re.findall(r"^  ([a-z]+) ", text.partition("\nTrain:")[2], re.MULTILINE)
    assert sorted(names) == cli.list_commands(None)
    assert re.search(r"Look at runs:\n  ls .*Other commands:\n  completion", text, re.DOTALL)


def test_a_new_name_can_be_said_is_free_and_leaves_the_generators_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = random.getstate()
    assert re.fullmatch(r"[a-z]+-[a-z]+-[0-9]{3}", naming.new_name())
    assert random.getstate() == before
    monkeypatch.setattr(naming, "SystemRandom", lambda: random.Random(0))
    Path("runs", taken := naming.new_name()).mkdir(parents=True)
    assert naming.new_name() != taken
