"""``tracker watch`` on runs that are being written."""

import fcntl
import json
import os
import pty
import shutil
import signal
import struct
import subprocess
import sys
import termios
import time
from contextlib import suppress

import pyte
import pytest

import tracker
from support.handmade import HandmadeRun
from tracker._log.liveness import RunLock
from tracker._view.live import LiveRun
from tracker._view.terminal import cells
from tracker._view.watching import frame
from tracker.errors import LogError
from tracker.events import Alert, EpochEnd, Horizon, SystemSample

WATCH = [sys.executable, "-m", "tracker", "watch", "--interval", "0.05"]


@pytest.fixture
def made(run_dir):
    """A live run that takes a second for each event."""
    run, lock = HandmadeRun(run_dir), RunLock(run_dir)
    yield run
    lock.release()


def test_the_eta_uses_the_pace_since_the_resume(made):
    made.add(Horizon(last_step=100)).log(range(1, 41), loss=0)
    live = LiveRun(made.dir)
    assert live.progress().eta_seconds == 60
    assert live.progress(last_step=50).eta_seconds == 10
    made.time += 5000
    made.start(from_step=20).log([22, 24, 26], loss=100)
    live.poll()
    progress = live.progress()
    assert (progress.step, progress.seconds_per_step, progress.eta_seconds) == (26, 0.5, 37)
    assert live.curves["loss"].arrays()[2].tolist() == [*range(1, 21), 122, 124, 126]
    made.end()
    live.poll()
    assert (live.status, live.progress().eta_seconds) == ("finished", None)


def test_the_eta_from_epochs_alone(made):
    made.add(Horizon(epochs=5), EpochEnd(step=2, epoch=2, seconds=10, total_seconds=20))
    progress = LiveRun(made.log([3, 4], loss=0).dir).progress()
    assert (progress.epoch, progress.epochs, progress.eta_seconds) == (3, 5, 3 * 10 - 2)


def test_a_real_loop_says_where_it_will_end(run_dir):
    with tracker.start(run_dir, plugins=[]) as run:
        for _ in run.epochs(3):
            for _ in run.steps(range(10)):
                run.log(loss=1.0)
                if run.step == 15:
                    progress = LiveRun(run_dir).progress()
    assert (progress.step, progress.last_step, progress.epoch, progress.epochs) == (15, 30, 2, 3)
    assert progress.eta_seconds == pytest.approx(15 * progress.seconds_per_step)


def test_polling_reads_only_what_is_new(made):
    live = LiveRun(made.log(range(1000), loss=0).dir)
    log = made.dir / "log" / "0001.jsonl"
    with log.open("r+b") as file:  # reading any of the old lines again would report damage
        file.write(b"x\n" * (log.stat().st_size // 2))
    made.log([1000], loss=0, late=0)
    live.poll()
    assert (live.damage, live.last) == ([], {"loss": 1000, "late": 1000})
    shutil.rmtree(made.dir)
    with pytest.raises(LogError, match="moved or deleted"):
        live.poll()


@pytest.mark.parametrize("size", [(20, 3), (40, 12), (80, 23), (200, 60)])
@pytest.mark.parametrize("count", [0, 1, 3, 50])
def test_a_frame_fits_its_screen(made, size, count):
    made.log(range(30), **{f"精度/{'long' * n}": n for n in range(count)})
    live = LiveRun(made.add(Alert(kind="x", message="word " * 50)).dir)
    lines = frame("name" * 30, live, live.progress(), *size)
    assert max(map(cells, lines)) <= size[0]
    assert len(lines) <= size[1]
    assert "running" in lines[0]


def test_piped_it_prints_as_it_goes_and_ends_with_the_run(run_dir):
    with tracker.start(run_dir, plugins=[]) as run:
        run.log(loss=float("nan"))
        watchers = [
            subprocess.Popen([*WATCH, run_dir, *more], stdout=subprocess.PIPE, text=True)
            for more in ([], ["--json"])
        ]
        plain, data = (watcher.stdout.readline() for watcher in watchers)
        assert plain == f"{run_dir.name}  running  step 1  loss nan\n"
        assert json.loads(data)["metrics"] == {"loss": "NaN"}
        run.log(loss=0.25)
    plain, data = (watcher.communicate(timeout=60)[0].splitlines()[-1] for watcher in watchers)
    assert "finished  step 2" in plain
    assert plain.endswith("loss 0.25")
    assert json.loads(data)["status"] == "finished"
    assert [watcher.returncode for watcher in watchers] == [0, 0]


@pytest.mark.parametrize("ending", ["the run dies", "Ctrl-C"])
def test_on_a_terminal_it_draws_and_then_gives_the_screen_back(run_dir, ending):
    HandmadeRun(run_dir).add(Horizon(last_step=100)).log(range(1, 41), **{"[red]loss": 0})
    lock = RunLock(run_dir)
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    env = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")} | {"TERM": "xterm"}
    watcher = subprocess.Popen(
        [*WATCH, run_dir], stdin=theirs, stdout=theirs, stderr=theirs, env=env
    )
    os.close(theirs)
    screen = pyte.Screen(80, 24)
    stream, rest = pyte.ByteStream(screen), b""
    try:
        while not any("└─" in line for line in screen.display):
            stream.feed(os.read(ours, 65536))
        assert "running  step 40/100  ETA 1:00" in screen.display[0]
        assert screen.display[1].strip() == "[red]loss  40"
        if ending == "Ctrl-C":
            watcher.send_signal(signal.SIGINT)
        else:
            lock.release()
        with suppress(OSError):  # how Linux says that the other end has closed
            while data := os.read(ours, 65536):
                rest += data
        assert watcher.wait(60) == (130 if ending == "Ctrl-C" else 0)
    finally:
        lock.release()
        watcher.kill()
        os.close(ours)
    _, left_screen, last_picture = rest.partition(b"\x1b[?1049l")
    assert left_screen
    assert b"\x1b[?25h" in rest  # the cursor shows again
    assert (b"running" if ending == "Ctrl-C" else b"killed") in last_picture
    assert b"Traceback" not in rest


def test_readings_of_the_machine_do_not_end_a_silence(made):
    made.time = time.time() - 1000
    made.log([1], loss=0)
    live = LiveRun(made.dir)
    made.time = time.time() - 10
    made.add(SystemSample(values={"cpu/utilization": 0}))
    live.poll()
    assert live.progress().silent_seconds > 900
    assert LiveRun(made.dir).progress().silent_seconds > 900
