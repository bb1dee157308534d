"""Which rank's failure came first, and what it was."""

import re
import signal
from collections.abc import Sequence
from typing import Any, NamedTuple

from tracker._log.liveness import hostname
from tracker.events import FailureCause, Model

Note = dict[str, Any]
#: torch raises most errors of a device as a plain RuntimeError, so only their text tells them apart.
_CUDA = re.compile(r"CUDA error|CUDA out of memory|\bCU(BLAS|DNN)_STATUS|unhandled cuda error")


class Cause(Model):
    kind: FailureCause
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


class Exit(NamedTuple):
    """How a rank's process ended. A negative code is a signal."""

    code: int
    time: float
    #: Whether the kernel had just killed a process for lack of memory.
    for_memory: bool


def cause_of(rank: int, exit: Exit, notes: Sequence[Note], signalled: float | None) -> Cause | None:
    """``signalled`` is when the launcher began to end this rank, after which nothing is its fault."""
    # The script may have caught the error of an earlier run, and gone on.
    latest = max((at for at, n in enumerate(notes) if n["kind"] in ("began", "ending")), default=0)
    errors, endings = _of_kind("error", notes[latest:]), _of_kind("ending", notes[latest:])
    signals, early = _of_kind("signal", notes), [each for each in endings if each.get("is_early")]
    if not (exit.code or early):
        return None
    who = f"rank {rank} on {hostname()}"
    if signals:
        fields = {"kind": "signal", "message": f"{who} received {_name(signals[0]['number'])}"}
    elif errors and (exit.code > 0 or signalled):
        fields = _raised(who, exit, errors)
    elif exit.code == -signal.SIGKILL and exit.for_memory and not signalled:
        fields = _out_of_memory(who)
    elif exit.code < 0:
        fields = {"kind": "signal", "message": f"{who} died of {_name(-exit.code)}"}
    else:
        fields = _exited(who, exit.code, endings)
    # The others lose their connections to a rank before its process has gone.
    signs = errors + signals + early + _of_kind("exit", notes)
    when = min([exit.time, *(each["time"] for each in signs)])
    code = 128 - exit.code if exit.code < 0 else exit.code or 1
    cause = Cause.model_validate(
        {"exit_code": code, **fields, "rank": rank, "host": hostname(), "time": when}
    )
    return cause.model_copy(update={"order": 3}) if signalled and when >= signalled else cause


def _of_kind(kind: str, notes: Sequence[Note]) -> list[Note]:
    return [each for each in notes if each["kind"] == kind]


def _raised(who: str, exit: Exit, errors: Sequence[Note]) -> dict[str, Any]:
    # The run notes an error with its step, and the top of the script may have reworded it.
    error = errors[0] | {key: errors[-1][key] for key in ("own_message", "traceback")}
    first_line = error["message"].partition("\n")[0]
    fields = {key: value for key, value in error.items() if key in Cause.model_fields} | {
        "kind": "cuda_error" if _CUDA.search(error["message"]) else "error",
        "message": f"{who} raised {first_line}",
        "order": 2 if error["follows_another"] else 1,
        "exit_code": max(exit.code, 1),
    }
    if exit.for_memory and "killed by signal" in first_line:  # as a loader says of its worker
        return fields | _out_of_memory(f"a worker of {who}") | {"origin": []}
    return fields


def _out_of_memory(who: str) -> dict[str, Any]:
    return {"kind": "out_of_memory", "message": f"{who} was killed by the out-of-memory killer"}


def _exited(who: str, code: int, endings: Sequence[Note]) -> dict[str, Any]:
    return {
        "kind": "error",
        "message": f"{who} exited with code {code}" + " in the middle of its loop" * (not code),
        "order": 2 if any(each["follows_another"] for each in endings) else 1,
        "origin": [f"exit code {code}"],
    }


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
