"""One start of this node's ranks: watching them, ending them, and saying what became of them."""

import json
import os
import re
import signal
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tracker._launch.causes import Cause, Exit, NodeReport, Note, cause_of
from tracker._log.liveness import hostname

#: The ranks that a failure leaves behind get this long to end, as under torchrun.
_GRACE_SECONDS = 30.0
#: Most notice the failure by themselves within this time, and need no signal.
_NOTICE_SECONDS = 0.5
#: After a stop that was asked for they may have much to save. The scheduler has its own limit.
_STOPPING_SECONDS = 3600.0
_COUNTERS = Path("/proc/vmstat")


class Node:
    """Owns what is known of the ranks. torchelastic owns the processes, and collects their status."""

    def __init__(self, ranks: Mapping[int, int], notes: Path, hang_timeout: float | None) -> None:
        """``ranks`` has each process's rank by its id, which is also that of its session."""
        self.launched = time.time()
        self._ranks, self._path, self._hang_timeout = ranks, notes, hang_timeout
        self._notes: list[Note] = []
        self._offset = 0
        self._exits: dict[int, Exit] = {}
        self._signalled: dict[int, float] = {}
        self._stopped_since: dict[int, float] = {}
        self._memory_kills = deque([_memory_kills()], maxlen=100)

    @property
    def has_failed(self) -> bool:
        return any(each.code for each in self._exits.values()) or self.hangs

    @property
    def hangs(self) -> bool:
        return bool(self._noted("hang"))

    @property
    def has_exited(self) -> bool:
        return len(self._exits) == len(self._ranks)

    def _noted(self, kind: str, session: int | None = None) -> list[Note]:
        return [n for n in self._notes if n["kind"] == kind and session in (None, n["session"])]

    def look(self) -> None:
        statuses = {pid: _status(pid) for pid in self._ranks.keys() - self._exits.keys()}
        self._memory_kills.append(_memory_kills())
        for pid, status in statuses.items():
            if status and status.si_code == os.CLD_STOPPED:
                self._note_stopped(pid)
                continue
            self._stopped_since.pop(pid, None)
            if status:
                code = status.si_status * (1 if status.si_code == os.CLD_EXITED else -1)
                for_memory = self._memory_kills[-1] > self._memory_kills[0]
                self._exits[pid] = Exit(code, time.time(), for_memory)
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines = file.read().rpartition(b"\n")[0].splitlines(keepends=False)
        self._offset += sum(len(line) + 1 for line in lines)
        self._notes += map(json.loads, lines)

    def _note_stopped(self, pid: int) -> None:
        """A rank that is stopped before it opens its run has no watchdog. One that has is quicker."""
        seconds = time.monotonic() - self._stopped_since.setdefault(pid, time.monotonic())
        margin = _GRACE_SECONDS if self._noted("opened") else 0.0
        if self._hang_timeout and seconds > self._hang_timeout + margin:
            rank, host = self._ranks[pid], hostname()
            message = f"rank {rank} on {host} has been stopped for {seconds:.0f} s"
            fields = {"time": time.time(), "session": pid, "rank": rank, "host": host}
            self._notes.append({"kind": "hang", "message": message} | fields)

    def forward(self, number: int) -> None:
        """Ctrl-C goes to all of a rank's processes, as it would from a terminal."""
        for pid in self._ranks.keys() - self._exits.keys():
            with suppress(OSError):
                (os.killpg if number == signal.SIGINT else os.kill)(pid, number)

    def end(self, *, stopping: int, hangs: bool) -> NodeReport:
        """Ends the ranks that are left. ``stopping`` is the signal that the launcher has received."""
        is_asked = self._is_asked_to_stop(stopping)
        grace = 0.0 if hangs else _STOPPING_SECONDS if is_asked else _GRACE_SECONDS
        began = time.monotonic()
        while not self.has_exited:
            waited = time.monotonic() - began
            for pid in self._ranks.keys() - self._exits.keys():
                is_ending = bool(stopping or self._noted("ending", pid))
                is_late = waited >= (grace if is_ending else min(grace, _GRACE_SECONDS))
                if is_late or pid in self._stopped_since or self.hangs:
                    self._send(pid, signal.SIGKILL)
                elif not is_ending and pid not in self._signalled and waited > _NOTICE_SECONDS:
                    self._send(pid, signal.SIGTERM)
            if waited > grace + _GRACE_SECONDS:
                break  # it is stuck in a driver, where no signal reaches it
            time.sleep(0.02)
            self.look()
        return self.report(stopping)

    def _is_asked_to_stop(self, stopping: int) -> bool:
        return bool(stopping or self._noted("stop"))

    def _send(self, pid: int, number: int) -> None:
        self._signalled.setdefault(pid, time.time())
        with suppress(OSError):
            os.kill(pid, number)

    def report(self, stopping: int) -> NodeReport:
        causes = map(self._cause, self._ranks)
        return NodeReport(
            has_first_rank=0 in self._ranks.values(),
            stopping=stopping,
            is_asked_to_stop=self._is_asked_to_stop(stopping),
            opened=[(each["dir"], each["attempt"]) for each in self._noted("opened")],
            hangs=self._noted("hang")[:1],
            causes=[each for each in causes if each],
        )

    def _cause(self, pid: int) -> Cause | None:
        notes = [each for each in self._notes if each["session"] == pid]
        exit = self._exits.get(pid, Exit(-signal.SIGKILL, time.time(), for_memory=False))
        return cause_of(self._ranks[pid], exit, notes, self._signalled.get(pid))

    def clear_away(self, seconds: float) -> None:
        """Kills what the ranks have left running, after that long for a follower to end by itself."""
        deadline = time.monotonic() + seconds
        for group in self._ranks:
            with suppress(OSError):
                while time.monotonic() < deadline and _has_members(group):
                    time.sleep(0.02)
                os.killpg(group, signal.SIGKILL)


def _status(pid: int) -> Any:
    """Looks at a child's status, and leaves it there."""
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT)


def _has_members(group: int) -> bool:
    import psutil

    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def _memory_kills() -> int:
    """Counts the processes that Linux has killed for lack of memory, in any control group."""
    with suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", _COUNTERS.read_text(), re.M):
            return int(match[1])
    return 0
