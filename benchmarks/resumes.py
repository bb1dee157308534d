"""What becomes of generated scripts that are stopped and resumed."""

from collections import Counter

import click

from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Results
from benchmarks._scripts.generator import generate
from benchmarks._scripts.judging import try_scripts
from benchmarks._scripts.part import Outcome

_NONE = Target("≤", 0)
_MOST_LISTED = 20


def measure(bench: Bench) -> Results:
    """Generated scripts, stopped and resumed."""
    trials = list(try_scripts(map(generate, range(bench.size(1000, 6)))))
    counts = Counter(trial.outcome for trial in trials)
    allowed = {outcome for trial in trials for outcome in trial.script.allowed}
    for outcome in Outcome:
        target = None if outcome in allowed else _NONE
        yield Figure(outcome.capitalize(), [counts[outcome]], "scripts", target)
    failures = [trial for trial in trials if trial.failed]
    needless = sum(trial.outcome in allowed for trial in failures)
    yield Figure("Refused or marked, where the script allows better", [needless], "scripts", _NONE)

    limited = sum(len(trial.script.allowed) > 1 for trial in trials)
    yield f"Of {len(trials):,} scripts, {limited} have a part that may keep them from being exact."
    if failures:
        click.echo(f"{failures[0].script}\n{failures[0]}", err=True)
        seeds = ", ".join(str(trial.script.seed) for trial in failures[:_MOST_LISTED])
        yield f"The first seeds to fail: {seeds}. `python -m benchmarks._scripts SEED` shows one."
