"""The container for what the page gets of a run, and the limits on its size."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar

from tracker._report.curves import Curve, Window
from tracker._report.plain import digest, to_json

_Item = TypeVar("_Item")
JSON = "application/json"
#: The sizes of a text's forms, from the fullest to the smallest.
CHARACTERS = (2_000_000, 200_000, 20_000, 2000)


class Content(NamedTuple):
    media_type: str
    data: bytes


def as_json(**data: object) -> Content:
    return Content(JSON, to_json(data))


#: Reads an attachment, and yields it in full and then in smaller forms. It may raise ``LogError``.
#: One that covers many steps keeps more of those in the windows.
Forms = Callable[[Sequence[Window]], Iterator[Content]]
#: What someone is looking at in a run: for a curve's or an attachment's key, the steps on show.
Focus = Mapping[str, Sequence[Window]]


@dataclass(frozen=True)
class Limits:
    """Sets how many items of each kind the page gets for one run."""

    metrics: int = 20_000
    readings: int = 5000
    branches: int = 5000
    client_lines: int = 1000
    client_values: int = 100
    config_keys: int = 2000
    config_characters: int = 20_000
    passes: int = 20_000
    artifacts: int = 20_000
    epochs: int = 2000
    events_of_a_kind: int = 1000
    kinds: int = 40
    clients: int = 1000
    names_of_a_kind: int = 1000
    steps_of_a_name: int = 5000

    def fewer_curves(self) -> Self:
        most = self.metrics * 3 // 4
        shares = {"readings": 3, "branches": 3, "client_lines": 8, "client_values": 8}
        fewer = {name: min(getattr(self, name), most // share) for name, share in shares.items()}
        return replace(self, metrics=most, **fewer)

    def less_text(self) -> Self:
        halved = ("config_keys", "epochs", "passes", "artifacts", "events_of_a_kind", "clients")
        fewer = {name: getattr(self, name) // 2 for name in halved}
        return replace(self, config_characters=max(300, self.config_characters // 2), **fewer)


@dataclass
class Part:
    """Holds data for the page, the curves and attachments that it names, and what was left out."""

    data: dict[str, Any] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)
    attachments: dict[str, Forms] = field(default_factory=dict)
    #: Curves of one family are drawn together, so they must keep the same steps.
    families: dict[str, str] = field(default_factory=dict)
    #: The paths of the files that can be downloaded, relative to the run.
    files: dict[str, str] = field(default_factory=dict)
    omissions: list[str] = field(default_factory=list)

    def add_curve(self, curve: Curve, *names: object, family: str = "") -> str:
        """Adds a curve under a key made from its names, which stays the same as a live run grows."""
        self.curves[key := digest(repr(names))] = curve
        self.families[key] = family or key
        return key

    def offer(self, path: str) -> str:
        self.files[key := digest(path)] = path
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
