"""Reads YAML into a tree whose nodes know their file and line, within the config's size limits."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from tracker._shared.config import MAX_BYTES, MAX_DEPTH
from tracker._shared.yaml import Verbatim
from tracker.errors import UsageError

_NODE_BYTES = 4  # about the least that a value takes in a file
_LONGEST_NUMBER = 400

_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("", "~", "null"), None),
}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_REAL = re.compile(rf"[-+]?(?:{_DIGITS}\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_SPECIAL = re.compile(r"[-+]?\.inf|\.nan", re.IGNORECASE)
_TAG = "tag:yaml.org,2002:"
_KNOWN_TAGS = {_TAG + name for name in ("str", "int", "float", "bool", "null", "seq", "map")}


@dataclass
class Node:
    """A scalar, a list of nodes or a dict of them."""

    value: Any
    #: ``file:line``, or the command line.
    where: str
    #: How an unquoted scalar was spelt, in case it turns out to be meant as text: ``no``, ``1.10``.
    spelling: str | None = None

    def plain(self, *, as_spelt: bool = False) -> Any:
        """Returns ordinary data. With ``as_spelt``, ``dump_yaml`` will keep each spelling."""
        if isinstance(self.value, dict):
            return {key: node.plain(as_spelt=as_spelt) for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain(as_spelt=as_spelt) for node in self.value]
        if as_spelt and self.spelling and not isinstance(self.value, str):
            return Verbatim(self.spelling)
        return self.value

    def children(self) -> dict[Any, Node]:
        if isinstance(self.value, list):
            return dict(enumerate(self.value))
        return self.value if isinstance(self.value, dict) else {}

    def error(self, message: str) -> UsageError:
        return UsageError(f"{self.where}: {message}")


def read(path: Path) -> Node:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"cannot read {path}: {error.strerror}; name a YAML file, or have `tracker init` write one"
        ) from None
    if len(raw) > MAX_BYTES:
        raise UsageError(f"{path}: the config is over 1 MiB; keep bulk data in a file of its own")
    # Bytes of an older encoding do no harm in a comment. In a value they are refused.
    return parse(raw.decode("utf-8-sig", "replace"), str(path))


def parse_value(text: str, source: str) -> Node:
    """Parses a value from the command line, where ``#`` and ``: `` have no special meaning."""
    text = text.strip()
    if text.startswith(tuple("[{'\"")):
        return parse(text, source, numbered=False)
    return _unquoted(Node(text, source))


def parse(text: str, source: str, *, numbered: bool = True) -> Node:
    builder = _Builder(source, numbered)
    # Text pasted from a web page is spaced with no-break spaces, which YAML takes for letters.
    text = re.sub(r"\r\n?", "\n", text).replace("\xa0", " ")
    if text.lstrip().startswith("```"):  # copied with its Markdown fence
        text = re.sub(r"(?m)^```\w* *$", "", text)
    try:
        return builder.document(iter(YAML(typ="safe", pure=True).parse(text)))
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
        problem = getattr(error, "problem", None)
        advice = "check the indentation, the colons and the brackets"
        if not problem:
            problem, advice = "it holds a control character, as UTF-16 does", "save it as UTF-8"
        elif "'\\t'" in problem:
            problem, advice = "it holds a tab", "use spaces"
        elif "escape" in problem:
            advice = "put text with backslashes in single quotes"
        elif isinstance(error, MarkedYAMLError) and error.context_mark:
            # An unclosed quote or bracket is noticed only later.
            line = line if "block" in error.context else error.context_mark.line
        raise UsageError(f"{builder.at(line)}: this is not YAML ({problem}); {advice}") from None


class _Builder:
    """Builds the tree from the parser's events, and holds its anchors and the size of their copies."""

    def __init__(self, source: str, numbered: bool) -> None:
        self._source = source
        self._numbered = numbered
        self._anchors: dict[str, Node] = {}
        self._copied = 0

    def at(self, line: int) -> str:
        return f"{self._source}:{line + 1}" if self._numbered else self._source

    def document(self, stream: Iterator[Any]) -> Node:
        found = Node(None, self.at(0))
        for event in stream:
            if isinstance(event, events.DocumentStartEvent):
                node = self._node(next(stream), stream, 0)
                if node.value is not None and found.value is not None:
                    raise node.error("a second YAML document begins here; keep one to a file")
                found = found if node.value is None else node
        return found

    def _node(self, event: Any, stream: Iterator[Any], depth: int) -> Node:
        node = Node(None, self.at(event.start_mark.line))
        _check_depth(node, depth)
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise node.error(
                    f"*{event.anchor} refers to no finished &anchor above it; if it is text, quote it"
                )
            return self._copy(self._anchors[event.anchor], node, depth)
        if event.tag is not None and event.tag not in _KNOWN_TAGS:
            raise node.error(f"the tag {event.tag} is not read; name code as module:callable")
        if isinstance(event, events.ScalarEvent):
            _fill_scalar(node, event)
        elif isinstance(event, events.SequenceStartEvent):
            node.value = [self._node(item, stream, depth + 1) for item in _members(stream)]
        else:
            node.value = self._mapping(stream, depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _mapping(self, stream: Iterator[Any], depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for event in _members(stream):
            key = self._node(event, stream, depth)
            name = key.value if key.spelling is None else key.spelling
            if not isinstance(name, str):
                raise key.error("a key must be a name, not a list or a mapping")
            if name in own:
                raise key.error(f"{name!r} is given twice, first at {own[name].where}; keep one")
            node = self._node(next(stream), stream, depth)
            if key.spelling != "<<":
                own[name] = replace(node, where=key.where)
                continue
            for base in node.value if isinstance(node.value, list) else [node]:
                if not isinstance(base.value, dict):
                    raise key.error("<< merges mappings; write it as <<: *anchor")
                merged = base.value | merged
        return merged | own

    def _copy(self, node: Node, alias: Node, depth: int) -> Node:
        """Copies the nodes that an alias refers to, so that an override changes one place only."""
        _check_depth(alias, depth)
        value = node.value
        text = value if isinstance(value, dict | str) else ""
        self._copied += _NODE_BYTES + sum(map(len, text))
        if self._copied > MAX_BYTES:
            raise alias.error("aliases blow the config up to over 1 MiB; use fewer")
        if isinstance(value, dict):
            value = {key: self._copy(item, alias, depth + 1) for key, item in value.items()}
        elif isinstance(value, list):
            value = [self._copy(item, alias, depth + 1) for item in value]
        return Node(value, node.where, node.spelling)


def _members(stream: Iterator[Any]) -> Iterator[Any]:
    while not isinstance(event := next(stream), events.CollectionEndEvent):
        yield event


def _check_depth(node: Node, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise node.error(f"the config is over {MAX_DEPTH} levels deep; flatten it")


def _fill_scalar(node: Node, event: Any) -> None:
    node.value = text = event.value
    if "\ufffd" in text:
        raise node.error("this text is in an older encoding; save the file as UTF-8")
    if not event.style and event.tag != _TAG + "str":
        _unquoted(node)


def _unquoted(node: Node) -> Node:
    node.spelling = text = node.value
    if text.startswith(tuple("\u2018\u201c\u201e")):
        raise node.error("these are typographic quotes; use plain ones, or none")
    if text.lower() in _WORDS or text == "None":
        node.value = _WORDS.get(text.lower())
    elif len(text) > _LONGEST_NUMBER:
        pass
    elif _INTEGER.fullmatch(text):
        node.value = int(text)
    elif _REAL.fullmatch(text):
        node.value = float(text)
    elif _SPECIAL.fullmatch(text):
        node.value = float(text.replace(".", ""))
    return node
