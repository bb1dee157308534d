"""Real child processes that start at once, forked from a server that has imported torch."""

import gc
import multiprocessing
import os
import subprocess
import sys
import time

import psutil

from support import warm

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "tracker._run.open", "s3fs"])


def _main(function, arguments, options, log):
    gc.freeze()  # or the first full collection would copy all of the server's pages
    if os.getsid(0) != os.getpid():
        os.setsid()  # a job of its own, as under a scheduler
    multiprocessing.set_start_method("fork", force=True)
    if log:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
    function(*arguments, **options)


def launch(function, *arguments, log=None, **options):
    """Runs a function of an importable module. Its output is appended to the file ``log``."""
    # With `warm`, a spawned job is a fork too, and its follower is spared MLflow's or s3fs's import.
    context = multiprocessing.get_context("spawn") if warm.clients() else _context
    process = context.Process(target=_main, args=(function, arguments, options, log))
    process.start()
    return process


def exit_code(process, timeout=120):
    wait_for(lambda: process.exitcode is not None, timeout)
    return process.exitcode


def wait_for(condition, timeout=120, pause=0.005):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


def members(*jobs):
    """The live processes that came from ``launch`` with these ids, orphans included."""
    found = []
    for process in psutil.process_iter():
        try:
            if os.getsid(process.pid) in jobs and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
        except (OSError, psutil.Error):
            pass
    return found


def command_of(process):
    """It is empty if the process has just ended."""
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def python(code, *arguments, **options):
    """Runs a program in a process of its own. ``support.warm`` says when that is a fork."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=180, **options)


def cli(*arguments, **options):
    command = [sys.executable, "-m", "tracker", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=180, **options)
