"""Whole objects under one URL. fsspec is imported only here, and only once a store is opened."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from urllib.parse import unquote

from tracker._shared.files import PARTIAL, replacing, write_atomically
from tracker._shared.secrets import learn, mask_text
from tracker._shared.text import describe, warn
from tracker._shared.urls import Url, credentials
from tracker.errors import TrackerError, UsageError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_PARTS_AT_ONCE = 4
_RECONNECT_SECONDS = 10.0
#: botocore reads these once for a connection, and a login tool may rewrite them during a run.
_KEY_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
}


class StoreError(TrackerError, ConnectionError):
    """A store failed or refused. It is no ``LogError``, which callers take to mean "no run here"."""


class NoBucket(StoreError):
    """The store itself says that the bucket is not there."""


def in_parallel(
    function: Callable[[_Item], _Result], items: Iterable[_Item], threads: int = 8
) -> list[_Result]:
    """Makes several requests at once, since each one mostly waits."""
    from concurrent.futures import ThreadPoolExecutor

    if len(items := list(items)) < 2:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def open_store(url: Url) -> "Store":
    return _FolderStore(url) if url.scheme == "file" else Store(url)


class Store:
    """Owns the way to one URL. Keys are relative to it, and every failure is a ``StoreError``."""

    def __init__(self, url: Url) -> None:
        self.url = url
        self._login, self._query = credentials.get(url.server, ("", ""))
        self._connected, self._has_warned = time.monotonic(), False
        with self._asking("open"):
            self._root: str = self._fs._strip_protocol(
                f"/{url.path}" if url.scheme == "file" else str(url)
            )

    @property
    def _fs(self) -> Any:
        environment = (os.getpid(), *os.environ.items(), *_key_file_stamps())
        return _connect(self.url.server, self._login, self._query, environment)

    @contextmanager
    def _asking(self, action: str) -> Iterator[None]:
        try:
            yield
        except TrackerError:
            raise
        except Exception as error:  # each back end has error types of its own
            if time.monotonic() > self._connected + _RECONNECT_SECONDS:
                self._connected = time.monotonic()
                _connect.cache_clear()  # a new connection asks for credentials again
            learn(self._login)
            cause = mask_text(describe(error))
            advice = "that the disk is mounted and writable"
            if self.url.scheme != "file":
                advice = "the bucket's name, the endpoint and your credentials"
            kind = NoBucket if _code_of(error) == "NoSuchBucket" else StoreError
            raise kind(f"cannot {action} {self.url} ({cause}); check {advice}") from None

    @contextmanager
    def _unless_absent(self, key: str | None = None) -> Iterator[None]:
        """Passes over an object that is not there, but not a 404 from a gateway with no route.

        s3fs raises the same error for both. A listing tells them apart, since it never gets a 404.
        """
        try:
            yield
        except FileNotFoundError as error:
            if _code_of(error) not in (None, "NoSuchKey"):
                folder, _, name = (key or "").rpartition("/")
                if key is None or name in self.children(folder):
                    raise

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}" if key else self._root

    def children(self, key: str = "") -> dict[str, bool]:
        """Lists one level, and says of each name whether it is a folder."""
        entries = []
        with self._asking("list"), suppress(NotADirectoryError), self._unless_absent():
            entries = self._fs.ls(self._path(key), detail=True)
        prefix = self._path(key) + "/"
        names = {
            e["name"].rstrip("/"): e["type"] == "directory" for e in entries if not e.get("islink")
        }
        below = {n.removeprefix(prefix): f for n, f in names.items() if n.startswith(prefix)}
        return {name: is_folder for name, is_folder in below.items() if name not in (".", "..")}

    def sizes(self, key: str) -> dict[str, int]:
        """Returns the size of every object below the key, at any depth."""
        found = {}
        with self._asking("list"), self._unless_absent():
            found = self._fs.find(self._path(key), detail=True)
        return {
            name.removeprefix(self._root + "/"): entry["size"]
            for name, entry in found.items()
            if not name.endswith("/")
        }

    def read(self, key: str) -> bytes | None:
        with self._asking("read"), self._unless_absent(key):
            return bytes(self._fs.cat_file(self._path(key)))
        return None

    def age(self, key: str) -> float | None:
        """Returns the seconds since an object was written by the store's own clock, if it tells."""
        if _EXTRAS.get(self.url.scheme) != "s3":
            return None
        with self._asking("read"):
            bucket, name, _ = self._fs.split_path(self._path(key))
            reply = self._fs.call_s3("head_object", Bucket=bucket, Key=name)
        with suppress(KeyError, ValueError):
            now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"])
            return float((now - reply["LastModified"]).total_seconds())
        return None

    def download(self, key: str, target: Path) -> bool:
        """Returns False if there is no such object. The file appears only once it is whole."""
        with self._asking("fetch from"), self._unless_absent(key), replacing(target) as file:
            self._fs.get_file(self._path(key), file.name)
            return True
        return False

    def write(self, key: str, data: bytes) -> None:
        with self._asking("write to"):
            self._write(self._path(key), data)

    def create(self, key: str, data: bytes) -> bool:
        """Writes an object unless it exists. Returns whether it now holds this data."""
        try:
            with self._asking("write to"):
                self._create(self._path(key), data)
        except StoreError:  # stores have no common error for an object that is in the way
            if (there := self.read(key)) is None:
                raise
            return there == data  # a request whose reply was lost is repeated, and meets itself
        return self.read(key) == data

    def upload(self, key: str, file: BinaryIO, go_on: Callable[[], bool] = lambda: True) -> None:
        """Sends an open file, which may have been deleted, for as long as ``go_on`` says so."""

        def check(*_: object, **__: object) -> None:
            if not go_on():
                raise StoreError(f"the upload of {key} gave way to a newer checkpoint")

        with self._asking("write to"):
            self._upload(self._path(key), file, check)

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            with self._asking("delete from"), suppress(FileNotFoundError):
                self._delete(self._path(key))

    def discard(self, keys: Iterable[str]) -> None:
        """Deletes what only takes up room. Many buckets withhold the right, and the run goes on."""
        try:
            self.delete(keys)
        except StoreError as error:
            if not self._has_warned:
                self._has_warned = True
                warn(f"{error}. The run goes on, and what it no longer needs stays there")

    def _make_parent(self, path: str) -> None:
        if not self._fs.async_impl:  # the object stores have no folders, and would make a bucket
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)

    def _write(self, path: str, data: bytes) -> None:
        self._make_parent(path)
        self._fs.pipe_file(path, data)

    def _create(self, path: str, data: bytes) -> None:
        self._make_parent(path)
        self._fs.pipe_file(path, data, mode="create")

    def _upload(self, path: str, file: BinaryIO, check: Callable[[], None]) -> None:
        from fsspec.callbacks import Callback

        self._make_parent(path)
        self._fs.put_file(f"/dev/fd/{file.fileno()}", path, callback=Callback(hooks={"": check}))

    def _delete(self, path: str) -> None:
        self._fs.rm_file(path)


class _FolderStore(Store):
    """Gives ``file://`` what an object store has anyway: an object is whole and durable, or absent."""

    def _write(self, path: str, data: bytes) -> None:
        write_atomically(Path(path), data, durable=True)

    def _create(self, path: str, data: bytes) -> None:
        draft = Path(f"{path}.{os.urandom(4).hex()}{PARTIAL}")
        write_atomically(draft, data, durable=True)
        try:
            os.link(draft, path)
        except OSError:  # it exists, which this finds too, or the file system has no hard links
            with open(path, "xb") as file:
                file.write(data)
        finally:
            draft.unlink()

    def _upload(self, path: str, file: BinaryIO, check: Callable[[], None]) -> None:
        with replacing(Path(path), durable=True) as target:
            while piece := file.read(2**23):
                check()
                target.write(piece)

    def _delete(self, path: str) -> None:
        os.unlink(path)
        folder = Path(path).parent
        with suppress(OSError):  # which ends this at the first folder that is not empty
            while folder.parent != Path(self._root):
                folder.rmdir()
                folder = folder.parent


def _code_of(error: BaseException) -> str | None:
    """Returns S3's code for an error that s3fs has translated."""
    reply = getattr(error.__cause__, "response", None)
    return str(reply.get("Error", {}).get("Code")) if isinstance(reply, dict) else None


def _key_file_stamps() -> Iterator[tuple[int, int]]:
    for variable, default in _KEY_FILES.items():
        with suppress(OSError):
            status = os.stat(os.path.expanduser(os.environ.get(variable, default)))
            yield status.st_ino, status.st_mtime_ns


@lru_cache(8)
def _connect(server: str, login: str, query: str, environment: object) -> Any:
    """Keeps a connection until ``environment``, which holds its settings, has changed."""
    import fsspec

    scheme, _, host = server.partition("://")
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        extra = _EXTRAS.get(scheme)
        advice = f"pip install 'tracker-bus[{extra}]'" if extra else str(error)
        raise UsageError(f"{scheme}:// needs a package that is not installed; {advice}") from None
    except ValueError:
        raise UsageError(
            f"fsspec knows no {scheme}:// URLs; use s3://, gs:// or file://, or a plain path"
        ) from None
    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
    if _EXTRAS.get(scheme) != "s3":
        address = f"{scheme}://{login}{'@' * bool(login)}{host}/{'?' * bool(query)}{query}"
        return fsspec.url_to_fs(address, **options)[0]
    if login:
        options["key"], options["secret"] = map(unquote, login.split(":", 1))
    # Both s3fs and botocore retry, and by default they take six minutes to give up on a hung store.
    own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    retries = {"mode": "standard", "total_max_attempts": 3}
    # The parts of large files must neither fill the memory nor take the log's connection.
    options["config_kwargs"] = {"retries": retries, "max_pool_connections": 64} | own
    options["max_concurrency"] = _PARTS_AT_ONCE
    filesystem = fsspec.filesystem("s3", **options)
    filesystem.retries = 2
    return filesystem
