"""Learns from DuckDB's own parser which rows of a table a query can use.

The conditions on a table are tried on a catalog, which has only the columns that are known without
reading a log. Any that DuckDB cannot apply there is left out, so a row too many may be read, but
never one too few.
"""

import json
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

Node = dict[str, Any]


@dataclass
class Reference:
    """One place where a query names a table. Each gets a table of its own, called ``name``."""

    name: str
    node: Node = field(default_factory=dict)
    #: The FROM clause that it is in, if that has only inner joins.
    source: Node | None = None
    #: A row that fails any of these makes no difference to the result.
    conditions: Sequence[Node] = ()


def _nodes(tree: Any) -> Iterator[Node]:
    if isinstance(tree, dict):
        yield tree
    if isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _nodes(child)


def _terms(condition: Node | None) -> list[Node]:
    if condition and condition["type"] == "CONJUNCTION_AND":
        return [term for child in condition["children"] for term in _terms(child)]
    return [condition] if condition else []


def _join_type(node: Node) -> str:
    is_plain = node["type"] == "JOIN" and node["ref_type"] in ("REGULAR", "CROSS")
    return node["join_type"] if is_plain and not node["sample"] else ""


def _members(node: Node, conditions: list[Node]) -> Iterator[tuple[Node, list[Node]]]:
    """Yields what a FROM clause joins, each with the conditions that its rows must meet."""
    if (kind := _join_type(node)) not in ("INNER", "LEFT"):
        yield node, conditions
        return
    own = _terms(node["condition"])
    yield from _members(node["left"], conditions + own if kind == "INNER" else conditions)
    yield from _members(node["right"], conditions + own if kind == "INNER" else own)


def _renamed(table: Node, name: str) -> Node:
    alias = table["alias"] or table["table_name"]
    return table | {"table_name": name, "qualified_name": {"path": [name]}, "alias": alias}


class Query:
    """Owns a query's text and syntax tree. It has no tree if DuckDB gives none, as for PIVOT."""

    def __init__(
        self, database: duckdb.DuckDBPyConnection, text: str, tables: Sequence[str]
    ) -> None:
        self.text, self._database = text, database
        self._references = {table: [Reference(table)] for table in tables}
        database.extract_statements(text)  # which raises for a mistake of syntax
        self._tree: Node | None = self._parse(text)
        ctes = (each["map"] for each in _nodes(self._tree) if "map" in each)
        own = {entry["key"].lower() for entries in ctes for entry in entries}
        named = [node for node in _nodes(self._tree) if node.get("type") == "BASE_TABLE"]
        is_plain = not any(node["schema_name"] for node in named)
        if named and is_plain and own.isdisjoint(["runs", *tables]):
            self._find_references(named)
        else:
            self._tree = None

    def _parse(self, text: str) -> Node | None:
        parsed = json.loads(self._value("select json_serialize_sql(?)", text))
        statements = parsed.get("statements", [])
        return statements[0] if len(statements) == 1 else None

    def _value(self, text: str, argument: str) -> Any:
        return self._database.execute(text, [argument]).fetchall()[0][0]

    def _find_references(self, named: list[Node]) -> None:
        found = {id(node): Reference(node["table_name"].lower(), node) for node in named}
        for select in _nodes(self._tree):
            if select.get("type") == "SELECT_NODE" and not select["sample"]:
                source = select["from_table"]
                joins = (node for node in _nodes(source) if node.get("type") == "JOIN")
                is_inner = all(_join_type(join) == "INNER" for join in joins)
                for node, conditions in _members(source, _terms(select["where_clause"])):
                    if reference := found.get(id(node)):
                        reference.conditions = conditions
                        reference.source = source if is_inner else None
        self._references = {table: [] for table in self._references}
        # The text is changed from its end, so that the earlier places in it stay true.
        for each in sorted(found.values(), key=lambda each: -each.node["query_location"]):
            if (same := self._references.get(each.name)) is not None:
                if same:
                    self._rename(each, f"{each.name}#{len(same)}")
                same.append(each)

    def _rename(self, reference: Reference, name: str) -> None:
        node, data = reference.node, self.text.encode()
        at = node["query_location"]
        new = f'"{name}"' if node["alias"] else f'"{name}" {reference.name}'
        self.text = (data[:at] + re.sub(rb"""^(["']?)\w+\1""", new.encode(), data[at:])).decode()
        node.update(_renamed(node, name))
        reference.name = name

    def references(self, table: str) -> list[Reference]:
        return self._references[table]

    def may_use(self, name: str, structs: Container[str] = ()) -> bool:
        """Whether a table or column of that name may matter. ``config.*`` is only of that struct."""
        stars = (node for node in _nodes(self._tree) if node.get("class") == "STAR")
        has_star = any(star["relation_name"] not in structs for star in stars)
        return self._tree is None or has_star or name in self.text.lower()

    def only_lists(self, column: str) -> bool:
        """Whether a column is at most put in the result as it is, and never computed with."""
        if self._tree is None:
            return False
        listed = {id(each) for each in self._tree["node"].get("select_list", [])}
        return all(
            id(node) in listed and not node["alias"]
            for node in _nodes(self._tree)
            if node.get("column_names", [""])[-1].lower() == column
        )

    def rows_that_may_pass(self, reference: Reference, catalog: pa.Table) -> Sequence[int]:
        """Returns the indices of the catalog's rows that the reference's conditions let through."""
        rows: Sequence[int] = range(len(catalog))
        if not reference.conditions:
            return rows
        self._database.register("#catalog", catalog.append_column("#", [np.arange(len(catalog))]))
        real = dict(reference.node)
        reference.node.update(_renamed(real, "#catalog"))
        alias = reference.node["alias"]
        for source in filter(None, [reference.source, reference.node]):
            if self._probe(alias, source, []) is not None:
                usable = [
                    each
                    for each in reference.conditions
                    if self._probe(alias, source, [each]) is not None
                ]
                with suppress(duckdb.Error):  # the query itself will say what is wrong
                    if usable and (probe := self._probe(alias, source, usable)) is not None:
                        rows = np.sort(probe.fetchnumpy()["#"]).tolist()
                break
        reference.node.update(real)
        self._database.unregister("#catalog")
        return rows

    def _probe(
        self, alias: str, source: Node, conditions: list[Node]
    ) -> duckdb.DuckDBPyRelation | None:
        """Returns a query for the rows that pass, or None if that cannot be told from the catalog."""
        if any(self._is_unsteady(node, alias) for node in _nodes([source, conditions])):
            return None
        probe = json.loads(self._template)
        select = probe["statements"][0]["node"]
        select["select_list"][0]["column_names"] = [alias, "#"]
        select["from_table"] = source
        select["where_clause"]["children"] += conditions
        try:
            text = self._value("select json_deserialize_sql(?::json)", json.dumps(probe))
            return self._database.sql(text)
        except duckdb.Error:
            return None

    def _is_unsteady(self, node: Node, alias: str) -> bool:
        """Whether this is random, or stands for whole rows, which the catalog does not have."""
        if node.get("sample") or node.get("columns") or node.get("column_names") == [alias]:
            return True
        is_call = node.get("class") == "FUNCTION" and not node["is_operator"]
        return is_call and node["function_name"] in self._volatile

    @cached_property
    def _template(self) -> str:
        text = 'select distinct a."#" from a where true and true'
        return str(self._value("select json_serialize_sql(?)", text))

    @cached_property
    def _volatile(self) -> list[str]:
        text = "select list(function_name) from duckdb_functions() where stability = ?"
        return list(self._value(text, "VOLATILE"))
