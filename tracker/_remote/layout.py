"""The objects of a run at a URL. docs/log-format.md describes them.

Each is immutable or belongs to one attempt, so an attempt that was replaced overwrites nothing.
"""

import re
import time
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from tracker._log.format import ATTEMPT_FILE, LOG_DIR
from tracker._log.liveness import STALE_SECONDS, hostname
from tracker._remote.store import Store, StoreError
from tracker._shared.files import inside, read_small, write_atomically
from tracker.errors import LogError
from tracker.events import Checkpoint, Model, StoredFile

_Model = TypeVar("_Model", bound=Model)
FORMAT = 1
CLAIMS, CHECKPOINTS, FILES = "attempts", "checkpoints", "files"
#: The local folder's notes on how it relates to the URL.
NOTES = ".remote"
_CLAIM = re.compile(r"([0-9]{4,9})\.json")
PARTS = f"{CHECKPOINTS}/parts"
#: A part's name begins with the attempt and the step that wrote it.
PART = re.compile(rf"{PARTS}/([0-9]{{4,9}})-([0-9]{{8,19}})-[0-9a-f]{{12}}[\w.-]*")
#: The user may keep files of their own under ``checkpoints/``, and those are never deleted.
CHECKPOINT_KEY = re.compile(rf"{CHECKPOINTS}/[0-9]{{4,9}}/[0-9a-f]{{12}}/.+|{PART.pattern}")
_SEGMENT = re.compile(r"([0-9]{4,9})-([0-9]+)-([0-9]+)\.jsonl")


class Seal(Model):
    """An earlier attempt, and how much of its log counts. Bytes that it sends later do not."""

    token: str = ""
    size: int = 0


class Claim(Model):
    """Created exclusively to begin an attempt, and written once more with the seals."""

    format: int = FORMAT
    attempt: int
    #: Tells this attempt from another of the same number, in a run that was deleted and made again.
    token: str
    host: str
    pid: int
    time: float
    #: It is None until the attempt has taken the run over, and readers pass such a claim by.
    seals: dict[int, Seal] | None = None

    def follows(self, other: "Claim") -> bool:
        """Whether this is that attempt, or goes on from it."""
        return other.token in (self.token, (self.seals or {}).get(other.attempt, Seal()).token)


class Heartbeat(Model):
    host: str
    pid: int
    time: float
    #: An attempt is ending while it sends what is left.
    state: Literal["open", "ending", "closed"]

    def may_go_on(self) -> bool:
        """Whether another may follow it, as far as that can be told without a clock."""
        return self.state != "closed" and (self.host != hostname() or _is_running(self.pid))


def _is_running(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except (psutil.NoSuchProcess, ValueError):
        return False


class Index(Model):
    """The checkpoints whose files are all at the URL."""

    checkpoints: list[Checkpoint]


class Segment(NamedTuple):
    """Whole lines of one attempt's log. Segments may overlap, and then hold the same bytes."""

    attempt: int
    start: int
    end: int

    @property
    def key(self) -> str:
        return f"{LOG_DIR}/{self.attempt:04d}-{self.start:012d}-{self.end:012d}.jsonl"


def claim_key(attempt: int) -> str:
    return f"{CLAIMS}/{attempt:04d}.json"


def index_key(attempt: int) -> str:
    return f"index/{attempt:04d}.json"


def heartbeat_key(attempt: int) -> str:
    return f"heartbeat/{attempt:04d}.json"


def files_of(checkpoint: Checkpoint) -> list[StoredFile]:
    """Lists all of a checkpoint's files, with the ``.pt`` file first."""
    main = StoredFile(path=checkpoint.path, size=checkpoint.size, sha256=checkpoint.sha256)
    return [main, *checkpoint.shards, *checkpoint.parts]


def checkpoint_key(checkpoint: Checkpoint, file: StoredFile) -> str:
    if PART.fullmatch(file.path):
        return file.path
    path = checkpoint.repeats if file.path == checkpoint.path and checkpoint.repeats else file.path
    name = path.removeprefix(f"{CHECKPOINTS}/")
    return f"{CHECKPOINTS}/{checkpoint.position.attempt:04d}/{checkpoint.sha256[:12]}/{name}"


def dump(model: Model) -> bytes:
    return model.model_dump_json().encode()


def _read(store: Store, key: str, kind: type[_Model]) -> _Model | None:
    if (data := store.read(key)) is None:
        return None
    try:
        return kind.model_validate_json(data)
    except ValueError:
        raise StoreError(f"{store.url}/{key} is damaged; restore it from a copy") from None


def claimed(store: Store) -> list[int]:
    """Returns the numbers of the attempts that have a claim, in order."""
    return sorted(int(m[1]) for m in map(_CLAIM.fullmatch, store.children(CLAIMS)) if m)


def current_claim(store: Store) -> Claim | None:
    """Returns the claim of the attempt that took the run over last, or None if there is no run."""
    for number in reversed(claimed(store)):
        claim = _read(store, claim_key(number), Claim)
        if claim and claim.format > FORMAT:
            raise StoreError(f"{store.url} was written by a newer release; upgrade tracker")
        if claim and claim.seals is not None:
            return claim
    return None


def read_heartbeat(store: Store, attempt: int) -> Heartbeat | None:
    return _read(store, heartbeat_key(attempt), Heartbeat)


def last_sign_of_life(store: Store, attempt: int) -> float | None:
    """Returns the time of a live attempt's heartbeat by this machine's clock, or None."""
    if not (beat := read_heartbeat(store, attempt)) or not beat.may_go_on():
        return None
    age: float | None = time.time() - beat.time
    if abs(age or 0) > STALE_SECONDS:  # one of the two clocks may be off
        age = store.age(heartbeat_key(attempt))
    return time.time() - age if age is not None and age <= STALE_SECONDS else None


def stored_checkpoints(store: Store, attempt: int) -> list[Checkpoint]:
    index = _read(store, index_key(attempt), Index)
    return index.checkpoints if index else []


def segments(store: Store) -> dict[int, list[Segment]]:
    """Returns for each attempt the fewest segments that cover its log from the start, with no gap."""
    names = store.children(LOG_DIR)
    if any(map(ATTEMPT_FILE.fullmatch, names)):
        raise StoreError(
            f"{store.url} holds a plain run folder; open that by its path, or make a run at "
            "another URL from it with `tracker cp`"
        )
    found = [Segment(*map(int, m.groups())) for m in map(_SEGMENT.fullmatch, names) if m]
    chains: dict[int, list[Segment]] = {}
    for segment in sorted(found, key=lambda each: (each.start, -each.end)):
        chain = chains.setdefault(segment.attempt, [])
        if segment.start <= length(chain) < segment.end:
            chain.append(segment)
    return chains


def length(chain: list[Segment]) -> int:
    return chain[-1].end if chain else 0


def note_claim(run_dir: Path, claim: Claim, *, own: bool) -> None:
    """Notes in a local folder which attempt it is a copy of, and whether it made that attempt."""
    write_atomically(inside(run_dir, f"{NOTES}/claim.json"), dump(claim), durable=own)
    if own:
        write_atomically(inside(run_dir, f"{NOTES}/own"), claim.token.encode(), durable=True)


def noted_claim(run_dir: Path) -> Claim | None:
    try:
        return Claim.model_validate_json(read_small(inside(run_dir, f"{NOTES}/claim.json")))
    except (OSError, ValueError, LogError):
        return None


def own_claim(run_dir: Path) -> Claim | None:
    """Returns the claim of the folder's latest attempt, if that was made in this folder."""
    claim, path = noted_claim(run_dir), inside(run_dir, f"{NOTES}/own")
    return claim if claim and path.exists() and read_small(path) == claim.token.encode() else None
