"""Lists what a run logged besides numbers, as albums of frames that are read only when needed."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tracker import events
from tracker._report import files, maps
from tracker._report.output import printed
from tracker._report.parts import CHARACTERS, Content, Forms, Limits, Part, as_json
from tracker._report.plain import evenly_spaced, line, lines_of

_NOUNS = {"audio": "sounds", "layers": "maps of layers", "output": "printed outputs"}

_Framed = events._MediaFile | events.Text


def plural(kind: str) -> str:
    return _NOUNS.get(kind, f"{kind}s")


class Attachments:
    """Accumulates a run's media, texts, tables, histograms, layers and printed output."""

    def __init__(self, run_dir: Path) -> None:
        self._dir = run_dir
        self._histograms: Counter[tuple[str, int]] = Counter()
        self._named: defaultdict[str, defaultdict[str, list[Any]]] = defaultdict(
            lambda: defaultdict(list)
        )

    def apply(self, event: events.Event, chapter: int | None) -> None:
        if isinstance(event, events.Histogram):
            # A map has one column for a step, so a step's further histograms get further maps.
            self._histograms[event.name, event.step] += 1
            place = self._histograms[event.name, event.step]
            self._named[event.type][event.name + f" #{place}" * (place > 1)].append(event)
        elif isinstance(event, events._Media):
            self._named[event.type][event.name].append(event)
        elif isinstance(event, events.Layers):
            for reading, values in event.values.items():
                row = dict(zip(event.blocks, values, strict=False))
                self._named["layers"][f"{event.name}/{reading}"].append((event.step, row))
        elif isinstance(event, events.Output):
            self._named["output"]["output"].append((chapter, event))

    def describe(self, part: Part, limits: Limits) -> list[dict[str, Any]]:
        albums = []
        for kind, by_name in self._named.items():
            names = part.first(list(by_name), limits.names_of_a_kind, f"names of {plural(kind)}")
            for name in names:
                logged = by_name[name]
                if kind in _WHOLE:
                    key = part.attach(partial(_WHOLE[kind], logged), kind, name)
                    frames = [{"step": 0, "id": key, "events": len(logged)}]
                else:
                    frames = self._frames(part, logged, limits.steps_of_a_name)
                    part.count(len(frames), len(logged), f"{plural(kind)} named {line(name, 80)}")
                albums.append({"kind": kind, "name": line(name), "frames": frames})
        return albums

    def _frames(self, part: Part, logged: Sequence[_Framed], limit: int) -> list[dict[str, Any]]:
        by_step: defaultdict[int, list[_Framed]] = defaultdict(list)
        for event in logged:
            by_step[event.step].append(event)
        return [
            {
                "step": step,
                "id": part.attach(self._forms(event), event.type, _identity(event)),
                "width": getattr(event, "width", 0),
                "animated": isinstance(event, events.Video) and files.is_gif(event.path),
            }
            for step in evenly_spaced(sorted(by_step), limit)
            for event in by_step[step]
        ]

    def _forms(self, event: _Framed) -> Forms:
        if isinstance(event, events.Text):
            return lambda _: _text(event.text)
        read = {"image": files.picture, "table": files.table}.get(event.type, files.clip)
        return lambda _: read(self._dir, event.path)


def _identity(event: _Framed) -> str:
    return event.text if isinstance(event, events.Text) else event.path


def _text(text: str) -> Iterator[Content]:
    for most in CHARACTERS:
        yield as_json(text=lines_of(text[:most]), cut=max(0, len(text) - most))


#: These kinds are shown over all their steps at once.
_WHOLE: dict[str, Any] = {
    "histogram": maps.histograms,
    "layers": maps.layers,
    "output": lambda logged, _: printed(logged),
}
