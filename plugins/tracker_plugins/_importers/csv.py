"""``tracker import csv``: Lightning's ``metrics.csv``, and any table with a step column."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
from ruamel.yaml import YAML, MappingNode, SequenceNode
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError

from tracker import events
from tracker.errors import UsageError
from tracker_plugins._importers import sources as files
from tracker_plugins._importers.table import read_table

_METRICS, _HPARAMS = "metrics.csv", "hparams.yaml"


@click.command()
@files.sources_argument
@click.option("--step-column", default="step", show_default=True, help="The column of steps.")
@click.option("--decimal-comma", is_flag=True, help="Read 1,234 as 1.234.")
def find_runs(sources: list[str], step_column: str, decimal_comma: bool) -> Iterator[files.Found]:
    """Import Lightning's CSV logs, or other tables with a step column.

    A folder stands for each metrics.csv under it, or if it has none, for each CSV file.
    """
    for source in sources:
        tables = files.files_in(source, lambda name: name.lower().endswith(".csv"))
        for path in [each for each in tables if each.name == _METRICS] or tables:
            place = path.parent if path.name == _METRICS else path.with_name(path.stem)
            read = partial(_read, path, step_column.strip(), decimal_comma)
            yield files.from_text(path, files.name_of(place, source), read)


def _read(
    path: Path, step_column: str, decimal_comma: bool, text: str, time: float
) -> Iterator[events.Event]:
    table = read_table(path, text, step_column, decimal_comma)
    yield from files.opening(path, time, _hyperparameters(path.with_name(_HPARAMS)))
    for step, values in table.rows:
        if values:
            yield events.Metrics(step=step, time=time, values=values)
    problems = files.left_out(path, "for want of a name or of plain numbers", table.unused)
    if table.torn:
        problems.append(f"{path}: left out line {table.torn}, which was cut short")
    end = events.End(step=table.rows[-1][0], time=time, status="finished")
    yield from files.closing(problems, end)


class _PlainData(SafeConstructor):
    """Lightning writes any object with a Python tag. This keeps its fields, and builds nothing."""

    def tagged(self, kind: str, node: Any) -> Any:
        if isinstance(node, MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, SequenceNode):
            return self.construct_sequence(node, deep=True)
        return node.value or kind.partition(":")[2]


_PlainData.add_multi_constructor("tag:yaml.org,2002:python/", _PlainData.tagged)


def _hyperparameters(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _PlainData
    try:
        values = yaml.load(files.read_text(path)) or {}
    except YAMLError as error:
        cause = " ".join(str(error).split())
        raise UsageError(f"{path} is not valid YAML ({cause}); correct or remove it") from None
    if not isinstance(values, dict):
        raise UsageError(f"{path} does not map names to values; correct or remove it")
    return {str(key): value for key, value in values.items()}
