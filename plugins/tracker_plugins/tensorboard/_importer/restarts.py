"""Decides which points survive a restart, in the way that TensorBoard's default loader does.

For each tag, a point at step s drops the earlier points at s and later. A step that merely repeats
within one file is no restart, nor is a score given to ``add_hparams``.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tracker_plugins.tensorboard._importer.values import hyperparameters, read_values

_MAX_NAMED = 20


def find_survivors(
    files: Sequence[Path], origin: str, problems: list[str]
) -> tuple[dict[Path, bytearray], dict[str, Any]]:
    """Returns a flag for each value of each file that says if it survives, and the config."""
    survives = {path: bytearray() for path in files}
    flags = list(survives.values())
    # For each series, three numbers per surviving point: its step, its file and its index there.
    series: dict[tuple[str, str], array[int]] = defaultdict(lambda: array("q"))
    config: dict[str, Any] = {}
    kinds: dict[str, str] = {}
    restarted: Counter[str] = Counter()
    skipped_scores: Counter[str] = Counter()
    for number, path in enumerate(survives):
        scores: set[str] = set()  # add_hparams names its scores, and then writes each once
        for record, values in read_values(path, kinds, problems):
            for kind, value in values:
                if kind == "hparams":
                    settings, named = hyperparameters(value)
                    config |= settings
                    scores |= named
                    survives[path].append(False)
                    continue
                points = series[kind, value.tag]
                is_score = value.tag in scores
                scores.discard(value.tag)
                if is_score and points and points[-3] >= record.step:
                    skipped_scores[value.tag] += 1
                    survives[path].append(False)
                    continue
                repeats = bool(points) and (points[-3], points[-2]) == (record.step, number)
                while not repeats and points and points[-3] >= record.step:
                    flags[points[-2]][points[-1]] = False
                    del points[-3:]
                    restarted[value.tag] += 1
                points.extend((record.step, number, len(survives[path])))
                survives[path].append(True)
    if restarted:
        problems.append(
            f"{origin}: dropped {_counted(restarted, 'point')}. The step went back, which counts "
            "as a restart, as in TensorBoard; to keep every point, log with a step that only rises"
        )
    if skipped_scores:
        problems.append(
            f"{origin}: left out {_counted(skipped_scores, 'add_hparams score')}, to keep the curve "
            "of the same name"
        )
    return survives, config


def _counted(counts: Counter[str], noun: str) -> str:
    each = listed([f"{count:,} of {tag!r}" for tag, count in counts.most_common()])
    return f"{counts.total():,} {noun}{'s' * (counts.total() != 1)} ({each})"


def listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MAX_NAMED:,} more" if len(items) > _MAX_NAMED else ""
    return ", ".join(items[:_MAX_NAMED]) + more
