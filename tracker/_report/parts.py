"""The container for what the page gets of a run, and the limits on its size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar

from tracker._report.curves import Curve
from tracker._report.plain import digest

_Item = TypeVar("_Item")
JSON = "application/json"


class Content(NamedTuple):
    media_type: str
    data: bytes


#: Reads an attachment, and yields it in full and then in smaller forms. It may raise ``LogError``.
Forms = Callable[[], Iterator[Content]]


@dataclass(frozen=True)
class Limits:
    """Sets how many items of each kind the page gets for one run."""

    metrics: int = 20_000
    readings: int = 100
    client_lines: int = 30
    config_keys: int = 2000
    epochs: int = 2000
    events_of_a_kind: int = 1000
    kinds: int = 40
    clients: int = 1000
    names_of_a_kind: int = 1000
    steps_of_a_name: int = 5000

    def fewer_curves(self) -> Self:
        most = self.metrics * 3 // 4
        readings, lines = min(self.readings, most // 3), min(self.client_lines, most // 8)
        return replace(self, metrics=most, readings=readings, client_lines=lines)

    def less_text(self) -> Self:
        halved = ("config_keys", "epochs", "events_of_a_kind", "clients")
        return replace(self, **{name: getattr(self, name) // 2 for name in halved})


@dataclass
class Part:
    """Holds data for the page, the curves and attachments that it names, and what was left out."""

    data: dict[str, Any] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)
    attachments: dict[str, Forms] = field(default_factory=dict)
    omissions: list[str] = field(default_factory=list)

    def add_curve(self, curve: Curve, *names: str) -> str:
        """Adds a curve under a key made from its names, which stays the same as a live run grows."""
        self.curves[key := digest(repr(names))] = curve
        return key

    def attach(self, forms: Forms, *identity: object) -> str:
        """Adds an attachment under a key that changes only with ``identity``."""
        self.attachments[key := digest(repr(identity))] = forms
        return key

    def first(self, items: Sequence[_Item], limit: int, what: str) -> Sequence[_Item]:
        self.count(limit, len(items), what)
        return items[:limit]

    def count(self, limit: int, total: int, what: str) -> None:
        if total > limit:
            self.omissions.append(f"{limit:,} of {total:,} {what} are shown.")
