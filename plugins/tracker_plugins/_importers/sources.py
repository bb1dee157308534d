"""What these importers share: finding files, naming their runs, and ending them."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from tracker import events
from tracker.errors import UsageError
from tracker.plugin import warn

CopyFile = Callable[[Path], str]
Found = tuple[events.Start, Callable[[CopyFile], Iterator[events.Event]]]
_MOST_NAMED = 20

sources_argument = click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")


def files_in(source: str, is_wanted: Callable[[str], bool]) -> list[Path]:
    """Returns the wanted files under a folder, following no link. Any other path is itself."""
    root = Path(os.path.abspath(os.path.expanduser(source)))
    if not root.is_dir():
        return [root]
    tree = os.walk(root, onerror=lambda error: warn(str(error)))
    found = (Path(folder, name) for folder, _, names in tree for name in names if is_wanted(name))
    return sorted(path for path in found if path.is_file())


def text_of(path: Path | str) -> str:
    return os.fsencode(path).decode(errors="replace")


def name_of(folder: Path, source: str) -> str:
    """Names a run by its folder's path from the source on."""
    above = Path(os.path.abspath(os.path.expanduser(source))).parent
    return text_of(str(folder.relative_to(above)) if above in folder.parents else folder.name)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it with that encoding") from None


def start_of(name: str, identity: str, time: float) -> events.Start:
    run_id = hashlib.sha256(os.fsencode(identity)).hexdigest()[:32]
    return events.Start(time=time, run_id=run_id, attempt=1, name=name)


def unreadable(name: str, error: UsageError) -> Found:
    """Stands in for a run, so that the command names the cause and goes on to the others."""

    def read(copy_file: CopyFile) -> Iterator[events.Event]:
        raise error

    return start_of(name, f"unreadable:{name}", 0), read


def from_text(path: Path, name: str, read: Callable[[str, float], Iterator[events.Event]]) -> Found:
    """A run in a file that has no id and no times. It is known by its text, and dated by the file."""
    try:
        text = read_text(path)
    except UsageError as error:
        return unreadable(name, error)
    time = path.stat().st_mtime
    start = start_of(name, f"{path.parent.name}\n{text}", time)
    return start, lambda copy_file: read(text, time)


def opening(
    path: Path, time: float, config: Mapping[str, Any], tags: Mapping[str, str] = {}
) -> Iterator[events.Event]:
    yield events.Config(time=time, values=dict(config))
    yield events.Tags(time=time, tags={**tags, "imported.from": text_of(path)})


def closing(problems: Iterable[str], end: events.End) -> Iterator[events.Event]:
    for problem in problems:
        warn(problem)
        yield events.Alert(step=end.step, time=end.time, kind="import", message=text_of(problem))
    yield end


def left_out(path: Path, why: str, names: Sequence[str]) -> list[str]:
    """Returns the problem to report, if there are any such names."""
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    listed = ", ".join(map(repr, names[:_MOST_NAMED])) + more
    return [f"{path}: left out {listed}, {why}"] if names else []
