"""Fitting names and values into what MLflow accepts, and the tags that are ours."""

import hashlib
import re
from collections.abc import Mapping
from functools import lru_cache

OURS = "tracker."
RUN_ID = "tracker.run_id"
HISTORY = "tracker.history"
ANNOTATIONS = "tracker.annotations"
REPLACES = "tracker.replaces"
REPLACED_BY = "tracker.replaced_by"
REFUSED = "tracker.refused"
REASON = "tracker.reason"
GOAL = "tracker.goal"
FEDERATED = "tracker.federated"
CLIENT = "tracker.client"
#: Prefixes: the name that a mapped key stands for, a changed config value, and an alert.
ORIGINAL = "tracker.name."
CURRENT = "tracker.config."
ALERT = "tracker.alert."

NOTE = "mlflow.note.content"
RUN_NAME = "mlflow.runName"
PARENT = "mlflow.parentRunId"
SYSTEM = "system/"
ROUND = "round/"

MAX_PARAM = 6000
MAX_TAG = 8000
MAX_KEY = 250

_REFUSED_IN_KEY = re.compile(r"[^\w/.: -]")
_REFUSED_IN_FILE = re.compile(r"[^\w. -]")
_MARK = re.compile(r"__([0-9a-f]{12})$")
_MAX_FILE_BYTES = 140


def _mark(text: str) -> str:
    return "__" + hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


@lru_cache(maxsize=2**16)
def key_for(name: str, *, force: bool = False) -> str:
    """``name`` if MLflow takes it, else its nearest legal form with a hash of the whole name.

    A name that already ends like a mapped one is mapped too, so two names never share a key.
    """
    parts = _REFUSED_IN_KEY.sub("_", name).split("/")
    legal = "/".join("_" if part in ("", ".", "..") else part for part in parts)
    legal = "_" + legal if legal.startswith("..") else legal
    if legal == name and len(name) <= MAX_KEY and not (force or _MARK.search(name)):
        return name
    mark = _mark(name)
    return legal[: MAX_KEY - len(mark)] + mark


def original_tag(key: str) -> str | None:
    """The tag that holds the name behind ``key``, if that is a mapped key."""
    mark = _MARK.search(key)
    return ORIGINAL + mark[1] if mark else None


def name_for(key: str, tags: Mapping[str, str]) -> str:
    """The inverse of ``key_for``, given the run's tags."""
    name = tags.get(original_tag(key) or "", "")
    return name if key_for(name, force=True) == key else key


def path_for(name: str) -> str:
    """A relative path that is safe in a URL and on any artifact store, and is ``name``'s alone."""
    return "/".join(_file_name(part) for part in name.split("/"))


def path_tag(path: str) -> str:
    """The tag that holds the name behind a path that differs from it."""
    return ORIGINAL + "file" + _mark(path)


def _file_name(part: str) -> str:
    stem, dot, extension = part.rpartition(".")
    if not (stem.strip(".") and extension.isalnum() and extension.isascii() and len(extension) < 9):
        stem, dot, extension = part, "", ""
    legal = _REFUSED_IN_FILE.sub("_", stem).encode()[:_MAX_FILE_BYTES].decode(errors="ignore")
    if legal == stem and stem.strip(". ") and not _MARK.search(stem):
        return part
    return f"{legal}{_mark(part)}{dot}{extension}"


def fit(value: str, limit: int) -> str:
    """``value``, cut if it must be and then marked, so that different values stay different."""
    value = value.replace("\0", "\\0")  # PostgreSQL cannot store it
    if len(value) <= limit:
        return value
    mark = "..." + _mark(value)
    return value[: limit - len(mark)] + mark
