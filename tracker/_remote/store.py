"""Whole objects under one URL. fsspec is imported only here, and only once a store is opened."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from urllib.parse import unquote

from tracker._shared.files import PARTIAL, replacing, write_atomically
from tracker._shared.secrets import learn, mask_text
from tracker._shared.text import describe
from tracker._shared.urls import Url, credentials
from tracker.errors import TrackerError, UsageError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_PARTS_AT_ONCE = 4


class StoreError(TrackerError, ConnectionError):
    """A store failed or refused. It is no ``LogError``, which callers take to mean "no run here"."""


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
        self._login, query = credentials.get(url.server, ("", ""))
        with self._asking("open"):
            environment = (os.getpid(), *os.environ.items())
            self._fs = _connect(url.server, self._login, query, environment)
            self._root: str = self._fs._strip_protocol(
                f"/{url.path}" if url.scheme == "file" else str(url)
            )

    @contextmanager
    def _asking(self, action: str) -> Iterator[None]:
        try:
            yield
        except TrackerError:
            raise
        except Exception as error:  # each back end has error types of its own
            learn(self._login)
            cause = mask_text(describe(error))
            advice = "that the disk is mounted and writable"
            if self.url.scheme != "file":
                advice = "the bucket's name, the endpoint and your credentials"
            raise StoreError(f"cannot {action} {self.url} ({cause}); check {advice}") from None

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}" if key else self._root

    def children(self, key: str = "") -> dict[str, bool]:
        """Lists one level, and says of each name whether it is a folder."""
        entries = []
        with self._asking("list"), suppress(FileNotFoundError, NotADirectoryError):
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
        with self._asking("list"), suppress(FileNotFoundError):
            found = self._fs.find(self._path(key), detail=True)
        return {
            name.removeprefix(self._root + "/"): entry["size"]
            for name, entry in found.items()
            if not name.endswith("/")
        }

    def read(self, key: str) -> bytes | None:
        with self._asking("read"), suppress(FileNotFoundError):
            return bytes(self._fs.cat_file(self._path(key)))
        return None

    def download(self, key: str, target: Path) -> bool:
        """Returns False if there is no such object. The file appears only once it is whole."""
        with self._asking("fetch from"), suppress(FileNotFoundError), replacing(target) as file:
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
