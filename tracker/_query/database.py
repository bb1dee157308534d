"""Sets up a DuckDB database for one query, with only the rows that the query can use."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import duckdb
import pyarrow as pa

from tracker._query import logs, tables
from tracker._query.parsing import Query, Reference
from tracker._shared.text import printable
from tracker._view.fields import Row
from tracker.errors import UsageError

_SETTINGS = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
_COLUMNS = {
    "runs": [*tables.RUN_COLUMNS, *(f"{name}.KEY" for name in tables.NESTED)],
    "params": ["run", "key", "value"],
    "metrics": logs.METRICS.names,
    "events": logs.EVENTS.names,
}


@contextmanager
def answer(
    text: str, rows: Sequence[Row], on_problem: Callable[[str], None]
) -> Iterator[duckdb.DuckDBPyRelation]:
    """Gives the result, which is worked out as it is read. A mistake raises ``UsageError``."""
    with (
        tempfile.TemporaryDirectory(prefix="tracker-sql-") as spill,
        duckdb.connect(config={"temp_directory": spill, **_SETTINGS}) as database,
    ):
        # A query reads our tables and nothing else: no file, no extension and no Python variable.
        database.sql("set enable_external_access = false; set lock_configuration = true")
        try:
            query = Query(database, text, ["params", "metrics", "events"])
            _add_tables(database, query, rows, on_problem)
            if (result := database.sql(query.text)) is None:
                raise UsageError("this gives no table; write a query, such as: select * from runs")
            yield result
        except duckdb.Error as error:
            lines = [*str(error).splitlines(), "", "The tables are:"]
            lines += [f"  {name}({', '.join(columns)})" for name, columns in _COLUMNS.items()]
            raise UsageError("\n".join(map(printable, lines))) from None


def _add_tables(
    database: duckdb.DuckDBPyConnection,
    query: Query,
    rows: Sequence[Row],
    on_problem: Callable[[str], None],
) -> None:
    """Each table comes after those whose rows may tell which of its own are needed."""

    def add(name: str, source: object, json: str) -> None:
        database.register(f"{name} as text", source)
        database.sql(f'create view "{name}" as select * replace ({json}) from "{name} as text"')

    def needed(reference: Reference, column: str, of: Callable[[Row], list[str]]) -> logs.Chosen:
        pairs = [(row, name) for row in rows for name in of(row)]
        names = {"run": [row.label for row, _ in pairs], column: [name for _, name in pairs]}
        catalog = pa.table({key: pa.array(each, pa.string()) for key, each in names.items()})
        chosen: logs.Chosen = {}
        for index in query.rows_that_may_pass(reference, catalog):
            chosen.setdefault(pairs[index][0], []).append(pairs[index][1])
        return chosen

    if query.may_use("runs"):
        database.register(
            "runs", tables.runs(rows, lambda name: query.may_use(name, tables.NESTED))
        )
    for each in query.references("params"):
        keys = needed(each, "key", lambda row: list(row.config))
        params, is_json = tables.params(keys, as_they_are=query.only_lists("value"))
        add(each.name, params, f"value{'::json::variant' if is_json else ''} as value")
    metrics = {
        each.name: needed(each, "name", lambda row: list(row.summary.metrics))
        for each in query.references("metrics")
    }
    events = {each.name: needed(each, "", lambda row: [""]) for each in query.references("events")}
    reader = logs.Reader(on_problem)
    for name, chosen in metrics.items():
        database.register(name, reader.metrics(chosen))
    for name, chosen in events.items():
        add(name, reader.events(chosen), "data::json as data")
