import argparse
import logging
import os
import pty
import signal
import sys
import threading
import time

import pytest
from tqdm import tqdm

import tracker
from support.processes import python, wait_for
from support.trainers import all_bytes, of_type


def test_lines_are_kept_as_they_stay_on_a_terminal(run_dir, capsys):
    logger = logging.Logger("early")
    logger.addHandler(logging.StreamHandler(sys.stderr))
    with tracker.start(run_dir, plugins=["output"]):
        print("one", 2, "\x1b[31mred\x1b[0m \r")
        wait_for(lambda: tracker.load(run_dir).output, 10)  # a live run has it too
        logger.warning("logged")
        for _ in tqdm(range(3), mininterval=0, bar_format="{n}/{total}"):
            pass
        print("no newline", end="")
    print("afterwards")
    assert tracker.load(run_dir).output == "one 2 red \nlogged\n3/3\nno newline\n"
    assert [e.stream for e in of_type(run_dir, "output")][::2] == ["stdout", "stdout"]
    assert capsys.readouterr().out == "one 2 \x1b[31mred\x1b[0m \r\nno newlineafterwards\n"
    assert "write" not in vars(sys.stdout)


def test_secrets_are_masked(run_dir, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "hunter2-variable")
    monkeypatch.setattr(sys, "argv", ["train.py", "--password", "hunter2-flag"])
    with tracker.start(run_dir, config={"pin": "x"}, secret_keys=["pin"], plugins=["output"]):
        print(argparse.Namespace(lr=0.1, api_key="hunter2 a", max_tokens=5), {"pin": "hunter2"})
        print("using hunter2-variable and hunter2-flag at https://me:hunter2@host/a")
        print("Authorization: Bearer hunter2\nhf_hunter2" + "a" * 30)
        print("-----BEGIN PRIVATE KEY-----\nhunter2\npassword=hun", end="")
        time.sleep(0.3)  # so that the rest is taken separately
        print("ter2\nhunter2\n-----END PRIVATE KEY-----\nloss: 0.5")
    output = tracker.load(run_dir).output
    assert b"ter2" not in all_bytes(run_dir)
    assert "lr=0.1, api_key='***', max_tokens=5" in output
    assert output.endswith("loss: 0.5\n")


def test_a_flood_keeps_its_first_and_last_lines(run_dir):
    with tracker.start(run_dir, plugins=[{"output": {"max_bytes": 2000}}]):
        for number in range(20_000):
            print("línea", number)
        print("token=abc \ud800".encode(errors="replace").decode())
    output = tracker.load(run_dir).output
    assert 1900 < len(output.encode()) <= 2000
    assert output.startswith("línea 0\nlínea 1\n")
    assert output.endswith("línea 19999\ntoken=*** ?\n")
    assert output.count("passed max_bytes") == 1


def test_the_console_still_draws_its_bars_and_they_are_not_kept(run_dir, monkeypatch):
    screen, shown = pty.openpty(), []

    def read():
        while b"finished at" not in b"".join(shown):
            shown.append(os.read(screen[0], 2**16))

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    monkeypatch.setenv("TERM", "xterm")
    with open(screen[1], "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        with tracker.start(run_dir, plugins=["console", "output"]) as run:
            for _ in run.steps(range(10_000)):
                run.log(loss=1)
                time.sleep(0.01)
                if b"ETA" in b"".join(shown):
                    print("mine")
                    break
        reader.join(10)
    os.close(screen[0])
    output = tracker.load(run_dir).output
    assert "mine\n" in output
    assert "ETA" not in output
    assert "\x1b" not in output


def test_a_stream_that_the_script_wraps_is_heard_once(run_dir, monkeypatch):
    with tracker.start(run_dir.with_name("outer"), plugins=["output"]):
        inner = sys.stdout
        tee = argparse.Namespace(write=lambda text: inner.write(text), flush=inner.flush)
        monkeypatch.setattr(sys, "stdout", tee)
        with tracker.start(run_dir, plugins=["output"]):
            print("once")
    assert tracker.load(run_dir).output == "once\n"


def test_nested_bars_leave_only_the_outer_one(run_dir, monkeypatch):
    monkeypatch.setattr("tracker_plugins.output._INTERVAL", 60)
    with tracker.start(run_dir, plugins=["output"]):
        for _ in tqdm(range(2), mininterval=0, bar_format="outer {n}"):
            for _ in tqdm(range(2), mininterval=0, bar_format="inner {n}", leave=False):
                pass
    assert tracker.load(run_dir).output == "outer 2\n"


KILLED = """
import os, sys, time, tracker
with tracker.start(sys.argv[1], config={"password": "made-up-word"}, plugins=["output"]):
    print("first")
    while not list(e for e in tracker.load(sys.argv[1]).events() if e.type == "output"):
        time.sleep(0.05)
    for number in range(int(sys.argv[2])):
        print(number, "." * 1000)
    time.sleep(float(sys.argv[3]))
    print("last, with made-up-word", file=sys.stderr)
    print("loading", end="", flush=True)
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize(("lines", "pause"), [(3, 0), (5000, 0), (5000, 1)])
def test_the_last_lines_outlive_a_kill(run_dir, lines, pause):
    assert python(KILLED, run_dir, lines, pause).returncode == -signal.SIGKILL
    with tracker.start(run_dir, plugins=["output"]):
        print("again")
    kept = tracker.load(run_dir).output.splitlines()
    assert [kept[0], *kept[-3:]] == ["first", "last, with ***", "loading", "again"]
    numbers = [int(line.split()[0]) for line in kept if line.endswith(".")]
    assert numbers == sorted(set(numbers))
    assert (numbers[:3], numbers[-3:]) == ([0, 1, 2], list(range(lines))[-3:])
    assert b"made-up-word" not in all_bytes(run_dir)
    [left] = run_dir.glob("last-output-*")
    assert not pause or left.stat().st_size < 2**18
