"""The artifacts and files of the runs in a folder, which stands in for W&B's server."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import tracker
from tracker import events
from tracker._shared.files import inside
from tracker._shared.text import choices
from tracker._shared.urls import location_of
from tracker.errors import LogError, UsageError
from tracker_integrations._adapters.unsupported import absent_attribute

#: ``Artifact`` records its files, and then a text whose name begins so.
ABOUT = "artifact/"
_LOGGED = f"""
    select dir, data from events join runs using (run)
    where type = 'artifact' or (type = 'text' and starts_with(data->>'name', '{ABOUT}'))
    order by time
"""


class Error(Exception):
    """Scripts catch this and W&B's other errors."""


class NotFound(Error, UsageError):
    """No run has what was asked for. W&B raises one of its own errors, or ``ValueError``."""


@dataclass
class StoredArtifact:
    """One version of an artifact, as ``use_artifact`` gives it."""

    _run: str
    _name: str
    _files: dict[str, events.Artifact]
    version: str
    type: str
    description: str | None
    aliases: list[str]
    metadata: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self._name}:{self.version}"

    def download(self, root: Any = None, *args: Any, **kwargs: Any) -> str:
        folder = Path(root or Path(os.getenv("WANDB_ARTIFACT_DIR") or "artifacts", self.name))
        folder.mkdir(parents=True, exist_ok=True)
        if self._files:  # `Record.artifact` could not tell two versions at one step apart
            tracker.load(self._run)._take(self._name, self._files, folder)
        return str(folder.absolute())

    def file(self, root: Any = None) -> str:
        if len(self._files) != 1:
            raise UsageError(f"{self.name} has {len(self._files)} files; use download()")
        return os.path.join(self.download(root), *self._files)

    def wait(self, timeout: float | None = None) -> "StoredArtifact":
        return self

    def __getattr__(self, name: str) -> Any:
        return absent_attribute("wandb.Artifact", name)


def find_artifact(parent: Path, wanted: str) -> StoredArtifact:
    """Finds ``[ENTITY/][PROJECT/]NAME[:ALIAS]``. The folder is the project, so only the rest counts."""
    name, _, alias = wanted.rpartition("/")[2].partition(":")
    every = list(_logged(parent))
    versions: list[StoredArtifact] = []
    named: dict[str, StoredArtifact] = {}
    for each in (each for each in every if each._name == name):
        # As in W&B, the same files again make no new version, and an alias moves to the newest.
        if not versions or _contents(each) != _contents(versions[-1]):
            each.version = f"v{len(versions)}"
            versions.append(each)
        named |= dict.fromkeys([versions[-1].version, "latest", *each.aliases], versions[-1])
    if found := named.get(alias or "latest"):
        found.aliases = [key for key in named if named[key] is found and key != found.version]
        return found
    known = [f"{name}:{key}" for key in named] or {each._name for each in every}
    raise NotFound(
        f"no run in {location_of(parent)} has logged the artifact {wanted!r}; "
        + choices(wanted, known)
    )


def _contents(artifact: StoredArtifact) -> dict[str, str]:
    return {name: file.path for name, file in artifact._files.items()}


def _logged(parent: Path) -> Iterator[StoredArtifact]:
    rows = []
    with suppress(LogError):  # there is no run yet
        rows = tracker.sql(_LOGGED, location_of(parent)).to_numpy().tolist()
    waiting: dict[str, dict[str, events.Artifact]] = {}
    for run, data in rows:
        event, files = json.loads(data), waiting.setdefault(run, {})
        if event["type"] == "artifact":
            files[event["name"]] = events.Artifact(**event)
            continue
        name = event["name"].removeprefix(ABOUT)
        own = [path for path in files if path.startswith(f"{name}/")]
        taken = {path.removeprefix(f"{name}/"): files.pop(path) for path in own}
        with suppress(ValueError, KeyError, TypeError):  # a script's own text may have such a name
            about = json.loads(event["text"])
            fields = (about[key] for key in ("type", "description", "aliases", "metadata"))
            yield StoredArtifact(run, name, taken, "", *fields)


def restore_file(run_dir: Path, name: str, root: Path, replace: bool) -> IO[str]:
    """Opens a copy under ``root`` of a file that the run has saved."""
    target = inside(root, name)
    if replace or not target.exists():
        try:
            saved = tracker.load(run_dir).artifact(name)
        except UsageError as error:
            raise NotFound(str(error)) from None
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(saved, target)
    return target.open()
