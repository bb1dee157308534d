"""Tries a range of seeds, and lists the failures by trait."""

import sys
from collections import Counter, defaultdict

import click

from benchmarks._scripts.generator import generate
from benchmarks._scripts.judging import Trial, try_scripts
from benchmarks._scripts.part import Outcome


def _by_trait(trials: list[Trial]) -> list[str]:
    """The traits that fail most often come first, since those are the likely causes."""
    totals = Counter(trait for trial in trials for trait in trial.script.traits)
    failures = defaultdict(list)
    for trial in trials:
        for trait in trial.script.traits if trial.failed else ():
            failures[trait].append(str(trial.script.seed))
    order = sorted(failures, key=lambda trait: -len(failures[trait]) / totals[trait])
    return [f"{len(failures[t]):4}/{totals[t]:<4} {t}: {' '.join(failures[t][:12])}" for t in order]


@click.command()
@click.argument("first", type=click.IntRange(min=0))
@click.argument("end", type=int, required=False)
@click.option("--trait", "traits", multiple=True, help="Only scripts that have this trait.")
@click.option("--without", multiple=True, help="Only scripts that lack this trait.")
@click.option("--jobs", type=click.IntRange(min=1), help="Scripts at a time: one for each core.")
@click.option("--show", is_flag=True, help="Print the scripts, and run nothing.")
def main(
    first: int,
    end: int | None,
    traits: tuple[str, ...],
    without: tuple[str, ...],
    jobs: int | None,
    show: bool,
) -> None:
    """Stop and resume the scripts from seed FIRST up to END, or that one alone.

    A single script that fails is printed. The exit code is 1 if any fails.
    """
    scripts = [
        script
        for script in map(generate, range(first, first + 1 if end is None else end))
        if set(traits) <= set(script.traits) and set(without).isdisjoint(script.traits)
    ]
    if not scripts:
        raise click.UsageError("no script in that range has those traits")
    if show:
        click.echo("\n".join(map(str, scripts)))
        return
    trials = []
    for trial in try_scripts(scripts, jobs):
        trials.append(trial)
        if trial.failed:
            click.echo(f"{trial.script}\n{trial}" if len(scripts) == 1 else trial)
    if len(scripts) > 1 and (lines := _by_trait(trials)):
        click.echo("\n".join(["\nFailures by trait, with their first seeds:", *lines, ""]))
    counts = Counter(trial.outcome for trial in trials)
    click.echo(", ".join(f"{counts[outcome]} {outcome}" for outcome in Outcome))
    sys.exit(any(trial.failed for trial in trials))


if __name__ == "__main__":
    main()
