"""Maps a run's URL to its folders in the cache, and back.

A folder's URL follows from its place in the cache alone, so no file in it can supply an address.
Training writes under ``mirrored/``. Readers keep their own copies under ``fetched/``, where they
cannot disturb a trainer.
"""

import os
import re
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import unquote

from tracker.errors import UsageError

Tree = Literal["mirrored", "fetched"]

# One slash is enough, because pathlib turns the two into one if the caller wrapped a URL in a Path.
_URL = re.compile(r"((?:[A-Za-z][A-Za-z0-9+.-]+::?)+)(?<!::)//?(.*)", re.S)
_LOGIN = re.compile(r"([^/:@]*:(?![0-9]+/)[^@]*)@(.*)", re.S)

#: The login and query of each server that this process was given them for. They stay in memory.
credentials: dict[str, tuple[str, str]] = {}


class Url(NamedTuple):
    """A URL without its credentials."""

    scheme: str
    #: It begins with the bucket or host, if the scheme has one.
    path: str

    def __str__(self) -> str:
        if self.scheme == "file":
            return f"file:///{self.path.replace('%', '%25')}"
        return f"{self.scheme}://{self.path}"

    @property
    def server(self) -> str:
        return f"{self.scheme}://{self.path.partition('/')[0]}"

    def below(self, name: str) -> "Url":
        return Url(self.scheme, f"{self.path}/{name}")

    def folder(self, tree: Tree = "mirrored") -> Path:
        return cache_folder() / tree / self.scheme / self.path


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tracker")
    return _resolved(os.path.expanduser(os.environ.get("TRACKER_CACHE") or usual))


@cache
def _resolved(path: str) -> Path:
    """A relative path stays the same folder if the script changes its directory."""
    return Path(os.path.realpath(path))


def parse_url(given: str | os.PathLike[str]) -> Url | None:
    """Returns None for a plain path. Any credentials go into ``credentials``."""
    if not (match := _URL.fullmatch(os.fspath(given))):
        return None
    scheme, path, login, query = match[1][:-1].lower(), match[2], "", ""
    if ":" in scheme or scheme == "memory":
        raise UsageError(f"{scheme}:// cannot hold a run; give the URL of the store itself")
    if scheme in ("file", "local"):
        path = path.removeprefix("localhost") if path.startswith("localhost/") else path
        path = path if "://" in match[0] else f"/{path}"
        scheme, path = "file", os.path.abspath(os.path.expanduser(unquote(path)))
    else:
        if with_login := _LOGIN.fullmatch(path):
            login, path = with_login.groups()
        path, _, query = path.partition("?")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if not parts or ".." in parts:
        raise UsageError(
            f"this {scheme}:// URL names no place, or has '..' in it; "
            f"write it as in {scheme}://{'/disk' if scheme == 'file' else 'bucket'}/runs/a"
        )
    url = Url(scheme, "/".join(parts))
    if login or query:
        credentials[url.server] = login, query
    return url


def url_of(folder: Path, tree: Tree | None = None) -> Url | None:
    """Returns the URL that an absolute folder is the local copy of, if it is in the cache."""
    top = cache_folder().parts
    if folder.parts[: len(top)] != top:
        return None
    match folder.parts[len(top) :]:
        case ("mirrored" | "fetched" as found, scheme, *parts) if parts and ".." not in parts:
            return Url(scheme, "/".join(parts)) if tree in (None, found) else None
    return None


def location_of(folder: Path) -> str:
    """Returns what the user calls a run: its URL if it has one, and otherwise its folder."""
    return str(url_of(folder) or folder)
