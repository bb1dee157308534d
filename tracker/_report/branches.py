"""Finds the points that rewinds and resumes have abandoned. They are still in the log."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial

import numpy as np

from tracker._log.columns import read_blocks
from tracker._log.history import History, Rule
from tracker._log.reader import Damage
from tracker._report.curves import Curve, Points


class _Unabridged(History):
    def rules(self) -> Mapping[int, Rule]:
        return dict.fromkeys(self.attempts, Rule())


def abandoned(history: History, attempts: Collection[int]) -> dict[tuple[int, str], Curve]:
    """Returns a curve for each of these attempts and each metric of which it has lost points."""
    rules = {n: rule for n, rule in history.rules().items() if n in attempts and rule != Rule()}
    if not rules:
        return {}
    whole = _Unabridged(history.dir, Damage(quiet=True))
    whole.attempts = {number: history.attempts[number] for number in rules}
    pieces: defaultdict[tuple[int, str], list[Points]] = defaultdict(list)
    for attempt, block in read_blocks(whole):
        rule, table = rules[attempt.number], block.table
        offsets = table.offsets.astype(np.int64) + block.outline.start
        for i, limit in enumerate(rule.step_limits("metrics", table.names)):
            own = slice(table.bounds[i], table.bounds[i + 1])
            lines = table.lines[own]
            if (lost := ~rule.keeps(offsets[lines], table.steps[lines], limit)).any():
                steps = table.steps[lines[lost]].astype(np.int64)
                points = steps, table.times[lines[lost]], table.values[own][lost]
                pieces[attempt.number, table.names[i]].append(points)
    return {
        key: Curve(sum(len(steps) for steps, _, _ in parts), partial(_joined, parts))
        for key, parts in pieces.items()
    }


def _joined(parts: list[Points]) -> Points:
    steps, times, values = map(np.concatenate, zip(*parts, strict=True))
    return steps, times, values
