"""The messages between the server and its clients, and the interface that carries them.

A message has a header, which is sent as JSON, and named tensors. Clients are not trusted, so every
field of a reply has limits.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

Weights = Mapping[str, Tensor]
#: Each tensor's shape and type, by name.
Layout = dict[str, tuple[tuple[int, ...], str]]
FailureKind = Literal["empty", "shape", "non_finite", "out_of_range", "no_answer", "error"]

LONGEST_REASON = 2000
_MOST_MEANS = 1000

_Key = Annotated[bytes, Field(min_length=32, max_length=32)]
_Name = Annotated[str, Field(min_length=1, max_length=1000)]
_Examples = Annotated[int, Field(ge=1, le=2**48)]
_Seconds = Annotated[float, Field(ge=0, le=1e9)]
_Weight = Annotated[float, Field(ge=0, le=1e30)]
_Word = Annotated[int, Field(ge=0, lt=2**64)]


class _Header(BaseModel):
    model_config = ConfigDict(
        frozen=True, ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings"
    )


class Exchange(_Header):
    """One attempt at a secure sum: the clients' public keys in order, and their total examples."""

    id: _Key
    keys: list[_Key]
    examples: _Examples


class KeyRequest(_Header):
    type: Literal["key"] = "key"
    exchange: _Key


class TrainRequest(_Header):
    """Asks a client to train. The global weights are sent with it."""

    type: Literal["train"] = "train"
    round: int
    #: The schedule's multiplier for this round.
    multiplier: float
    #: The tensors that are not averaged, and so are not sent back.
    fixed: list[str]
    exchange: Exchange | None = None


class UnlockRequest(_Header):
    type: Literal["unlock"] = "unlock"
    exchange: _Key


class Spent(_Header):
    """The time that a client reports having spent."""

    compute: _Seconds = 0.0
    copying: _Seconds = 0.0
    communication: _Seconds = 0.0


class Key(_Header):
    type: Literal["key"] = "key"
    key: _Key
    examples: _Examples


class Update(_Header):
    """A client's result. It comes with the trained weights, or with one tensor named ``masked``."""

    type: Literal["update"] = "update"
    examples: _Examples
    spent: Spent = Spent()
    #: Each mean with its weight, unmasked.
    means: dict[_Name, tuple[float, _Weight]] = Field({}, max_length=_MOST_MEANS)
    #: Each mean as a masked total and a masked weight.
    masked_means: dict[_Name, tuple[_Word, _Word]] = Field({}, max_length=_MOST_MEANS)
    #: The first client sends these: the lock encrypted with each client's pad, and its digest.
    seals: list[_Key] = []
    digest: _Key | None = None


class Pad(_Header):
    type: Literal["pad"] = "pad"
    pad: _Key


class Failure(_Header):
    type: Literal["failure"] = "failure"
    kind: FailureKind
    reason: str = Field(max_length=LONGEST_REASON)
    spent: Spent = Spent()


Request = KeyRequest | TrainRequest | UnlockRequest
Reply = Key | Update | Pad | Failure


class Refusal(Exception):
    """Raised to leave a client out of this round. It carries the reason as a ``Failure``."""

    def __init__(self, kind: FailureKind, reason: str) -> None:
        super().__init__(reason)
        self.failure = Failure(kind=kind, reason=reason[:LONGEST_REASON])


@dataclass
class Answer:
    reply: Reply
    tensors: Weights = field(default_factory=dict)
    #: The server's time on sending the request and fetching this answer, without the wait between.
    seconds: float = 0.0
    #: Whether the request reached the client, as far as the server knows.
    delivered: bool = True
    #: What the client raised, where it shares the server's process.
    error: Exception | None = None


class Transport(Protocol):
    """The interface through which the server reaches its clients."""

    @property
    def names(self) -> Sequence[str]:
        """Every client of the run, reachable or not."""

    @property
    def remote(self) -> bool:
        """Whether the clients are on hosts of their own, and so work at the same time."""

    def ask(self, names: Sequence[str], request: Request, tensors: Weights) -> Iterator[Answer]:
        """Yields one answer for each name, in order, and fetches each only when it is needed.

        A client that does not answer in time yields a ``Failure``. What it sends later is never read.
        """
