from pathlib import Path

import click

from tracker._cli._common import PLACE, print_warning
from tracker._cli._viewing import json_option, metric_option, rows_of


@click.command("compare")
@click.argument("runs", nargs=-1, required=True, type=PLACE, metavar="RUN...")
@metric_option
@json_option
def command(runs: tuple[Path | str, ...], patterns: tuple[str, ...], as_json: bool) -> None:
    """Put runs side by side: the config keys that differ, and best and last values.

    A folder of runs stands for all of them. Runs that differ only in a seed are also ranked together.
    """
    from tracker._view.configs import config_differences
    from tracker._view.discover import require_summaries
    from tracker._view.fields import chosen_metrics, usual_metrics
    from tracker._view.pages import MOST_METRICS, comparison
    from tracker._view.scores import score_lines, setting_scores
    from tracker._view.terminal import emit, strict_json, summary_data

    rows = rows_of(require_summaries(runs, print_warning))
    differing = config_differences([row.config for row in rows])
    names = chosen_metrics((name for row in rows for name in row.summary.metrics), patterns)
    scores = setting_scores(rows, {row.label for row in rows})
    if not as_json:
        shown = names if patterns else usual_metrics(names)[:MOST_METRICS]
        emit(
            comparison(rows, list(differing), shown, len(names) - len(shown)) + score_lines(scores)
        )
        return
    wanted = set(names)
    compared = [
        summary_data(row.label, row.summary)
        | {
            "config": {key: value for key, value in row.config.items() if key in differing},
            "metrics": {name: s for name, s in row.summary.metrics.items() if name in wanted},
        }
        for row in rows
    ]
    data = {"differing": list(differing), "runs": compared, "settings": list(map(vars, scores))}
    emit([strict_json(data, indent=2)])
