"""The command. Tables go to standard output, as Markdown, and progress to standard error."""

import json
import tempfile
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from benchmarks import _machine
from benchmarks._figures import Figure, table
from benchmarks._harness import ROOT, Bench, WorkerError

#: Each is a module with ``measure(bench)``, whose docstring's first line is the table's title.
USUAL = (
    "call",
    "adapters",
    "startup",
    "defaults",
    "sinks",
    "follower",
    "checkpoint",
    "saving",
    "frozen",
    "variables",
    "resumes",
    "guard",
    "fit",
    "diagnosis",
    "ranks",
    "scale",
    "reading",
    "queries",
    "browser",
    "federated",
    "gpu",
)
ON_REQUEST = ("crash", "vanish", "faults")


@click.command(epilog=f"Benchmarks: {', '.join(USUAL)}. On request: {', '.join(ON_REQUEST)}.")
@click.argument("names", nargs=-1, type=click.Choice(USUAL + ON_REQUEST), metavar="[NAME]...")
@click.option("--all", "everything", is_flag=True, help="Add those that run on request.")
@click.option("--quick", is_flag=True, help="One round at toy size: it checks the code only.")
@click.option(
    "--json",
    "json_file",
    type=click.File("w", encoding="utf-8", lazy=False),
    help="Also write every round's numbers to this file.",
)
@click.option(
    "--peers",
    type=click.Path(file_okay=False, path_type=Path),
    default=ROOT / ".venv-peers",
    help="The peers' virtual environment: .venv-peers, which `make peers` builds.",
)
def main(
    names: tuple[str, ...], everything: bool, quick: bool, json_file: Any, peers: Path
) -> None:
    """Measure tracker beside its peers. Runs are written under TMPDIR."""
    chosen = USUAL + ON_REQUEST if everything else tuple(dict.fromkeys(names)) or USUAL
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as folder:
        installed = _machine.versions(_peer_names(), peers)
        bench = Bench(Path(folder).resolve(), quick, peers.absolute() / "bin/python", installed)
        machine = _machine.describe(bench.scratch, installed)
        click.echo("### Machine\n")
        click.echo("\n".join(f"- {name}: {text}" for name, text in machine.items()))
        if quick:
            click.echo(
                "\nA quick run is at toy size: its figures say nothing, and no target is judged."
            )
        results = {name: _run(bench, name) for name in chosen}

    if json_file:
        json.dump({"machine": machine, "quick": quick, "benchmarks": results}, json_file, indent=1)
    verdicts = [figure["met"] for result in results.values() for figure in result["figures"]]
    if not quick:
        click.echo(f"\nTargets: {verdicts.count(True)} met, {verdicts.count(False)} missed.")
    if failed := [name for name, result in results.items() if result["error"]]:
        raise click.ClickException(f"these did not run to the end: {', '.join(failed)}")


def _peer_names() -> list[str]:
    lines = (ROOT / "benchmarks/peers.txt").read_text().splitlines()
    return [line.partition("==")[0] for line in lines if line and not line.startswith("#")]


def _run(bench: Bench, name: str) -> dict[str, Any]:
    measure = import_module(f"benchmarks.{'_kills' if name == 'crash' else name}").measure
    click.echo(f"\n### {measure.__doc__.splitlines()[0].rstrip('.')}\n")
    figures: list[Figure] = []
    remarks: list[str] = []
    error, began = None, time.monotonic()
    bench.absent.clear()
    try:
        for item in measure(bench):
            if isinstance(item, Figure):
                figures.append(replace(item, target=None) if bench.quick else item)
            else:
                remarks.append(item)
    except WorkerError as failure:
        error = str(failure)
        remarks.append("This benchmark failed before its end.")
        click.echo(error, err=True)
    if bench.absent:
        absent = ", ".join(sorted(bench.absent))
        remarks.append(f"Left out until `make peers` has built their environment: {absent}.")
    click.echo("\n\n".join([table(figures), *remarks] if figures else remarks))
    seconds = time.monotonic() - began
    click.echo(f"({name} took {seconds:.0f} s)", err=True)
    listed = [figure.as_json() for figure in figures]
    return {"figures": listed, "remarks": remarks, "seconds": seconds, "error": error}


if __name__ == "__main__":
    main()
