"""Fits names and values into what MLflow accepts, and names the tags that tracker sets."""

import hashlib
import re
from collections.abc import Mapping
from functools import lru_cache

OWN_PREFIX = "tracker."
RUN_ID = "tracker.run_id"
HISTORY = "tracker.history"
ANNOTATIONS = "tracker.annotations"
REPLACES = "tracker.replaces"
REPLACED_BY = "tracker.replaced_by"
REFUSED = "tracker.refused"
REASON = "tracker.reason"
GOAL = "tracker.goal"
OUTPUT = "tracker.output"
CHECKPOINT = "tracker.checkpoint"
ALIAS = "tracker.alias"
SWEEP = "tracker.sweep"
FEDERATED = "tracker.federated"
CLIENT = "tracker.client"
#: These prefix the tags for a mapped key's original name, a changed config value and an alert.
ORIGINAL = "tracker.name."
CURRENT = "tracker.config."
ALERT = "tracker.alert."

NOTE = "mlflow.note.content"
RUN_NAME = "mlflow.runName"
PARENT = "mlflow.parentRunId"
TABLES = "mlflow.loggedArtifacts"
HISTOGRAM = "histogram/"
SYSTEM = "system/"
ROUND = "round/"

MAX_PARAM = 6000
MAX_TAG = 8000
MAX_KEY = 250

_REFUSED_IN_KEY = re.compile(r"[^\w/.: -]")
_REFUSED_IN_FILE = re.compile(r"[^\w. -]")
_HASH_SUFFIX = re.compile(r"__([0-9a-f]{12})$")
_MAX_FILE_BYTES = 140


def _hash_suffix(text: str) -> str:
    return "__" + hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


@lru_cache(maxsize=2**16)
def key_for(name: str, *, force: bool = False) -> str:
    """Returns ``name`` if MLflow accepts it, or else its nearest legal form plus a hash of it.

    A name that already ends like a mapped one is mapped too, so two names never share a key.
    """
    parts = _REFUSED_IN_KEY.sub("_", name).split("/")
    legal = "/".join("_" if part in ("", ".", "..") else part for part in parts)
    legal = "_" + legal if legal.startswith("..") else legal
    if legal == name and len(name) <= MAX_KEY and not (force or _HASH_SUFFIX.search(name)):
        return name
    suffix = _hash_suffix(name)
    return legal[: MAX_KEY - len(suffix)] + suffix


def original_tag(key: str) -> str | None:
    """Returns the tag that holds the name behind ``key``, if that is a mapped key."""
    suffix = _HASH_SUFFIX.search(key)
    return ORIGINAL + suffix[1] if suffix else None


def name_for(key: str, tags: Mapping[str, str]) -> str:
    """Reverses ``key_for``, given the run's tags."""
    name = tags.get(original_tag(key) or "", "")
    return name if key_for(name, force=True) == key else key


def path_for(name: str) -> str:
    """Returns a path that is unique to ``name``, and safe in a URL and on any artifact store."""
    return "/".join(_file_name(part) for part in name.split("/"))


def path_tag(path: str) -> str:
    """Returns the tag that holds the name behind a path that differs from it."""
    return ORIGINAL + "file" + _hash_suffix(path)


def _file_name(part: str) -> str:
    stem, dot, extension = part.rpartition(".")
    if not (stem.strip(".") and extension.isalnum() and extension.isascii() and len(extension) < 9):
        stem, dot, extension = part, "", ""
    legal = _REFUSED_IN_FILE.sub("_", stem).encode()[:_MAX_FILE_BYTES].decode(errors="ignore")
    if legal == stem and stem.strip(". ") and not _HASH_SUFFIX.search(stem):
        return part
    return f"{legal}{_hash_suffix(part)}{dot}{extension}"


def fit(value: str, limit: int) -> str:
    """Cuts a value that is too long and appends its hash, so different values stay different."""
    value = value.replace("\0", "\\0")  # PostgreSQL cannot store it
    if len(value) <= limit:
        return value
    suffix = "..." + _hash_suffix(value)
    return value[: limit - len(suffix)] + suffix
