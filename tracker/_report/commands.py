"""Words the commands that the page offers for copying, so that a run's text stays text in a shell."""

import os
import shlex
from pathlib import Path
from typing import Any

from tracker._shared.secrets import MASK
from tracker._shared.text import encodable
from tracker._shared.urls import url_of
from tracker.events import Start


def quoted(word: str) -> str:
    """What a page cannot show is spelt in escapes, so that what is copied is what was seen."""
    if word.isprintable():
        return shlex.quote(word)
    plain = {code: chr(code) for code in range(32, 127) if chr(code) not in "'\\!"}
    return "$'" + "".join(plain.get(b, f"\\x{b:02x}") for b in encodable(word).encode()) + "'"


def run_argument(run_dir: Path) -> str:
    """Returns the run's URL, or its path from the working folder, which gives away less."""
    path = str(url_of(run_dir) or os.path.relpath(run_dir))
    return quoted(f"./{path}" if path.startswith("-") else path)


def redo_command(start: Start) -> dict[str, Any] | None:
    """The log has the command of one rank, so a launcher is put before it if there were several."""
    if not start.command:
        return None
    launcher = ["torchrun", "--standalone", f"--nproc-per-node={start.world_size}", "--no-python"]
    words = [*(launcher if start.world_size > 1 else []), *start.command]
    return {"text": " ".join(map(quoted, words)), "masked": any(MASK in word for word in words)}
