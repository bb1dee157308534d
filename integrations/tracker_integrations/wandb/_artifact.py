"""``wandb.Artifact``: named files, which are copied into the run when it is logged."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from tracker._shared.config import normalise
from tracker._shared.files import inside
from tracker.plugin import mask_text
from tracker_integrations._adapters.session import Session
from tracker_integrations._adapters.unsupported import absent_attribute, skip, tolerant
from tracker_integrations.wandb import _values
from tracker_integrations.wandb._stored import ABOUT

_tolerant = tolerant("wandb.Artifact")


class Artifact:
    def __init__(
        self,
        name: str,
        type: str = "unspecified",
        description: str | None = None,
        metadata: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.name, self.type, self.description = name, type, description
        self.metadata = metadata or {}
        self.aliases: list[str] = []
        self._files: dict[str, Path] = {}
        self._objects: dict[str, Any] = {}
        self._references: list[str] = []

    @cached_property
    def _staging(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="tracker-artifact-")

    def _stage(self, name: str) -> Path:
        self._files[name] = path = inside(Path(self._staging.name), name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        return path

    @_tolerant
    def add_file(self, local_path: Any, name: str | None = None, *args: Any, **kwargs: Any) -> None:
        """W&B copies the file at this call, so the script may change or delete it afterwards."""
        source = Path(local_path)
        if not source.is_file():
            raise FileNotFoundError(f"there is no file {source}")
        shutil.copyfile(source, self._stage(str(name or source.name)))

    @_tolerant
    def add_dir(self, local_path: Any, name: str | None = None, *args: Any, **kwargs: Any) -> None:
        if not os.path.isdir(local_path):
            raise FileNotFoundError(f"there is no folder {local_path}")
        for file in sorted(filter(Path.is_file, Path(local_path).rglob("*"))):
            self.add_file(file, Path(name or "", file.relative_to(local_path)).as_posix())

    @contextmanager
    def new_file(
        self, name: str, mode: str = "x", encoding: str | None = None
    ) -> Iterator[IO[Any]]:
        with self._stage(name).open(mode, encoding=encoding) as file:
            yield file

    @_tolerant
    def add(self, obj: Any, name: str, overwrite: bool = False) -> None:
        self._objects.update(_values.sorted_out({name: obj}, f"{self.name}/"))

    def __setitem__(self, name: str, obj: Any) -> None:
        self.add(obj, name)

    def add_reference(self, uri: Any, *args: Any, **kwargs: Any) -> None:
        self._references.append(mask_text(str(uri)))

    def wait(self, timeout: float | None = None) -> "Artifact":
        return self

    def save(self, *args: Any, **kwargs: Any) -> None:
        skip("wandb.Artifact.save", "give the artifact to run.log_artifact")

    def _record(self, session: Session, step: int) -> None:
        for name, path in self._files.items():
            session.call("log_artifact", path, f"{self.name}/{name}", step=step)
        if self._objects:
            _values.record(session, "wandb", self._objects, step)
        about = {key: getattr(self, key) for key in ("type", "description", "aliases", "metadata")}
        text = json.dumps(normalise(about | {"references": self._references}))
        session.call("log_text", ABOUT + self.name, text, step=step)

    def __getattr__(self, name: str) -> Any:
        return absent_attribute("wandb.Artifact", name)
