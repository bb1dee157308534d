"""Finding and deleting the files of an ended run that its history does not need."""

from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from tracker._checkpoints import index, retention, storage
from tracker._log.format import MEDIA_DIR, file_of
from tracker._log.history import History
from tracker._log.metadata import read_metadata
from tracker._remote.fetching import delete_other_parts
from tracker._run.editing import open_to_edit
from tracker._shared.files import inside
from tracker._shared.urls import url_of


class Unneeded(NamedTuple):
    #: It is relative to the run folder.
    path: str
    size: int
    reason: str


def unneeded_files(run_dir: Path) -> list[Unneeded]:
    """Lists all checkpoints but the best and those that a resume needs, and abandoned media."""
    history = History(run_dir)
    listed = index.read_index(history)
    surviving = history.surviving(listed)
    needed = [
        index.best_of(surviving),
        *surviving[-1:],
        *filter(retention.serves_a_resume, surviving),
    ]
    if read_metadata(history).status(alive=False) != "finished":
        needed += [each for each in surviving if "final" not in each.roles][-1:]
        needed += [
            each for each in surviving if {*each.roles} - {"last", "best", "periodic", "final"}
        ]
    if needed[0] is None:
        needed += [each for each in surviving if "candidate" in each.roles]
    found, counted = [], {part.path for each in filter(None, needed) for part in each.parts}
    linked = {each.repeats or each.path for each in filter(None, needed)}
    for each in (each for each in listed if each not in needed):
        files = storage.files_of(each)[(each.repeats or each.path) in linked :]
        size = sum(file.size for file in files if file.path not in counted)
        counted.update(file.path for file in files)
        linked.add(each.repeats or each.path)
        reason = ", ".join(each.roles) if each in surviving else "abandoned"
        found.append(Unneeded(each.path, size, reason))
    used = set(map(file_of, history.events(metrics=False)))
    # A damaged line may name a file, and a URL's media are never deleted.
    if not history.damage.messages and not url_of(run_dir):
        for file in sorted(inside(run_dir, MEDIA_DIR).glob("*")):
            if (path := f"{MEDIA_DIR}/{file.name}") not in used and file.is_file():
                found.append(Unneeded(path, file.lstat().st_size, "abandoned"))
    return found


def prune(location: str | Path, agreed: Container[str]) -> int:
    """Deletes those of the ``agreed`` paths that are still unneeded, and returns their bytes."""
    with open_to_edit(location, feed_sinks=False) as run:
        going = {each.path: each.size for each in unneeded_files(run.dir) if each.path in agreed}
        listed = index.read_index(History(run.dir))
        checkpoints = {each.path for each in listed} & going.keys()
        if checkpoints:  # the index goes first, so that it never names a missing file
            index.write_index(run.dir, kept := [each for each in listed if each.path not in going])
            delete_other_parts(run.dir, {part.path for each in kept for part in each.parts})
        for path in going:
            if path in checkpoints:
                storage.delete(run.dir, path)
            else:
                (run.dir / path).unlink(missing_ok=True)
    return sum(going.values())
