"""What a script under ``tracker verify`` or ``tracker redo`` is told, through its environment."""

import hashlib
import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

_VARIABLE = "_TRACKER_REHEARSAL"


class Rehearsal(NamedTuple):
    #: Every run that the script opens goes in here.
    scratch: str
    #: The script is ended after this step of the run that is rehearsed.
    last_step: int
    #: After this step it is stopped instead, as by a scheduler.
    stop_step: int = 0
    #: For ``redo``, the run's folder and the name that it was trained under. Else any run will do.
    original: str = ""
    name: str = ""
    #: What to do at the last step.
    batch_file: str = ""
    debugs: bool = False
    reads_layers: bool = False

    def environment(self) -> dict[str, str]:
        left_out = ("TRACKER_JOB", "TRACKER_WEBHOOK_URL")
        kept = {name: value for name, value in os.environ.items() if name not in left_out}
        return kept | {_VARIABLE: json.dumps(self)}

    @classmethod
    def from_environment(cls) -> "Rehearsal | None":
        return cls(*json.loads(text)) if (text := os.environ.get(_VARIABLE)) else None

    @property
    def target(self) -> Path:
        """The folder in which ``redo`` trains the run again."""
        return Path(self.scratch, "redone")

    def folder_for(self, wanted: Path | None) -> Path:
        """Returns the scratch folder that stands for the one that the script names."""
        if wanted and wanted.is_relative_to(self.scratch):
            return wanted
        if self.original and not (wanted and self._is_another_run(wanted)):
            return self.target
        key = hashlib.sha256(os.fsencode(wanted or "")).hexdigest()[:12]
        return Path(self.scratch, key, wanted.name if wanted else "unnamed")

    def _is_another_run(self, wanted: Path) -> bool:
        beside = Path(self.original).with_name(wanted.name)
        has_its_name = wanted.name in (self.name, Path(self.original).name)
        return not has_its_name and any((each / "log").is_dir() for each in (wanted, beside))

    def note(self, **fields: Any) -> None:
        with open(Path(self.scratch, "notes"), "a") as file:
            print(json.dumps(fields), file=file)

    def notes(self) -> list[dict[str, Any]]:
        path = Path(self.scratch, "notes")
        return [*map(json.loads, path.read_text().splitlines())] if path.exists() else []

    def leave(self, **fields: Any) -> NoReturn:
        """The rest of the script must not run, since it would take these weights for the real ones."""
        self.note(**fields)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def redirected(wanted: Path) -> Path:
    rehearsal = Rehearsal.from_environment()
    return rehearsal.folder_for(wanted.resolve()) if rehearsal else wanted


def refuse(what: str) -> None:
    """Ends a rehearsal before another library's trainer can overwrite its own checkpoints."""
    if rehearsal := Rehearsal.from_environment():
        rehearsal.leave(
            refusal=f"this script is tracked through {what} and keeps its own checkpoints; only "
            "one that loops with run.steps, or that uses fit, can be trained again"
        )
