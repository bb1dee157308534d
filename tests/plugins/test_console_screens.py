"""The console of a real run, on a terminal emulator, a closed pipe and a Jupyter kernel."""

import fcntl
import os
import re
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import pyte
import pytest
from jupyter_client.manager import start_new_kernel

ON_A_TERMINAL = """
import logging, os, sys, time, tracker

def look():
    "Step until the test has seen the bars."
    open("looking", "w").close()
    deadline = time.monotonic() + 120
    while os.path.exists("looking") and time.monotonic() < deadline:
        time.sleep(0.01)
        yield

class Batches:
    __iter__ = staticmethod(look)
    def __len__(self):
        return 50_000

logging.basicConfig(format="%(message)s")
stdout = sys.stdout
with tracker.start("run", plugins=["console"]) as run:
    for epoch in run.epochs(1):
        for batch in run.steps(range(4)):
            run.log(loss=0.5)
            if batch == 1:
                for _ in run.steps(Batches(), phase="valid"):
                    run.log(**{"[red]x": 0.25})
                    if not os.path.exists("printed") and os.path.exists("seen"):
                        open("printed", "w").close()
                        print("[bold]mine")
                        logging.error("two\\nlines")
                        assert sys.stdout is stdout and "write" not in vars(stdout)
                        print("unfinished", end="", flush=True)
                    if os.path.exists("redrawn") and not os.path.exists("finished"):
                        open("finished", "w").close()
                        os.write(2, b" line\\nalso\\nfrom C\\n")
"""


@pytest.mark.parametrize("earlier_lines", [0, 30])
def test_bars_on_a_terminal_leave_the_users_lines_alone(tmp_path, earlier_lines):
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
    environment = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
    environment |= {"TERM": "xterm-256color", "PYTHONUTF8": "1"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command = [sys.executable, "-c", ON_A_TERMINAL]
    screen = pyte.Screen(80, 24)
    emulator, live, counts = pyte.ByteStream(screen), "", set()
    emulator.feed(b"earlier\r\n" * earlier_lines)
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **streams) as process:
        os.close(theirs)
        with suppress(OSError):  # how Linux says that the other side has closed
            while data := os.read(ours, 65536):
                emulator.feed(data)
                text = "\n".join(screen.display)
                if not live and "[red]x 0.25 (0.25)" in text:
                    live = text
                    (tmp_path / "seen").touch()
                if "unfinished" in text:  # the step count moves on when the bars are redrawn
                    counts.update(re.findall(r"valid (\d+)/", text))
                    if len(counts) > 1:
                        (tmp_path / "redrawn").touch()
                if "from C" in text:
                    (tmp_path / "looking").unlink(missing_ok=True)
    os.close(ours)

    assert process.returncode == 0, text
    for part in ("epoch 1/1 train 1/4  ━", "loss 0.5 (0.5)", "/50000  ", " ETA ", " s/step"):
        assert part in live
    lines = [line.rstrip() for line in screen.display if line.strip()]
    mine = lines.index("[bold]mine")
    assert lines[mine + 1 : mine + 6] == ["two", "lines", "unfinished line", "also", "from C"]
    assert lines[mine + 6].startswith("epoch 1/1 valid  [red]x 0.25  ")
    assert "━" not in text
    assert lines[-1].startswith("finished at step 4")
    assert not screen.cursor.hidden
    assert screen.margins in (None, (0, 23))


def test_a_closed_pipe_harms_nothing_and_nothing_heavy_is_imported(tmp_path):
    script = """
import sys, tracker
with tracker.start("run", plugins=[{"console": {"interval": 0}}, "tensorboard", "stats"]) as run:
    for _ in run.steps(range(200)):
        run.log(loss=1.0)
    assert not {"rich", "torch", "numpy", "tensorboardX"} & set(sys.modules)
assert tracker.load("run").status == "finished"
"""
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_notebook_gets_one_output_that_updates_in_place(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    cell = """
import tracker
from tracker_plugins.console import Console
now = 0.0
with tracker.start("run", plugins=[Console(clock=lambda: now)]) as run:
    for _ in run.steps(range(2)):
        run.log(**{"<b>loss": 0.5})
        now += 0.55
"""
    messages = []
    manager, client = start_new_kernel(startup_timeout=180, cwd=str(tmp_path))
    try:
        reply = client.execute_interactive(cell, output_hook=messages.append, timeout=120)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)

    assert reply["content"]["status"] == "ok"
    shown = [m for m in messages if m["msg_type"].endswith("display_data")]
    assert [m["msg_type"] for m in shown] == ["display_data"] + ["update_display_data"] * 2
    assert all(list(m["content"]["data"]) == ["text/plain"] for m in shown)
    first, _, last = (m["content"]["data"]["text/plain"] for m in shown)
    assert first.startswith("train 1/2  ██████████░░░░░░░░░░  ETA")
    assert last.startswith("train  <b>loss 0.5  2 steps in")
    printed = "".join(m["content"]["text"] for m in messages if m["msg_type"] == "stream")
    assert "finished at step 2" in printed
    assert "\x1b" not in printed
