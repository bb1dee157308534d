"""Which runs make up a setting's score. The terminal and the browser view both follow this.

Runs whose configs differ only in their seeds are a group, in which each seed counts once.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tracker._record.summary import Summary
from tracker._view.configs import identity
from tracker._view.seeds import Experiment, experiment, group_labels

_TRAINING_LOSSES = ("loss", "train/loss", "train_loss")


@dataclass(frozen=True)
class SeedGroup:
    #: The setting, as text that is the same for all its seeds.
    identity: str
    label: str
    #: All its runs by name, and why some of them do not count.
    runs: Sequence[str]
    left_out: Mapping[str, str]


def diverged(run: Summary) -> bool:
    """Whether its goal or its training loss ended as no number. Its best value then says little."""
    names = [*_TRAINING_LOSSES, *([run.goal.name] if run.goal else [])]
    return any(not math.isfinite(run.metrics[name].last) for name in names if name in run.metrics)


def seed_groups(
    runs: Mapping[str, Summary], experiments: Sequence[Experiment] | None = None
) -> list[SeedGroup]:
    """Returns the settings that have at least two seeds. ``experiments`` saves splitting the configs."""
    split = dict(zip(runs, experiments or map(experiment, runs.values()), strict=True))
    found: dict[str, dict[str, str]] = {}
    for name, (hyperparameters, seeds) in split.items():
        if seeds:
            found.setdefault(identity(hyperparameters), {})[name] = identity(seeds)
    found = {key: seeds for key, seeds in found.items() if len(set(seeds.values())) > 1}
    members = [list(seeds) for seeds in found.values()]
    labels = group_labels(members, runs, [split[first][0] for first, *_ in members])
    return [
        SeedGroup(key, label, list(seeds), _left_out(seeds, runs))
        for (key, seeds), label in zip(found.items(), labels, strict=True)
    ]


def pooled(label: str, runs: Mapping[str, Summary]) -> SeedGroup:
    """Makes one group of any runs, in which each seed of each setting counts once."""
    split = {name: experiment(run) for name, run in runs.items()}
    seeds = {name: identity(list(each)) if each[1] else name for name, each in split.items()}
    return SeedGroup(label, label, list(runs), _left_out(seeds, runs))


def _left_out(seeds: Mapping[str, str], runs: Mapping[str, Summary]) -> dict[str, str]:
    """A reason names no other run, since a saved page may hold this one without it."""
    by_id = {runs[name].id: name for name in seeds}

    def origin(name: str) -> str:
        """A fork shares its parent's history, so it is the same seed even if it was given another."""
        passed = {name}
        while (parent := runs[name].parent) and by_id.get(parent.run_id, name) not in passed:
            passed.add(name := by_id[parent.run_id])
        return name

    def preference(name: str) -> tuple[bool, bool, bool, float]:
        run = runs[name]
        return (
            run.status != "finished",
            _is_cut_short(run),
            origin(name) != name,
            -(run.started or 0),
        )

    counted: dict[str, str] = {}
    reasons = {}
    for name in sorted(seeds, key=preference):
        if counted.setdefault(seeds[origin(name)], name) != name:
            is_fork = origin(name) != name
            cause = runs[name].state if _is_cut_short(runs[name]) else "another run has its seed"
            reasons[name] = "a fork" if is_fork else str(cause)
    # A seed that stopped early has no score yet, but one that diverged speaks against the setting.
    if not all(_is_cut_short(runs[name]) for name in counted.values()):
        for name in counted.values():
            if _is_cut_short(runs[name]) and not diverged(runs[name]):
                reasons[name] = str(runs[name].state)
    return reasons


def _is_cut_short(run: Summary) -> bool:
    return run.status in ("failed", "killed")
