"""Checks a tracking URI without importing MLflow."""

import os
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tracker.errors import UsageError

_SERVERS = ("http", "https")
_DATABASES = ("postgresql", "mysql", "mssql", "sqlite")
_SQLITE = "sqlite:///"


@dataclass(frozen=True)
class Address:
    """The location of a tracking store."""

    uri: str = field(repr=False)
    #: The normalised URI without credentials, which is safe in messages and in the run folder.
    public: str
    #: The file of a plain SQLite store.
    database: Path | None = None

    @property
    def is_database(self) -> bool:
        return self.uri.partition(":")[0].partition("+")[0].lower() in _DATABASES

    @classmethod
    def of_database(cls, path: Path) -> "Address":
        path = Path(os.path.abspath(path))
        return cls(f"{_SQLITE}{path}", f"{_SQLITE}{path}", path)

    @classmethod
    def parse(cls, uri: str) -> "Address":
        uri = uri.strip()
        if uri.startswith(_SQLITE) and uri != _SQLITE and "?" not in uri:
            return cls.of_database(Path(unquote(uri.removeprefix(_SQLITE))))
        try:
            parts = urlsplit(uri)
            usable = _is_known(parts.scheme) or uri == "databricks"
            if parts.scheme in _SERVERS:
                usable = bool(parts.hostname) and parts.port != 0
            elif parts.scheme == "sqlite":
                usable = not parts.netloc and len(parts.path) > 1
        except ValueError:
            usable = False
        if not usable:
            shown = uri.rpartition("@")[2].partition("?")[0]
            raise UsageError(
                f"{shown!r} is not an MLflow tracking URI; give http://HOST:PORT, https://HOST, "
                "sqlite:///FILE, a postgresql, mysql or mssql URI, or databricks"
            )
        # Split on the last "@" of all: a database password may hold an unescaped slash.
        scheme, separator, rest = uri.partition("://")
        place = rest.rpartition("@")[2].partition("?")[0].rstrip("/")
        return cls(uri, f"{parts.scheme}://{place}" if separator else scheme)


def _is_known(scheme: str) -> bool:
    if scheme.partition("+")[0] in _DATABASES or scheme in (*_SERVERS, "databricks"):
        return True
    if scheme == "file":
        return os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() in ("1", "true")
    # tracker's own store would turn each delivery into another run.
    return scheme != "tracker" and scheme in entry_points(group="mlflow.tracking_store").names
