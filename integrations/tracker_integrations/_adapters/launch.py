"""What a process under ``tracker run`` knows of its job."""

import json
import os
from pathlib import Path
from typing import NamedTuple

_VARIABLE = "_TRACKER_RUN"


class Launch(NamedTuple):
    """What all the processes of a job know. The environment passes it on."""

    #: The process that runs the script itself.
    pid: int
    #: A temporary folder, through which the processes agree on their runs.
    scratch: Path
    #: Where runs go if there is no ``dir``. A script may change its working folder.
    parent: Path
    dir: Path | None
    resume: bool

    def to_environment(self) -> None:
        os.environ[_VARIABLE] = json.dumps(self, default=str)

    @classmethod
    def from_environment(cls) -> "Launch | None":
        if not (text := os.environ.get(_VARIABLE)):
            return None
        pid, scratch, parent, dir, resume = json.loads(text)
        return cls(pid, Path(scratch), Path(parent), dir and Path(dir), resume)
