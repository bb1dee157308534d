from pathlib import Path

import click

from tracker._cli._common import RUN, print_warning
from tracker._cli._viewing import json_option, metric_option, one_run
from tracker.errors import LogError


@click.command("show")
@click.argument("run", required=False, type=RUN)
@metric_option
@json_option
def command(run: Path | None, patterns: tuple[str, ...], as_json: bool) -> None:
    """Show a run's config, metrics, checkpoints and alerts.

    Metrics chosen with --metric are drawn; 'system/*' gives the system plugin's samples. Given a
    folder of runs, it shows the latest.
    """
    from tracker._checkpoints.index import read_index
    from tracker._log.columns import Columns, stat_of
    from tracker._log.liveness import is_open
    from tracker._log.readable import readable_history
    from tracker._record.goodput import measure
    from tracker._record.resumes import resumes_of
    from tracker._record.summary import summary_of
    from tracker._view.fields import chosen_metrics, for_samples, matches
    from tracker._view.pages import details, resume_lines
    from tracker._view.points import Line, read_samples
    from tracker._view.terminal import emit, strict_json, summary_data
    from tracker.events import Alert, BestCheckpoint

    run = one_run(run)
    alive = is_open(run)
    history = readable_history(run)
    columns = Columns(history)
    summary = summary_of(history, columns.digest(), alive)
    for problem in summary.problems:
        print_warning(problem)
    try:
        checkpoints = history.surviving(read_index(history))
    except LogError as error:
        print_warning(str(error))
        checkpoints = []
    alerts = [event for _, event in columns.events(["alert"]) if isinstance(event, Alert)]
    named = [e for _, e in columns.events(["best_checkpoint"]) if isinstance(e, BestCheckpoint)]
    trainers_best = named[-1] if named else None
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
    resumes = resumes_of(history)
    if as_json:
        fields = ("step", "attempt", "verdict", "message")
        times = {"goodput": vars(goodput) | {"share": goodput.share}, "save_advice": advice}
        verdicts = [{key: getattr(each, key) for key in fields} for each in resumes]
        more = {"checkpoints": checkpoints, "alerts": alerts, "resumes": verdicts, **times}
        best = {"best_checkpoint": trainers_best} if trainers_best else {}
        emit([strict_json(summary_data(summary.name, summary) | more | best, indent=2)])
    else:
        chosen = names if patterns else None
        emit(
            details(summary, line_of, chosen, checkpoints, alerts, goodput, advice, trainers_best)
            + resume_lines(resumes)
        )
