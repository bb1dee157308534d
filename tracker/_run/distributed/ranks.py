"""How ranks agree: each one reports to rank 0, which decides and answers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tracker.errors import TrackerError

_Result = TypeVar("_Result")
Decide = Callable[[Sequence[Any]], _Result]


class Ranks:
    """A job of one process. ``GlooRanks`` does the same for several."""

    rank = 0
    size = 1
    #: The master node's address, if the job has several nodes.
    master_address = ""

    def agree(self, label: str, report: Any, decide: Decide[_Result]) -> _Result:
        """Every rank calls this with the same ``label``, and gets what rank 0's ``decide`` returns."""
        return decide([report])

    def agree_or_raise(self, label: str, report: Any, decide: Decide[_Result]) -> _Result:
        """This is ``agree``, but every rank raises a ``TrackerError`` that ``decide`` raised."""

        def caught(reports: Sequence[Any]) -> _Result | TrackerError:
            try:
                return decide(reports)
            except TrackerError as error:
                return error

        if isinstance(result := self.agree(label, report, caught), TrackerError):
            raise result
        return result

    def agree_in_pass(
        self, serial: int, label: str, report: Any, decide: Decide[_Result], *, attach: bool = True
    ) -> _Result | None:
        """This is ``agree``, but it returns None at once if some rank has left that pass.

        Without ``attach``, attachments wait for a later message, since fewer and larger ones cost less.
        """
        return decide([report])

    def collect(self, report: _Result) -> list[_Result]:
        """Sends a report from a background thread. Rank 0 waits for all, and the others go on."""
        return [report]

    def attach_to_messages(self, take: Callable[[], Any]) -> None:
        """Has whatever ``take`` returns, unless that is None, go along with messages to rank 0."""

    def attachments(self) -> list[Any]:
        """Returns on rank 0 what has come along with the other ranks' messages since the last call."""
        return []

    def send_attachments_if_idle(self) -> None:
        """Sends them by themselves if there has been no message for a while. It never blocks."""

    def leave_pass(self, serial: int) -> None:
        """Tells the others not to wait for this rank in that pass. It never blocks."""

    def failure(self, wait: float = 0.0) -> str | None:
        """Says which rank has died or failed, waiting that many seconds for the news."""
        return None

    def close(self, status: str, reason: str) -> None:
        """Tells the others how this rank has ended. From then on it acts as a job of its own."""
