"""Reads a table of numbers with a step column, as programs, people and spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tracker.errors import UsageError

_SEPARATORS = ",;\t|"
#: A title may be this many lines long.
_MOST_LINES_ABOVE = 50
_MISSING = frozenset({"", "na", "n/a", "#n/a", "null", "none"})
_STEP = re.compile(r"([-+]?[0-9]{1,18})([.,]00?)?")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]*,[0-9]+([eE][-+]?[0-9]+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")

#: A line's number, and its cells.
_Row = tuple[int, list[str]]


class Table(NamedTuple):
    #: Each row's step and numbers, in the order of the steps.
    rows: list[tuple[int, dict[str, float]]]
    #: The columns that have no name or no number.
    unused: list[str]
    #: The number of a last line that was cut short.
    torn: int | None


def read_table(path: Path, text: str, step_column: str, decimal_comma: bool) -> Table:
    header, rows = _split(path, text, step_column)
    at = [name.casefold() for name in header].index(step_column.casefold())
    if header[at] != step_column:  # someone has changed the header's case
        header = [name.lower() for name in header]
    if twice := [name for name, count in Counter(filter(None, header)).items() if count > 1]:
        raise UsageError(f"{path} has two columns called {twice[0]!r}; rename one")
    torn = None
    if (
        rows
        and not text.endswith("\n")
        and [r for r in rows if len(r[1]) < len(header)] == rows[-1:]
    ):
        torn = rows.pop()[0]
    decimal_comma = decimal_comma or _proves_decimal_comma(rows)
    points: list[tuple[int, dict[str, float]]] = []
    # For each column, the first cell that is no number.
    odd: dict[int, tuple[int, str]] = {}
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise UsageError(f"{path}, line {line}: more cells than the header has; correct that")
        if not (step := _STEP.fullmatch(cell := "".join(cells[at : at + 1]))):
            raise UsageError(
                f"{path}, line {line}: the step is {cell!r}; write a whole number in plain digits, "
                "or delete the line"
            )
        points.append((int(step[1]), values := {}))
        for index, (name, cell) in enumerate(zip(header, cells, strict=False)):
            if index != at and cell.casefold() not in _MISSING:
                if name and (number := _number(cell, decimal_comma)) is not None:
                    values[name] = number
                else:
                    odd.setdefault(index, (line, cell))
    names = {name for _, values in points for name in values}
    for index, (line, cell) in odd.items():
        if header[index] in names or _DECIMAL_COMMA.fullmatch(cell):
            cure = "write it as a plain number"
            if decimal_comma and "." in cell:
                cure = "other numbers have a decimal comma, so write them all alike"
            elif _DECIMAL_COMMA.fullmatch(cell):
                cure = "give --decimal-comma, or take out the commas if they set off thousands"
            raise UsageError(f"{path}, line {line}: {header[index]!r} is {cell!r}; {cure}")
    if not names:
        raise UsageError(f"{path} has no numbers beside its steps; check the file")
    unused = [header[index] or f"column {index + 1}" for index in sorted(odd)]
    return Table(sorted(points, key=lambda point: point[0]), unused, torn)


def _rows(path: Path, text: str, separator: str) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield reader.line_num, stripped
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}; correct the file") from None


def _split(path: Path, text: str, step_column: str) -> tuple[list[str], list[_Row]]:
    """The header is the first line that has the step column and another."""
    for separator in _SEPARATORS:
        rows = _rows(path, text, separator)
        for line, header in rows:
            names = [cell.casefold() for cell in header if cell]
            if step_column.casefold() in names and len(names) > 1:
                return header, [row for row in rows if row[1] != header]
            if line > _MOST_LINES_ABOVE:
                break
    raise UsageError(
        f"{path} has no header with a column {step_column!r} and others, parted by commas, "
        "semicolons, tabs or bars; name the column of steps with --step-column"
    )


def _proves_decimal_comma(rows: list[_Row]) -> bool:
    """0,5 does. 1,234 does not, since its comma may set off thousands."""
    cells = (cell for _, cells in rows for cell in cells if "," in cell)
    return any(_DECIMAL_COMMA.fullmatch(c) and not _MAYBE_THOUSANDS.fullmatch(c) for c in cells)


def _number(cell: str, decimal_comma: bool) -> float | None:
    if decimal_comma and "." in cell:
        return None
    try:
        return float(cell.replace(",", ".") if decimal_comma else cell)
    except ValueError:
        return None
