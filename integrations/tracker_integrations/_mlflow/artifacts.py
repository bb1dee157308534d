"""An MLflow run's artifacts: a folder that MLflow reads back, whose files are recorded in the run."""

import os
import posixpath
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from tracker_integrations._adapters.unsupported import tolerant
from tracker_integrations._mlflow.run import known

#: ``mlflow.log_image(key=...)`` saves a picture and its thumbnail under names of this form.
_STEPPED_IMAGE = re.compile(r"images/(.+?)[+%]step[+%](-?\d+)[+%]timestamp[+%].*\.(png|webp)")


class Artifacts(LocalArtifactRepository):
    """Its URI is ``tracker://RUN_ID/FOLDER``."""

    def __init__(self, artifact_uri: str) -> None:
        parts = urlsplit(artifact_uri)
        self._run_id, self._folder = parts.netloc, Path(os.fsdecode(unquote_to_bytes(parts.path)))
        super().__init__(self._folder.as_uri())

    @tolerant("mlflow")
    def log_artifact(self, local_file: Any, artifact_path: Any = None) -> None:
        super().log_artifact(local_file, artifact_path)  # type: ignore[no-untyped-call]
        self._record(posixpath.join(artifact_path or "", os.path.basename(local_file)))

    @tolerant("mlflow")
    def log_artifacts(self, local_dir: Any, artifact_path: Any = None) -> None:
        super().log_artifacts(local_dir, artifact_path)  # type: ignore[no-untyped-call]
        for file in sorted(filter(Path.is_file, Path(local_dir).rglob("*"))):
            self._record(posixpath.join(artifact_path or "", file.relative_to(local_dir)))

    def _record(self, relative: str) -> None:
        import PIL.Image

        file, run = self._folder / relative, known[self._run_id]
        name = file.relative_to(run.dir / "artifacts").as_posix()
        if not (image := _STEPPED_IMAGE.fullmatch(name)):
            run.open().call("log_artifact", file, name)
        elif image[3] == "png":
            with PIL.Image.open(file) as picture:
                key = re.sub("[~#]", "/", image[1])
                run.open().call("log_image", key, picture.copy(), step=int(image[2]))
