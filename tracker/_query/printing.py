"""Prints a query's result as a table, as CSV or as JSON."""

import json
import sys
from datetime import datetime
from decimal import Decimal
from typing import Any

import duckdb

from tracker._view.formats import csv_cell
from tracker._view.terminal import date_and_time, emit, number, strict_json, table


def _plain(value: Any) -> Any:
    """Turns a cell into JSON data."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, datetime):
        return value.isoformat()
    return value if isinstance(value, str | int | float | None) else str(value)


def _text(value: Any) -> str:
    value = _plain(value)
    is_data = isinstance(value, dict | list | bool)
    return json.dumps(value, ensure_ascii=False) if is_data else "" if value is None else str(value)


def print_table(result: duckdb.DuckDBPyRelation) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, datetime):
            return date_and_time(value.timestamp())
        if isinstance(value, float):  # five digits would make all times look the same
            return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else number(value)
        return "-" if value is None else _text(value)

    rows = result.fetchall()
    numeric = {
        index
        for index, column in enumerate(zip(*rows, strict=True))
        if all(type(value) in (int, float, Decimal) for value in column if value is not None)
    }
    emit(table([result.columns, *([cell(value) for value in row] for row in rows)], right=numeric))


def print_csv(result: duckdb.DuckDBPyRelation) -> None:
    on_screen = sys.stdout.isatty()

    def line(row: Any) -> str:
        return ",".join(
            str(value)
            if type(value) in (int, float, Decimal)
            else csv_cell(_text(value), on_screen)
            for value in row
        )

    emit(map(line, [result.columns, *result.fetchall()]))


def print_json(result: duckdb.DuckDBPyRelation) -> None:
    result = result.project("*")  # which tells columns of the same name apart
    names, nested = result.columns, [str(kind) == "JSON" for kind in result.types]
    data = [
        {
            name: json.loads(value) if is_json and value else _plain(value)
            for name, is_json, value in zip(names, nested, row, strict=True)
        }
        for row in result.fetchall()
    ]
    emit([strict_json(data, indent=2)])


PRINTERS = {"table": print_table, "csv": print_csv, "json": print_json}
