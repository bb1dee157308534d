"""Reading another process's Python stacks with py-spy.

It only reads memory, so it works on a process that is stopped or holds the GIL. A signal for
``faulthandler`` would not reach the first, and can crash a process whose threads are running.
"""

import json
import os
import shutil
import subprocess
import sysconfig
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

import psutil

Frame = dict[str, Any]
Thread = dict[str, Any]

_STANDARD = sysconfig.get_path("stdlib") + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST_FRAMES, _MOST_CHILDREN, _TRIES = 100, 16, 3


class Unreadable(Exception):
    """The process runs no Python, or may not be read."""


@cache
def _program() -> str:
    """Its folder is not on the path of a job that calls an environment's Python directly."""
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("py-spy") or ():
            if file.name == "py-spy":
                return str(file.locate())
    return shutil.which("py-spy") or "py-spy"


def threads_of(pid: int) -> list[Thread]:
    flags = ["--json", "--nonblocking", "--locals", "--full-filenames"]
    problem = ""
    for _ in range(_TRIES):  # a stack that changes while it is read makes no sense
        try:
            command = [_program(), "dump", f"--pid={pid}", *flags]
            done = subprocess.run(command, capture_output=True, timeout=10)
            if done.returncode == 0:
                return list(json.loads(done.stdout.decode(errors="replace")))
            problem = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            problem = str(error)
    raise Unreadable(f"py-spy could not read it: {problem}")


def children_of(process: psutil.Process) -> list[psutil.Process]:
    """Returns the processes that a rank may be waiting for, which leaves out tracker's own."""
    found: list[psutil.Process] = []
    level = [process]
    while level and len(found) < _MOST_CHILDREN:
        with suppress(psutil.Error):
            for child in level.pop(0).children():
                words = " ".join(child.cmdline()[:5])
                if "tracker._delivery" not in words and _OURS + "_watchdog" not in words:
                    found.append(child)
                    level.append(child)
    return found[:_MOST_CHILDREN]


def is_standard(file: str) -> bool:
    return file.startswith("<frozen") or (file.startswith(_STANDARD) and "-packages" not in file)


def _is_our_file(file: str) -> bool:
    return file.startswith(_OURS) or "/tracker_plugins/" in file or "/tracker_integrations/" in file


def is_users(file: str) -> bool:
    return not (_is_our_file(file) or is_standard(file) or "-packages/" in file)


def is_ours(thread: Thread) -> bool:
    """Whether it is a thread of tracker's that only waits for work."""
    files = [frame["filename"] for frame in thread["frames"] if not is_standard(frame["filename"])]
    return bool(files) and all(map(_is_our_file, files))


def as_stack(name: str, thread: Thread) -> dict[str, Any]:
    """Leaves out the variables, which may hold secrets, and the calls that led to a fork."""
    frames = []
    for frame in thread["frames"][:_MOST_FRAMES]:
        if frame["filename"].endswith("multiprocessing/process.py") and frame["name"].endswith(
            "run"
        ):
            break
        frames.append({"function": frame["name"], "file": frame["filename"], "line": frame["line"]})
    return {"name": name, "frames": frames}


def fingerprint(thread: Thread) -> int:
    """Stands for a thread's lines and variables. A wait in the standard library counts as one state."""
    frames = (frame for frame in thread["frames"] if not is_standard(frame["filename"]))
    return hash(
        tuple(
            (each["filename"], each["line"], *(local["repr"] for local in each["locals"] or ()))
            for each in frames
        )
    )
