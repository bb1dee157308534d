"""Implements ``tracker import --rename``, which gives imported metrics other names."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from tracker._cli._importing import Read
from tracker._record.record import load
from tracker._shared.text import choices
from tracker.errors import UsageError
from tracker.events import End, Event, Goal, Metrics, Tags

#: A tag named by this prefix and a metric's new name holds its old name.
_TAG = "imported.renamed."


class Renames:
    """Owns the renames that were asked for, and the names that the source has used so far."""

    def __init__(self, flags: Sequence[str]) -> None:
        self._new: dict[str, str] = {}
        self._seen: set[str] = set()
        for flag in flags:
            old, _, new = (part.strip() for part in flag.rpartition("="))
            if not (old and new):
                raise UsageError(f"--rename {flag!r} is not OLD=NEW, as in val_loss=valid/loss")
            if self._new.setdefault(old, new) != new:
                raise UsageError(f"--rename gives {old!r} two new names; keep one")

    def applied_to(self, read: Read) -> Read:
        def renamed(keep: Callable[[Path], str]) -> Iterator[Event]:
            return self._apply(read(keep))

        return renamed

    def _apply(self, events: Iterable[Event]) -> Iterator[Event]:
        origins: dict[str, str] = {}
        for event in events:
            if isinstance(event, Metrics) and self._new:
                values = {
                    self._new_name(old, origins): value for old, value in event.values.items()
                }
                event = event.model_copy(update={"values": values})
            elif isinstance(event, Goal):
                event = event.model_copy(update={"name": self._new.get(event.name, event.name)})
            elif isinstance(event, Tags):  # those of an earlier import would pass for this one's
                tags = {key: text for key, text in event.tags.items() if not key.startswith(_TAG)}
                event = event.model_copy(update={"tags": tags})
            elif isinstance(event, End):
                tags = {_TAG + new: old for new, old in origins.items() if new != old}
                if tags:
                    yield Tags(step=event.step, time=event.time, tags=tags)
            yield event

    def _new_name(self, old: str, origins: dict[str, str]) -> str:
        self._seen.add(old)
        new = self._new.get(old, old)
        if (other := origins.setdefault(new, old)) != old:
            raise UsageError(
                f"{other!r} and {old!r} would both be {new!r}; --rename one to something else"
            )
        return new

    def check_present(self, folder: Path) -> None:
        """Raises if a run that was imported earlier lacks a new name that is asked for now."""
        if not self._new:
            return
        record = load(folder)
        held = {record.tags.get(_TAG + name, name): name for name in record.names}
        self._seen.update(held)
        for old, name in held.items():
            if (new := self._new.get(old, name)) != name:
                raise UsageError(
                    f"it is already in {folder}, with {name!r} for {new!r}; "
                    "delete that folder and import again, or give another --into"
                )

    def unused(self) -> list[str]:
        return [
            f"--rename: no run has the metric {old!r}; {choices(old, sorted(self._seen))}"
            for old in self._new
            if old not in self._seen
        ]
