"""Every error that tracker raises on purpose. A message gives the cause and what to do about it."""

from collections.abc import Mapping
from typing import Literal

__all__ = [
    "CheckpointError",
    "ClientError",
    "LogError",
    "MetricError",
    "RankError",
    "ResumeError",
    "TrackerError",
    "UnknownMetricError",
    "UsageError",
]

ResumeReason = Literal["exists", "missing", "finished", "config_changed", "in_use"]


class TrackerError(Exception):
    """The base of them all."""


class UsageError(TrackerError, ValueError):
    """An argument, option or config value cannot be used."""


class MetricError(UsageError, TypeError):
    """A value given to ``run.log`` is not one number."""


class ResumeError(TrackerError):
    """The run in a folder cannot be opened as asked: it is finished, changed or in use."""

    def __init__(
        self,
        *args: object,
        reason: ResumeReason | None = None,
        changes: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(*args)
        #: Why it was refused, or None for a cause that only the message gives.
        self.reason: ResumeReason | None = reason
        #: Maps each dotted config key that differs to the text ``old -> new``.
        self.changes: dict[str, str] = dict(changes or {})


class LogError(TrackerError):
    """A folder holds no log that this release can read, or none can be created there."""


class UnknownMetricError(TrackerError, KeyError):
    """A run has no metric of that name."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would put the message in quotes


class CheckpointError(TrackerError):
    """A checkpoint is missing, damaged or could not be saved."""


class RankError(TrackerError):
    """Another rank died, fell silent or is at a different place in the loop."""


class ClientError(TrackerError):
    """Too few clients are left for a federated round."""
