"""Gives back the files that a run has logged, as copies that are checked against their names."""

import hashlib
import shutil
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from tracker._log.format import MEDIA_DIR
from tracker._log.history import History
from tracker._remote.fetching import fetch_file
from tracker._shared.files import inside, replacing
from tracker._shared.text import choices
from tracker._shared.urls import location_of, url_of
from tracker.errors import LogError, UsageError
from tracker.events import Artifact

#: The files of a folder by their paths in it. A single file has the empty path.
Files = Mapping[str, Artifact]


def logged(history: History) -> list[Artifact]:
    return [event for event in history.events(metrics=False) if isinstance(event, Artifact)]


def find(history: History, name: str, step: int | None) -> Files:
    """Returns the file or folder of that name as it was logged at the step, by default its last."""
    every, name = logged(history), name.removesuffix("/")
    named = [each for each in every if each.name == name or each.name.startswith(f"{name}/")]
    if not named:
        known = {each.name.partition("/")[0] for each in every} | {each.name for each in every}
        run = location_of(history.dir)
        raise UsageError(f"{run} has no artifact {name!r}; {choices(name, known)}")
    steps = sorted({each.step for each in named})
    if step is not None and step not in steps:
        listed = ", ".join(map(str, steps[-20:]))
        raise UsageError(f"{name!r} was not logged at step {step}; its latest steps are {listed}")
    step = steps[-1] if step is None else step
    files = {each.name[len(name) + 1 :]: each for each in named if each.step == step}
    return {"": files[""]} if "" in files else files


def checksum(files: Files) -> str:
    """Returns a file's SHA-256, or for a folder that of its files' paths and checksums."""
    if "" in files:
        return PurePosixPath(files[""].path).name.partition(".")[0]
    listing = "".join(f"{checksum({'': files[path]})}  {path}\n" for path in sorted(files))
    return hashlib.sha256(listing.encode()).hexdigest()


def file_name(name: str) -> str:
    """Returns what a copy of the artifact is called."""
    last = PurePosixPath(name.replace("\0", "")).name
    return "artifact" if last in ("", "..") else last


def copy_out(run_dir: Path, files: Files, target: Path, *, replace: bool) -> None:
    """Puts the files at ``target``. One that is there and differs is an error, unless ``replace``."""
    # A name is data, so it must not lead out of the target.
    paths = {inside(target, path): each for path, each in files.items()}
    wanted = {path: each for path, each in paths.items() if not _holds(path, each)}
    if not replace and (taken := next((path for path in wanted if path.exists()), None)):
        raise UsageError(f"{taken} exists and differs; remove it, or give another place")
    for path, each in wanted.items():
        with _intact(run_dir, each).open("rb") as source, replacing(path) as copy:
            shutil.copyfileobj(source, copy)


def _holds(path: Path, artifact: Artifact) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == checksum({"": artifact})


def _intact(run_dir: Path, artifact: Artifact) -> Path:
    stored = inside(run_dir, artifact.path)
    if artifact.path.startswith(f"{MEDIA_DIR}/"):
        fetch_file(run_dir, artifact.path)
        if _holds(stored, artifact):
            return stored
        if url_of(run_dir, "fetched"):
            stored.unlink(missing_ok=True)  # so that the next try fetches it again
    raise LogError(
        f"{artifact.name!r} of {location_of(run_dir)} is missing, or does not match its checksum; "
        f"restore {artifact.path} from a copy of the run"
    )
