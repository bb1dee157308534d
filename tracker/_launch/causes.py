"""Which rank's failure came first, and what it was."""

import re
import signal
from collections.abc import Sequence
from typing import Any, Literal

from tracker._log.liveness import hostname
from tracker.events import Model

Note = dict[str, Any]
#: torch raises most errors of a device as a plain RuntimeError, so only their text tells them apart.
_CUDA = re.compile(r"CUDA error|CUDA out of memory|\bCU(BLAS|DNN)_STATUS|unhandled cuda error")


class Cause(Model):
    kind: Literal["error", "cuda_error", "out_of_memory", "signal", "hang", "lost_node"]
    rank: int
    host: str
    message: str
    exit_code: int = 1
    time: float = 0.0
    #: Of several causes, one that follows from another is never the first.
    order: int = 0
    traceback: str = ""
    #: It is the same for two failures that are one bug, and empty where a bug is unlikely.
    origin: list[str] = []  # noqa: RUF012
    step: int | None = None
    is_refusal: bool = False
    #: The text of one of tracker's own errors, which needs no traceback.
    own_message: str = ""


class NodeReport(Model):
    """What became of one node's ranks."""

    has_first_rank: bool
    #: The signal that its launcher has received, or 0.
    stopping: int
    is_asked_to_stop: bool
    #: The folder and the attempt of each run that was opened.
    opened: list[tuple[str, int]]
    hangs: list[Note]
    causes: list[Cause]


def cause_of(
    rank: int,
    code: int,
    exited: float,
    for_memory: bool,
    notes: Sequence[Note],
    signalled: float | None,
) -> Cause | None:
    """``signalled`` is when the launcher began to end this rank, after which nothing is its fault."""
    # The script may have caught the error of an earlier run, and gone on.
    latest = max((at for at, n in enumerate(notes) if n["kind"] in ("began", "ending")), default=0)
    errors = [each for each in notes[latest:] if each["kind"] == "error"]
    signals = [each for each in notes if each["kind"] == "signal"]
    endings = [each for each in notes[latest:] if each["kind"] == "ending"]
    exits = [each for each in notes if each["kind"] == "exit"] + [
        e for e in endings if e.get("is_early")
    ]
    if not code and not any(each.get("is_early") for each in endings):
        return None
    # The others lose their connections to a rank before its process has gone.
    who, when = (
        f"rank {rank} on {hostname()}",
        min([exited, *(n["time"] for n in errors + signals + exits)]),
    )
    fields: dict[str, Any] = {"rank": rank, "host": hostname(), "time": when}
    fields["exit_code"] = 128 - code if code < 0 else code or 1
    if signals:
        fields |= {"kind": "signal", "message": f"{who} received {_name(signals[0]['number'])}"}
    elif errors and (code > 0 or signalled):
        # The run notes an error with its step, and the top of the script may have reworded it.
        error = errors[0] | {key: errors[-1][key] for key in ("own_message", "traceback")}
        kind = "cuda_error" if _CUDA.search(error["message"]) else "error"
        first_line = error["message"].partition("\n")[0]
        fields |= {key: value for key, value in error.items() if key in Cause.model_fields}
        fields |= {"kind": kind, "message": f"{who} raised {first_line}", "time": when}
        fields |= {"order": 2 if error["follows_another"] else 1, "exit_code": max(code, 1)}
        if for_memory and "killed by signal" in first_line:  # as a loader says of its worker
            message = f"a worker of {who} was killed by the out-of-memory killer"
            fields |= {"kind": "out_of_memory", "message": message, "origin": []}
    elif code == -signal.SIGKILL and for_memory and not signalled:
        fields |= {
            "kind": "out_of_memory",
            "message": f"{who} was killed by the out-of-memory killer",
        }
    elif code < 0:
        fields |= {"kind": "signal", "message": f"{who} died of {_name(-code)}"}
    else:
        is_follower = any(each["follows_another"] for each in endings)
        fields |= {"kind": "error", "message": f"{who} exited with code {code}"}
        fields["message"] += "" if code else " in the middle of its loop"
        fields |= {"order": 2 if is_follower else 1, "origin": [f"exit code {code}"]}
    if signalled and when >= signalled:
        fields["order"] = 3
    return Cause.model_validate(fields)


def first_cause(reports: Sequence[NodeReport | None], ranks_on_a_node: int) -> Cause | None:
    """A node whose launcher has not answered has no report."""
    causes = [each for report in reports if report for each in report.causes]
    for hang in (each for report in reports if report for each in report.hangs):
        if not any(each.traceback and each.order == 1 for each in causes):  # else it is a sequel
            message = f"a hang: {hang['message']}"
            return Cause(kind="hang", rank=hang["rank"], host=hang["host"], message=message)
    if None in reports:
        rank = (node := reports.index(None)) * ranks_on_a_node
        message = f"node {node}, which has rank {rank}, no longer answers"
        return Cause(kind="lost_node", rank=rank, host="", message=message)
    return min(causes, key=lambda each: (each.order, each.time), default=None)


def _name(number: int) -> str:
    return signal.Signals(number).name if number in [*signal.Signals] else f"signal {number}"
