"""Where two runs of the same steps part, by their evidence and by their logged values."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tracker._log.columns import Columns
from tracker._log.history import History
from tracker._log.reader import read_events
from tracker._record.resumes import Difference, in_state, in_value
from tracker._shared.direction import OVER_RANKS
from tracker.events import Evidence

#: How each global generator is seeded, by the name of its reading.
SEEDS = {
    "the torch generator": "torch.manual_seed(0)",
    "the cuda generator": "torch.manual_seed(0)",
    "the numpy generator": "numpy.random.seed(0)",
    "the python generator": "random.seed(0)",
}


class Steps(NamedTuple):
    """What the surviving history of a run has of some steps."""

    #: By its step, and whether it is from after that step.
    evidence: dict[tuple[int, bool], Evidence]
    values: dict[str, dict[int, float]]

    @property
    def last(self) -> int:
        return max((step for step, is_after in self.evidence if is_after), default=0)

    @property
    def causes(self) -> list[str]:
        """What a resume has named as the likely causes of a difference."""
        return [*dict.fromkeys(cause for each in self.evidence.values() for cause in each.causes)]


def read(run_dir: Path, after: int, last: int) -> Steps:
    history = History(run_dir)
    evidence, values, rules = {}, {}, history.rules()
    for number, attempt in history.attempts.items():
        rule = rules[number]
        for at, _, event in read_events(
            attempt.path, 0, attempt.size, history.damage, metrics=False
        ):
            if not (isinstance(event, Evidence) and after < event.step <= last):
                continue
            if rule.keeps(at, event.step, rule.last_step):
                evidence[event.step, not event.before] = event
    columns = Columns(history)
    for name in columns.digest().metrics:
        steps, numbers = columns.array(name, "steps"), columns.array(name, "values")
        wanted = (steps > after) & (steps <= last) & (not name.startswith(OVER_RANKS))
        # A step's first value counts, since a later one may come after the rehearsal has ended.
        values[name] = dict(
            zip(steps[wanted][::-1].tolist(), numbers[wanted][::-1].tolist(), strict=True)
        )
    return Steps(evidence, values)


def differences(then: Steps, now: Steps) -> Iterator[tuple[bool, Difference]]:
    """Yields each difference in the evidence, and whether it is from after its step.

    A generator that nothing draws from differs between any two starts, so it alone is no sign.
    """
    for key in sorted(then.evidence.keys() & now.evidence.keys()):
        own = then.evidence[key]
        state = {name: reading for name, reading in own.state.items() if name not in SEEDS}
        if found := in_state(own.model_copy(update={"state": state}), now.evidence[key]):
            yield key[1], found


def in_evidence(then: Steps, now: Steps) -> Difference | None:
    return next((found for _, found in differences(then, now)), None)


def in_values(then: Steps, now: Steps) -> dict[str, Difference]:
    """Returns the first difference of each name that has one."""
    found = {}
    for name, first in then.values.items():
        second = now.values.get(name, {})
        steps = sorted(first.keys() & second.keys())
        step = next((each for each in steps if repr(first[each]) != repr(second[each])), None)
        if step is not None:
            found[name] = in_value(name, step, first[step], second[step])
    return found


def missing_seeds(one: Steps, other: Steps) -> list[str]:
    """Returns the calls that seed the generators which differ at first, and are drawn from."""
    keys = sorted(one.evidence.keys() & other.evidence.keys())
    own, theirs = [one.evidence[key].state for key in keys], other.evidence[keys[0]].state
    differing = [k for k in own[0] if k in SEEDS and own[0][k] != theirs.get(k, own[0][k])]
    used = [name for name in differing if len({each.get(name) for each in own}) > 1]
    return [*dict.fromkeys(SEEDS[name] for name in used)]


def weights_stand_still(steps: Steps, after: int) -> bool:
    """Whether there are weights, and no step after that one has changed any."""
    states = [
        e.state for (step, is_after), e in steps.evidence.items() if is_after and step >= after
    ]
    names = {name for each in states for name in each if name.startswith("the weights ")}
    return bool(names) and all(len({each.get(name) for each in states}) == 1 for name in names)
