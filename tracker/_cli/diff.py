from pathlib import Path

import click

import tracker
from tracker._cli._common import RUN, print_error, say
from tracker._cli._viewing import json_option


@click.command("diff")
@click.argument("a", type=RUN)
@click.argument("b", type=RUN)
@json_option
def command(a: Path, b: Path, as_json: bool) -> None:
    """Find the first step at which two runs differ, and in what.

    It exits with 0 if they do not differ, 1 if they do, and 2 if one cannot be read. The fingerprint
    plugin lets it look at the data, the random generators and the attached objects too.
    """
    from tracker._view.diff import Side, environment_differences, findings, have_fingerprints
    from tracker._view.terminal import emit, strict_json

    try:
        sides = {"A": Side(tracker.load(a)), "B": Side(tracker.load(b))}
        found, readings = findings(*sides.values())
    except tracker.TrackerError as error:
        print_error(error)
        raise click.exceptions.Exit(2) from None
    environment = environment_differences(sides["A"].record, sides["B"].record)
    drifts = [f"in {k}, at step {e.step:,}: {e.message}" for k in sides for e in sides[k].drifts]
    fingerprints = have_fingerprints(*sides.values())
    if as_json:
        listed = [
            {"step": f.step, "cause": f.cause, "message": f.message} | f.details for f in found
        ]
        first = listed[0] if listed else {"step": None, "cause": None}
        rest = {"differences": listed, "fingerprints": fingerprints, "timings": readings}
        emit([strict_json(first | rest | {"drift": drifts, "environment": environment}, indent=2)])
    else:
        parting = (
            f"part at step {found[0].step:,}, in {found[0].cause}" if found else "do not differ"
        )
        say(f"The runs {parting}.")
        for each in found:
            say(f"  step {each.step:<7,} {each.cause:<7} {each.message}")
        for line in drifts + [f"{key}: {change}" for key, change in (environment or {}).items()]:
            say(line)
        if readings:
            say(f"Left out as timings or readings of the machine: {', '.join(readings)}")
        if not fingerprints:
            say(
                "Only configs and metrics were compared. Train both with this release's "
                "fingerprint plugin to learn more."
            )
        if found and environment is None:
            say("With the provenance plugin, code, packages and hardware are compared too.")
    raise click.exceptions.Exit(1 if found else 0)
