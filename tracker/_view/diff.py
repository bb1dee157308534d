"""Finds where two runs part, for ``tracker diff``."""

import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args

from tracker._log.history import History
from tracker._record.record import Record
from tracker._shared.config import flatten
from tracker._shared.files import inside, read_small
from tracker._view.configs import config_differences, setting, without_own_folder
from tracker._view.differences import ROUNDING, compare, describe
from tracker.errors import TrackerError
from tracker.events import Alert, Config, Fingerprint

#: At one step, each of these can cause those after it.
Cause = Literal["config", "data", "rng", "state", "metric"]
_MOST_LISTED = 8


class Finding(NamedTuple):
    """The first step at which the runs differ in one respect."""

    step: int
    cause: Cause
    message: str
    #: What differs, for programs: keys, a rank, a generator, an object and block, or a metric.
    details: dict[str, Any]


class Side:
    """Holds what is compared of one run."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.config = without_own_folder(flatten(record.config), record.dir)
        self.configs: list[Config] = []
        self.drifts: list[Alert] = []
        self.method = 0
        self.batches: dict[int, list[str]] = {}
        self.rng: dict[int, dict[tuple[int, str], str]] = {}
        self.state: dict[int, dict[tuple[str, str], str]] = {}
        for event in History(record.dir).events(metrics=False):
            if isinstance(event, Fingerprint):
                self._add(event)
            elif isinstance(event, Config):
                self.configs.append(event)
            elif isinstance(event, Alert) and event.kind == "replica_drift":
                self.drifts.append(event)

    def _add(self, event: Fingerprint) -> None:
        # Of a run that was resumed after an upgrade, only the later digests count.
        if event.method != self.method:
            self.method, self.batches, self.rng, self.state = event.method, {}, {}, {}
        if event.batches:
            self.batches[event.step] = event.batches
        if event.rng:
            ranks = enumerate(event.rng)
            self.rng[event.step] = {(r, k): v for r, own in ranks for k, v in own.items()}
            objects = event.state.items()
            self.state[event.step] = {(o, k): v for o, own in objects for k, v in own.items()}

    def uses(self, generator: tuple[int, str]) -> bool:
        """A generator that nothing draws from may be unseeded, and that changes nothing."""
        return len({each.get(generator) for each in self.rng.values()}) > 1

    def step_of(self, key: str) -> int:
        """Returns the step from which a config key has had its present value."""
        step = 0
        for earlier, later in zip(self.configs, self.configs[1:], strict=False):
            if flatten(earlier.values).get(key) != flatten(later.values).get(key):
                step = later.step
        return step


def have_fingerprints(a: Side, b: Side) -> bool:
    return bool(a.batches and b.batches) and a.method == b.method


def findings(a: Side, b: Side) -> tuple[list[Finding], list[str]]:
    """Returns each respect's first difference, earliest first, and the timings that were left out."""
    metric, readings = _metrics(a.record, b.record)
    digests = [_data(a, b), _rng(a, b), _state(a, b)] if a.method == b.method else []
    found = filter(None, [_config(a, b), *digests, metric])
    return sorted(found, key=lambda each: (each.step, get_args(Cause).index(each.cause))), readings


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return "; ".join(items[:_MOST_LISTED]) + more


def _changes(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: " -> ".join(setting(values[i]) if i in values else "(absent)" for i in (0, 1))
        for key, values in config_differences([a, b]).items()
    }


def _config(a: Side, b: Side) -> Finding | None:
    if not (changes := _changes(a.config, b.config)):
        return None
    step = min(max(a.step_of(key), b.step_of(key)) for key in changes)
    message = _listed([f"{key}: {change}" for key, change in changes.items()])
    return Finding(step, "config", message, {"keys": list(changes)})


def _data(a: Side, b: Side) -> Finding | None:
    for step in sorted(a.batches.keys() & b.batches.keys()):
        if (own := a.batches[step]) != (other := b.batches[step]):
            rank = next((r for r in range(min(len(own), len(other))) if own[r] != other[r]), 0)
            where = f" on rank {rank}" if max(len(own), len(other)) > 1 else ""
            return Finding(step, "data", f"the batch differs{where}", {"rank": rank})
    return None


def _differing(a: Mapping[int, Any], b: Mapping[int, Any]) -> Iterator[tuple[int, list[Any], str]]:
    """Yields each step that both have, the keys that differ there, and when they last agreed."""
    since = ""
    for step in sorted(a.keys() & b.keys()):
        yield step, [key for key, own in a[step].items() if b[step].get(key, own) != own], since
        since = f" (the same at step {step:,})"


def _rng(a: Side, b: Side) -> Finding | None:
    generators = {key for each in a.rng.values() for key in each}
    used = {key for key in generators if a.uses(key) or b.uses(key)}
    for step, keys, since in _differing(a.rng, b.rng):
        for rank, name in (key for key in keys if key in used):
            message = f"the {name} generator differs{f' on rank {rank}' if rank else ''}{since}"
            return Finding(step, "rng", message, {"generator": name, "rank": rank})
    return None


def _state(a: Side, b: Side) -> Finding | None:
    for step, keys, since in _differing(a.state, b.state):
        if keys:
            message = _listed([f"{name}, block {block}" if block else name for name, block in keys])
            details = {"object": keys[0][0], "block": keys[0][1]}
            return Finding(step, "state", message + since, details)
    return None


def _metrics(a: Record, b: Record) -> tuple[Finding | None, list[str]]:
    names = sorted(set(a.names) & set(b.names))
    span, differences, readings = compare(
        *({name: each.metric(name).to_numpy()[::2] for name in names} for each in (a, b))
    )
    if differences:
        first = differences[0]
        size = ", which is of rounding size" if first.size <= ROUNDING else ""
        message = describe(first, "in A", "in B") + size
        return Finding(first.step, "metric", message, {"metric": first.name}), readings
    if span is None and (a.names or b.names):
        return Finding(0, "metric", "the runs have no metric at the same step", {}), readings
    if a.step != b.step:
        message = f"only {'A' if a.step > b.step else 'B'} goes on, to step {max(a.step, b.step):,}"
        return Finding(min(a.step, b.step) + 1, "metric", message, {}), readings
    return None, readings


def environment_differences(a: Record, b: Record) -> dict[str, str] | None:
    """Compares the code, packages and hardware. It is None unless both have a provenance record."""
    own, other = _environment(a), _environment(b)
    return None if own is None or other is None else _changes(own, other)


def _environment(record: Record) -> dict[str, Any] | None:
    try:
        files = inside(record.dir, "provenance").glob("[0-9]*/provenance.json")
        latest = max(int(file.parent.name) for file in files)

        def read(name: str) -> str:
            path = inside(record.dir, f"provenance/{latest}/{name}")
            return read_small(path).decode(errors="replace") if path.exists() else ""

        details, patch = json.loads(read("provenance.json")), read("diff.patch")
        git = details["git"] or {}
        edited = dict.fromkeys(git.get("changed", ()), "edited")
        hardware = ("host", "platform", "cpus", "gpus", "world_size")
        return {
            "code": {"commit": git.get("commit"), **edited, **_changed_files(patch)},
            "python": details["python"]["version"],
            "package": dict(line.partition("==")[::2] for line in read("packages.txt").split()),
            "hardware": {key: details.get(key) for key in hardware},
            "variable": {k: v for k, v in details["environment"].items() if k != "SLURM_JOB_ID"},
        }
    except (TrackerError, OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def _changed_files(patch: str) -> dict[str, str]:
    parts = [part.partition("\n") for part in f"\n{patch}".split("\ndiff --git ")[1:]]
    return {
        head.rpartition(" b/")[2]: f"edit {zlib.crc32(body.encode()):08x}"
        for head, _, body in parts
    }
