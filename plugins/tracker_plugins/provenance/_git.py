"""Asks git for the commit, branch and uncommitted changes of the code that is running."""

import os
import re
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracker.plugin import is_secret, mask_text
from tracker_plugins._forks import no_fork

_TIMEOUT = 30.0
_MAX_LISTED_BYTES = 2**16
#: Settings and data are where credentials are kept, so the diff holds only these.
_SOURCE = re.compile(
    r"(?i).*\.(py[ix]?|pxd|c|cc|cpp|cuh?|h|hpp|rs|go|java|jl|r|lua|js|ts|(ba)?sh|slurm|sbatch)"
)
# Whatever the user's git config says, the result is a patch and no other program runs.
_DIFF = ("diff", "--no-color", "--no-ext-diff", "--no-textconv", "--no-relative", "--no-renames")
_PREFIXES = ("--src-prefix=a/", "--dst-prefix=b/")


@dataclass(frozen=True)
class _Output:
    text: str = ""
    ok: bool = False
    cut: bool = False


def _git(folder: Path, *arguments: str, limit: int = _MAX_LISTED_BYTES) -> _Output:
    settings = ("--no-optional-locks", "-c", "core.fsmonitor=false", "-c", "core.quotePath=false")
    try:
        with no_fork:
            process = subprocess.Popen(
                ["git", *settings, *arguments],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
    except OSError:
        return _Output()
    timer = threading.Timer(_TIMEOUT, process.kill)
    timer.daemon = True
    timer.start()
    with process:
        data = process.stdout.read(limit + 1) if process.stdout else b""
        if cut := len(data) > limit:
            process.kill()
            data = data[: data.rfind(b"\n", 0, limit) + 1]
    timer.cancel()
    return _Output(os.fsdecode(data), cut or process.returncode == 0, cut)


def describe(folder: Path, diff_limit: int) -> tuple[dict[str, Any], bytes] | None:
    """Returns the state and the masked diff of the repository at ``folder``, if it has a commit."""
    head = _git(folder, "rev-parse", "--show-toplevel", "HEAD")
    if not head.ok:
        return None
    top, _, commit = head.text.removesuffix("\n").rpartition("\n")
    root = Path(top)
    changed = _git(root, *_DIFF, "--name-only", "HEAD", "--")
    untracked = _git(root, "ls-files", "--others", "--exclude-standard", "--directory")
    state: dict[str, Any] = {
        "root": top,
        "commit": commit,
        "branch": _git(root, "branch", "--show-current").text.strip(),
        "remote": mask_text(_git(root, "config", "remote.origin.url").text.strip()),
        "dirty": bool(changed.text) if changed.ok else None,
        "changed": changed.text.splitlines(),
        "untracked": untracked.text.splitlines(),
    }
    sources = [f":(literal){name}" for name in state["changed"] if _is_source(name)]
    if not (sources and diff_limit):
        return state, b""
    diff = _git(root, *_DIFF, *_PREFIXES, "HEAD", "--", *sources, limit=diff_limit)
    masked = "".join(map(_mask_file, re.split(r"(?m)^(?=diff --git )", diff.text)))
    state["diff"] = {"cut": diff.cut or not diff.ok, "masked": masked != diff.text}
    return state, os.fsencode(masked)


def _is_source(name: str) -> bool:
    """A file such as ``secrets.py`` or ``.env.sh`` holds settings, whatever its language."""
    path = Path(name)
    return bool(_SOURCE.fullmatch(name)) and not (path.name[0] == "." or is_secret(path.stem))


def _mask_file(diff: str) -> str:
    is_shell = diff.partition("\n")[0].rstrip().endswith(("sh", ".slurm", ".sbatch"))
    return mask_text(diff, code=not is_shell)
