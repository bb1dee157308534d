"""torchelastic's agent, which meets the other nodes and starts the ranks, with our rules for when."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch.distributed.elastic.agent.server.api import (
    RunResult,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous import RendezvousError

from tracker._launch import restarts
from tracker._launch.causes import Cause, NodeReport, first_cause
from tracker._launch.node import Node
from tracker._launch.rendezvous import Meeting, handler_for
from tracker._shared.job import Job, Launcher
from tracker._shared.naming import new_name
from tracker._shared.signals import STOP_SIGNALS
from tracker._shared.text import printable
from tracker.errors import RankError

_PASSED_ON = (*STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT)
#: A follower whose trainer was killed ends by itself within this time.
_FOLLOWER_SECONDS = 4.0
_ASKED = "a stop was asked for"


class Settings(NamedTuple):
    #: None means one process that does not see itself as a rank.
    nproc: int | None
    nodes: int
    endpoint: str
    restarts: int
    hang_timeout: float | None


def launch(settings: Settings, words: Sequence[str], folder: Path | None) -> int:
    """``folder`` is for a script that names none. Returns the job's exit code."""
    if (settings.nproc or 1) > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
    if not os.environ.get("TRACKER_DEBUG"):
        logging.disable(logging.ERROR)  # torchelastic would repeat what the ranks have said
    job = Job.from_environment() or Job(name := new_name(), "0", Path("runs", name).absolute())
    spec = WorkerSpec(
        role="default",
        local_world_size=settings.nproc or 1,
        rdzv_handler=handler_for(settings.nodes, settings.endpoint),
        entrypoint=sys.executable,
        args=tuple(word.replace("$", "$$") for word in words),  # they are taken for templates
        max_restarts=settings.restarts,
        monitor_interval=0.05,
    )
    with tempfile.TemporaryDirectory(prefix="tracker-launch-") as scratch:
        agent = _Agent(spec, settings, job._replace(folder=folder or job.folder), Path(scratch))
        try:
            agent.run()
        except (RendezvousError, RuntimeError) as error:
            raise RankError(
                f"the nodes did not meet at {settings.endpoint}, or have lost it ({error}); "
                "start the same command on every node"
            ) from error
        return agent.exit_code


class _Agent(LocalElasticAgent):
    """Owns the budget of restarts, the present start, and the signal that is ending the job."""

    def __init__(self, spec: WorkerSpec, settings: Settings, job: Job, scratch: Path) -> None:
        super().__init__(spec, DefaultLogsSpecs(log_dir=str(scratch / "torchelastic")))
        self.exit_code = 0
        self._settings, self._job, self._scratch = settings, job, scratch
        self._budget = restarts.Budget(settings.restarts)
        self._starts = self._stopping = 0
        self._node: Node | None = None
        self._folder, self._is_starting = "", False
        self._listen()

    def _listen(self) -> None:
        for number in _PASSED_ON:
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: object) -> None:
        self._stopping = self._stopping or number
        if self._node:
            self._node.forward(signal.SIGTERM if number == signal.SIGHUP else number)
        elif not self._is_starting:
            raise SystemExit(128 + number)

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        settings, notes = self._settings, self._scratch / f"notes-{self._starts}"
        notes.touch()
        self._job._replace(start=f"{self._job.start}.{self._starts}").to_environment()
        has_ranks = bool(settings.nproc) or settings.nodes > 1
        Launcher(os.getpid(), str(notes), settings.hang_timeout, has_ranks).to_environment()
        self._starts, self._is_starting = self._starts + 1, True
        handlers = {number: signal.getsignal(number) for number in _PASSED_ON}
        pids: dict[int, Any] = super()._start_workers(worker_group)
        for number, handler in handlers.items():  # torchelastic has put in its own
            signal.signal(number, handler)
        ranks = {pids[each.local_rank]: each.global_rank for each in worker_group.workers}
        self._meeting = Meeting(worker_group.store, worker_group.group_rank or 0, settings.nodes)
        self._node, self._is_starting = Node(ranks, notes, settings.hang_timeout), False
        if self._stopping:
            self._node.forward(self._stopping)
        return pids

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        node, meeting = self._node, self._meeting
        assert node is not None
        node.look()
        if node.has_failed:
            meeting.raise_alarm("hang" if node.hangs else "failure")
        if not ((hangs := meeting.has_alarm("hang")) or meeting.has_alarm("failure")):
            if node.has_exited and not meeting.has_reported:
                meeting.report(node.report(self._stopping))
            if not (node.has_exited and meeting.have_all_reported()):
                return RunResult(WorkerState.HEALTHY)
            ranks = (each.global_rank for each in worker_group.workers)
            return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(ranks))
        meeting.report(node.end(stopping=self._stopping, hangs=hangs))
        if self._goes_on(node, meeting.reports(), worker_group.group_rank == 0):
            worker_group.spec.max_restarts += not self._remaining_restarts
            self._remaining_restarts = max(1, self._remaining_restarts)
        else:
            self._remaining_restarts = 0
        self._node = None
        return RunResult(WorkerState.FAILED)

    def _goes_on(self, node: Node, reports: list[NodeReport | None], is_first: bool) -> bool:
        """The node with rank 0 has the run's folder, so it decides and records."""
        cause, heard = first_cause(reports, self._settings.nproc or 1), [*filter(None, reports)]
        assert cause is not None
        opened = [each for report in heard if report.has_first_rank for each in report.opened]
        progress, decision = restarts.progress_of(cause, opened) if is_first else (0, 0), None
        if self._stopping or any(each.is_asked_to_stop for each in heard):
            decision = _ASKED
        elif is_first:
            decision = self._budget.refusal(cause, progress)
        elif reports[0] is None:
            decision = "its first node is lost"
        gave_up = self._meeting.share(decision if is_first or not reports[0] else None, len(heard))
        node.clear_away(_FOLLOWER_SECONDS if gave_up else 0.0)
        self.exit_code = cause.exit_code if gave_up else 0
        self._folder = opened[-1][0] if opened else self._folder
        if gave_up == _ASKED and not cause.traceback:
            return False
        if is_first and self._folder:
            attempt = opened[-1][1] if opened else None
            restarts.record(self._folder, attempt, cause, progress[1], node.launched, gave_up)
        self._explain(cause, gave_up)
        if is_first and gave_up not in ("", _ASKED):
            restarts.announce(Path(self._folder or self._job.folder), cause, progress[1], gave_up)
        return not (gave_up or self._stopping)

    def _explain(self, cause: Cause, gave_up: str) -> None:
        if not gave_up:
            what = "ending the hang" if cause.kind == "hang" else cause.message
            count = f"restart {self._budget.used} of {self._settings.restarts} without progress"
            lines = [
                f"tracker: {what}; starting the job again" + f" ({count})" * bool(self._budget.used)
            ]
        elif not self._settings.restarts:
            advice = "; run this again to resume" * (cause.kind != "error")
            lines = [f"Error: {cause.own_message or cause.message + advice}"]
        else:
            lines = [] if cause.own_message else cause.traceback.splitlines()
            lines += [f"Error: {restarts.describe_giving_up(cause, gave_up)}"]
        print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)
