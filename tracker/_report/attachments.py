"""Lists what a run logged besides numbers, as albums of frames that are read only when needed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from tracker import events
from tracker._report import files
from tracker._report.parts import JSON, Content, Forms, Limits, Part
from tracker._report.plain import evenly_spaced, line, lines_of, to_json
from tracker._shared.thin import thin

_PER_STEP = 8
#: The sizes of an attachment's forms, from the fullest to the smallest.
_COLUMNS = (400, 100, 25, 8)
_CHARACTERS = (2_000_000, 200_000, 20_000, 2000)
_NOUNS = {"audio": "sounds", "layers": "maps of layers", "output": "printed outputs"}

_Framed = events._MediaFile | events.Text


def plural(kind: str) -> str:
    return _NOUNS.get(kind, f"{kind}s")


class Attachments:
    """Accumulates a run's media, texts, tables, histograms, layers and printed output."""

    def __init__(self, run_dir: Path) -> None:
        self._dir = run_dir
        self._named: defaultdict[str, defaultdict[str, list[Any]]] = defaultdict(
            lambda: defaultdict(list)
        )

    def apply(self, event: events.Event) -> None:
        if isinstance(event, events._Media) and not isinstance(event, events.Artifact):
            self._named[event.type][event.name].append(event)
        elif isinstance(event, events.Layers):
            for reading, values in event.values.items():
                row = dict(zip(event.blocks, values, strict=False))
                self._named["layers"][f"{event.name}/{reading}"].append((event.step, row))
        elif isinstance(event, events.Output):
            self._named["output"]["output"].append(event)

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
            for event in by_step[step][-_PER_STEP:]
        ]

    def _forms(self, event: _Framed) -> Forms:
        if isinstance(event, events.Text):
            return partial(_text, event.text)
        readers = {"image": files.picture, "table": files.table}
        return partial(readers.get(event.type, files.clip), self._dir, event.path)


def _identity(event: _Framed) -> str:
    return event.text if isinstance(event, events.Text) else event.path


def _json(**data: object) -> Content:
    return Content(JSON, to_json(data))


def _text(text: str) -> Iterator[Content]:
    for most in _CHARACTERS:
        yield _json(text=lines_of(text[:most]), cut=max(0, len(text) - most))


def _output(printed: Sequence[events.Output]) -> Iterator[Content]:
    """Keeps the end, where a failure shows."""
    pieces = [
        (stream, "".join(event.text for event in run))
        for stream, run in groupby(printed, lambda event: event.stream)
    ]
    total = sum(len(text) for _, text in pieces)
    for most in _CHARACTERS:
        kept, room = [], most
        for stream, text in reversed(pieces):
            if room > 0:
                kept.append({"stream": stream, "text": lines_of(text[-room:])})
                room -= len(text)
        yield _json(pieces=kept[::-1], cut=max(0, total - most))


def _histograms(logged: Sequence[events.Histogram]) -> Iterator[Content]:
    by_step = {each.step: each for each in logged if len(each.edges) == len(each.counts) + 1}
    for most in _COLUMNS:
        chosen = (by_step[step] for step in evenly_spaced(sorted(by_step), most))
        columns = [each.model_dump(exclude={"type", "name", "time"}) for each in chosen]
        yield _json(columns=columns, total=len(by_step))


def _layers(logged: Sequence[tuple[int, dict[str, float | None]]]) -> Iterator[Content]:
    """Of too many steps it keeps those where the greatest reading peaks or is no number."""
    by_step = dict(logged)
    steps = sorted(by_step)
    blocks = list(dict.fromkeys(block for row in by_step.values() for block in row))
    peaks = [np.max([v for v in by_step[s].values() if v is not None] or [0.0]) for s in steps]
    for most in _COLUMNS:
        chosen = [steps[i] for i in thin(np.array(peaks), most).tolist()]
        values = [[by_step[step].get(block) for block in blocks] for step in chosen]
        yield _json(blocks=list(map(line, blocks)), steps=chosen, values=values, total=len(steps))


#: These kinds are shown over all their steps at once.
_WHOLE: dict[str, Any] = {"histogram": _histograms, "layers": _layers, "output": _output}
