from pathlib import Path

import click

from tracker._cli._common import RUN, print_warning
from tracker._cli._viewing import json_option, metric_option, one_run
from tracker.errors import LogError


@click.command("show")
@click.argument("run", required=False, type=RUN)
@metric_option
@click.option("--stacks", is_flag=True, help="Print where each rank was when the run hung.")
@json_option
def command(run: Path | None, patterns: tuple[str, ...], stacks: bool, as_json: bool) -> None:
    """Show a run's outcome, metrics, checkpoints and config.

    Metrics chosen with --metric are drawn; 'system/*' gives the system plugin's samples. Given a
    folder of runs, it shows the latest.
    """
    from tracker._checkpoints.index import read_index
    from tracker._log.columns import Columns, stat_of
    from tracker._log.liveness import is_open
    from tracker._log.readable import readable_history
    from tracker._record.artifacts import logged
    from tracker._record.goodput import measure
    from tracker._record.resumes import resumes_of
    from tracker._record.summary import summary_of
    from tracker._view import details
    from tracker._view.fields import chosen_metrics, for_samples, matches
    from tracker._view.incidents import failure_line, stack_lines
    from tracker._view.points import Line, read_samples
    from tracker._view.terminal import emit, strict_json, summary_data
    from tracker.events import Alert, BestCheckpoint, Failure, Hang, Input

    run = one_run(run)
    alive = is_open(run)
    history = readable_history(run)
    columns = Columns(history)
    summary = summary_of(history, columns.digest(), alive)
    for problem in summary.problems:
        print_warning(problem)
    if stacks:
        hangs = columns.of_class(Hang)
        emit([strict_json(hangs, indent=2)] if as_json else stack_lines(hangs))
        return
    try:
        checkpoints = history.surviving(read_index(history))
    except LogError as error:
        print_warning(str(error))
        checkpoints = []
    alerts, failures = columns.of_class(Alert), columns.of_class(Failure)
    trainers_best = next(reversed(columns.of_class(BestCheckpoint)), None)
    samples = read_samples(history, patterns)
    asked = for_samples(patterns)
    names = chosen_metrics([*summary.metrics, *samples], patterns)
    names = [name for name in names if name in summary.metrics or matches(name, asked)]
    stats = {name: stat_of(*line) for name, line in samples.items()} | summary.metrics
    summary = summary.model_copy(update={"metrics": {name: stats[name] for name in names}})

    def line_of(name: str) -> Line:
        if name not in columns:
            return samples[name]
        return Line(columns.array(name, "steps"), columns.array(name, "values"))

    goodput, advice = measure(history)
    resumes, artifacts, inputs = resumes_of(history), logged(history), columns.of_class(Input)
    if as_json:
        fields = ("step", "attempt", "verdict", "message")
        more = {
            "checkpoints": checkpoints,
            "alerts": alerts,
            "failures": failures,
            "artifacts": artifacts,
            "inputs": inputs,
            "resumes": [{key: getattr(each, key) for key in fields} for each in resumes],
            "goodput": vars(goodput) | {"share": goodput.share},
            "save_advice": advice,
        }
        best = {"best_checkpoint": trainers_best} if trainers_best else {}
        emit([strict_json(summary_data(summary.name, summary) | more | best, indent=2)])
        return
    emit(
        details.outcome(summary, goodput, advice)
        + details.section("failures", [failure_line(each) for each in failures])
        + details.latest("alerts", [f"step {each.step:,}: {each.message}" for each in alerts])
        + details.metrics(summary, line_of, names if patterns else [])
        + details.checkpoints(checkpoints, trainers_best)
        + details.artifacts(artifacts)
        + details.inputs(inputs)
        + details.latest("resumes", [each.message for each in resumes])
        + details.section("notes", [line for note in summary.notes for line in note.splitlines()])
        + details.config(summary)
    )
