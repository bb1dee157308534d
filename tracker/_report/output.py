"""Gathers what a run printed, by attempt, rank, stream and step."""

from collections.abc import Iterator
from itertools import groupby

from tracker._report.parts import CHARACTERS, Content, as_json
from tracker._report.plain import lines_of
from tracker.events import Output


def printed(logged: list[tuple[int | None, Output]]) -> Iterator[Content]:
    """Each event comes with its chapter's number. Smaller forms keep the end, where a failure shows."""
    grouped = groupby(logged, lambda pair: (pair[0], pair[1].rank, pair[1].stream, pair[1].step))
    pieces = [(key, "".join(event.text for _, event in pairs)) for key, pairs in grouped]
    total = sum(len(text) for _, text in pieces)
    for most in CHARACTERS:
        kept, room = [], most
        for key, text in reversed(pieces):
            if room > 0:
                kept.append([*key, lines_of(text[-room:])])
                room -= len(text)
        yield as_json(pieces=kept[::-1], cut=max(0, total - most))
