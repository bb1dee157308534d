"""What a library asks for when it starts a run, and the folder and plugins that follow from it."""

import itertools
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tracker
from tracker._shared import rehearsal
from tracker._shared.config import normalise
from tracker._shared.job import numbered
from tracker._shared.naming import new_name
from tracker._shared.plugins import ENVIRONMENT
from tracker._shared.resume_policy import config_changes
from tracker._shared.urls import url_of
from tracker.errors import LogError
from tracker_integrations._adapters import destination
from tracker_integrations._adapters.launch import Launch
from tracker_integrations._adapters.session import PLUGINS, load


@dataclass(frozen=True)
class Request:
    library: str
    #: The folder that holds the runs, unless ``tracker run --dir`` says otherwise.
    parent: Path = field(default_factory=lambda: Path("runs").absolute())
    name: str = ""
    #: The library's id of a run that is to go on, if there is one.
    resumes: str = ""
    #: What the script calls this job, if that is not the run's name.
    job: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    #: Options for the ``mlflow`` sink, if the user has turned that on.
    sink: dict[str, str] = field(default_factory=dict)

    def plugins(self) -> list[object]:
        signs = re.findall(r"(?:([+-])\s*)?\bmlflow\b(?![-.])", os.getenv(ENVIRONMENT, ""), re.I)
        if not signs or signs[-1] == "-":
            return [*PLUGINS]
        return [*PLUGINS, {"mlflow": destination.sink_options() | self.sink}]

    def is_for(self, record: tracker.Record) -> bool:
        ids = (record.id, record.tags.get(f"{self.library}.id"))
        return bool(self.resumes) and self.resumes in ids

    def changes(self, record: tracker.Record) -> dict[str, str]:
        old = {key: value for key, value in record.config.items() if key in self.config}
        return config_changes(old, normalise({key: self.config[key] for key in old}))

    def find(self) -> Path | None:
        """Returns the folder of the run that is to go on."""
        if not self.resumes:
            return None
        likely = [self.parent / _file_name(name) for name in (self.resumes, self.name) if name]
        if (launch := Launch.from_environment()) and launch.dir:
            likely.insert(0, launch.dir)  # at a URL, it may have no folder on this machine
        others = sorted(self.parent.glob("*/log"), reverse=True)
        folders = itertools.chain(likely, (log.parent for log in others))
        return next((each for each in folders if (r := load(each)) and self.is_for(r)), None)

    def new_folder(self) -> Path:
        rehearsal.refuse("an adapter")
        first = self.parent / (_file_name(self.name or self.resumes) or new_name())
        return next(folder for folder in numbered(first) if _reserve(folder))


def _reserve(folder: Path) -> bool:
    if url_of(folder) and load(folder):
        return False
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            folder.mkdir()
        except FileExistsError:
            return False
    except OSError as error:
        raise LogError(f"cannot create {folder}: {error.strerror}; use another folder") from None
    return True


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.=,+-]+", "-", name).strip(".-")[:60]
