"""Starts a script in a process of its own, forked from a server that has done the imports."""

import multiprocessing.connection
import os
import runpy
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

import tracker

#: The exit codes of a script that tracker refused, and of one that raised its planned exception.
REFUSED, INTERRUPTED = 3, 4
_LONGEST_SECONDS = 120
_context = multiprocessing.get_context("forkserver")
#: Starting a process polls all the others, and two threads must not read one's exit code.
_polling = threading.Lock()


def _prepare(folder: Path, stop: str, entropy: int) -> None:
    import random

    import numpy as np
    import torch

    os.setsid()
    os.chdir(folder)
    output = os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ["STOP"] = stop
    multiprocessing.set_start_method("fork", force=True)
    random.seed(entropy)
    np.random.seed(entropy)
    torch.default_generator.manual_seed(entropy)


def _run(folder: Path, stop: str, entropy: int) -> None:
    _prepare(folder, stop, entropy)
    del folder, stop, entropy  # they differ between starts, and are none of the script's variables
    try:
        runpy.run_path("../script.py", run_name="__main__")
    except InterruptedError:
        sys.exit(INTERRUPTED)
    except tracker.TrackerError:
        traceback.print_exc()
        sys.exit(REFUSED)


def start(folder: Path, stop: str = "", entropy: int = 0) -> int:
    """Runs the ``script.py`` beside the folder, in the folder, and returns its exit code.

    ``entropy`` stands for the seeds that a new interpreter draws. With the same one, a script that
    sets no seed repeats itself, and so has a straight run to be compared with.
    """
    folder.mkdir(exist_ok=True)
    _context.set_forkserver_preload(["benchmarks._scripts.preload"])
    process = _context.Process(target=_run, args=(folder, stop, entropy))
    with _polling:
        process.start()
    assert process.pid
    ended = multiprocessing.connection.wait([process.sentinel], _LONGEST_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # a loader's workers may be left
    with _polling:
        process.join()
    if not ended or process.exitcode is None:
        raise TimeoutError(f"a start did not end in {_LONGEST_SECONDS} s")
    return process.exitcode
