"""``tracker.start``: it checks its arguments, takes the folder and builds the run."""

import os
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tracker._bus import Dispatcher, hooks_of, is_sink
from tracker._checkpoints import loading, storage
from tracker._checkpoints.linked import adopt_linked_folder
from tracker._checkpoints.manager import CheckpointManager
from tracker._delivery.takeover import give_up, take_over, writable_folder
from tracker._log.history import History
from tracker._log.liveness import RunLock, hostname
from tracker._log.reader import attempt_numbers
from tracker._log.writer import LogWriter
from tracker._run.arguments import integer, text
from tracker._run.attempt import Attempt
from tracker._run.distributed import connect
from tracker._run.distributed.ranks import Ranks
from tracker._run.parts import Parts
from tracker._run.plan import Plan, make_plan, nothing_to_rewind, plan_edit, plan_rerun
from tracker._run.process import open_runs
from tracker._run.process.resources import Resources
from tracker._run.recording.device import Cuda
from tracker._run.recording.rerun import Rerun
from tracker._run.run import Run
from tracker._shared import plugins as registry
from tracker._shared.config import normalise
from tracker._shared.files import run_path
from tracker._shared.job import Job, numbered
from tracker._shared.naming import new_name
from tracker._shared.plugins import Plugin
from tracker._shared.rehearsal import Rehearsal
from tracker._shared.resume_policy import (
    ResumeOption,
    TrainerCheckpoint,
    check_resume_argument,
    refusal,
)
from tracker._shared.secrets import SECRET_KEYS, mask_command
from tracker._shared.text import encodable, warn
from tracker._shared.urls import location_of, url_of
from tracker._state import frames
from tracker.errors import LogError, UsageError
from tracker.events import Start


@dataclass(frozen=True)
class Options:
    """The checked arguments of ``start``."""

    dir: Path | None
    config: dict[str, Any] | None = None
    plugins: Sequence[Plugin] = ()
    resume: ResumeOption = "auto"
    rewind_to: int | None = None
    step: int | TrainerCheckpoint | None = None
    distributed: bool | None = None
    deadline: float = 30.0
    signals: bool = True
    secret_keys: Sequence[str] = SECRET_KEYS
    transient: frozenset[str] = frozenset()
    decide_every: int | None = None
    rank_timeout: float = 1800.0
    cuda: Cuda = field(default_factory=Cuda)
    edit: bool = False

    def plan(self, run_dir: Path, damaged: Mapping[str, str] | None = None) -> Plan:
        if self.edit:
            return plan_edit(run_dir)
        resume, rewind_to, job = self.resume, self.rewind_to, Job.from_environment()
        goes_back = resume == "restart" or rewind_to is not None
        if goes_back and job and job.started_earlier(_latest_launch(run_dir)):
            resume, rewind_to = True, None  # to go back again would lose what the job has trained
        return make_plan(run_dir, self.config, resume, rewind_to, self.step, damaged or {})


def start(
    dir: str | os.PathLike[str] | None = None,
    *,
    config: object = None,
    plugins: Iterable[object] | None = None,
    resume: ResumeOption = "auto",
    rewind_to: int | None = None,
    step: int | None = None,
    distributed: bool | None = None,
    deadline: float = 30.0,
    signals: bool = True,
    secret_keys: Iterable[str] = (),
    transient: Iterable[str] = (),
    decide_every: int | None = None,
    rank_timeout: float = 1800.0,
) -> Run:
    """Opens the run in ``dir``, or a new one under ``runs/``. Use it in ``with``, or call ``finish``.

    Args:
        dir: A folder, or a URL such as ``s3://bucket/runs/a`` that a local folder is mirrored to.
            The default is ``TRACKER_DIR``, if that is set.
        config: A mapping, dataclass, pydantic model or argparse namespace.
        plugins: Entry-point names, ``{name: options}`` mappings and plugin objects. None means
            console, tensorboard, stats, checkpoint, system, alerts, and provenance with no diff.
            ``TRACKER_PLUGINS=+a,-b`` edits the list.
        resume: ``"auto"`` goes on with an unfinished run, and refuses a finished one or a changed
            config. True goes on in those cases too. False refuses any run that is there.
            ``"must"`` refuses to start from nothing, and goes on with a finished run too.
            ``"restart"`` abandons the folder's history, if it has one, and begins at step 0.
        rewind_to: Go back to the checkpoint at this step.
        step: Go on after this step, if you keep your own checkpoints.
        distributed: False where only this rank tracks. By default torchrun is detected.
        deadline: Seconds that the end of the run waits for sinks, and for the URL.
        signals: Whether SIGTERM, SIGUSR1, SIGUSR2 and Ctrl-C save a checkpoint before they end it.
        secret_keys: More config keys and flags whose text is masked.
        transient: Variables that checkpoints leave out, such as ``cache`` or ``self.cache``.
        decide_every: Steps between routine decision points: 100, or 20 across ranks.
        rank_timeout: Seconds to wait for another rank.
    """
    dir = os.environ.get("TRACKER_DIR") or None if dir is None else dir
    if rewind_to is not None and (step is not None or dir is None):
        raise UsageError("rewind_to needs the run's folder, and cannot be combined with step")
    for name, seconds in (("deadline", deadline), ("rank_timeout", rank_timeout)):
        if not isinstance(seconds, int | float) or not 0 <= seconds < 1e9:
            raise UsageError(f"{name} is {seconds!r}; give a number of seconds")
    secrets = (*SECRET_KEYS, *registry.as_list(secret_keys))
    options = Options(
        dir=None if dir is None else writable_folder(dir),
        config=None if config is None else normalise(config, secrets),
        resume=check_resume_argument(resume),
        rewind_to=None if rewind_to is None else integer("rewind_to", rewind_to, 0),
        step=step if isinstance(step, TrainerCheckpoint | None) else integer("step", step, 0),
        decide_every=None if decide_every is None else integer("decide_every", decide_every, 1),
        plugins=registry.resolve(plugins),
        distributed=distributed,
        deadline=deadline,
        signals=signals,
        secret_keys=secrets,
        transient=frozenset(text("transient", name) for name in registry.as_list(transient)),
        rank_timeout=rank_timeout,
    )
    if rehearsal := Rehearsal.from_environment():
        options = _rehearsed(options, rehearsal)
    frames.claim(sys._getframe(1))
    return open_run(options)


def _rehearsed(options: Options, rehearsal: Rehearsal) -> Options:
    from tracker._run.rehearsing import plugins_for

    run_dir = options.dir or rehearsal.folder_for(None)
    is_redone = run_dir == rehearsal.target
    return replace(
        options,
        dir=run_dir,
        plugins=plugins_for(rehearsal, run_dir, options.plugins),
        resume="auto" if is_redone or options.resume == "must" else options.resume,
        rewind_to=None,
    )


def open_run(options: Options) -> Run:
    began = time.time()
    dispatcher = Dispatcher(options.plugins)
    sinks = [plugin for plugin in options.plugins if is_sink(hooks_of(plugin))]
    ranks = connect(options.distributed, options.rank_timeout)
    lock: RunLock | None = None
    with ExitStack() as on_failure:
        on_failure.callback(ranks.close, "failed", "it could not open the run")

        def take_folder(_: object) -> str:
            nonlocal lock
            named = options.dir and (options.dir.is_dir() or url_of(options.dir))
            if options.resume == "must" and not named:
                raise refusal(options.dir or Path("runs"), "missing")
            run_dir = options.dir or _new_folder()
            if options.rewind_to is not None and not (run_dir.is_dir() or url_of(run_dir)):
                raise nothing_to_rewind(run_dir)
            if not options.edit:
                open_runs.abandon(run_dir)
            lock = RunLock(run_dir)
            on_failure.callback(lock.release)
            adopt_linked_folder(run_dir)
            if url := url_of(run_dir):
                take_over(url, run_dir, lambda: options.plan(run_dir))
                on_failure.callback(give_up, url, run_dir)
            return location_of(run_dir)

        taken = ranks.agree_or_raise("tracker.start", None, take_folder)
        run_dir = options.dir or run_path(taken)  # nodes may mount the folder in different places
        plan = _verified_plan(run_dir, options, ranks)
        manager = CheckpointManager(run_dir, ranks, plan.kept, plan.abandoned, plan.stale)
        contents = None
        if plan.checkpoint:
            contents = manager.resume_from(plan.checkpoint, plan.lost_parts)
        rerun = plan_rerun(plan, contents, ranks.rank)
        first = _start_event(plan, rerun, sinks, ranks.size, options.secret_keys, began)
        writer = LogWriter(plan.dir, first, plan.metadata, ranks.rank)
        on_failure.callback(writer.close)
        parts = Parts(
            plan,
            contents,
            rerun,
            writer,
            manager,
            dispatcher,
            ranks,
            secret_keys=options.secret_keys,
            transient=options.transient,
            decide_every=options.decide_every or (100 if ranks.size == 1 else 20),
            cuda=options.cuda,
        )
        on_failure.pop_all()
    attempt = Attempt(plan, parts, Resources(plan.dir, lock, sinks), options.deadline)
    run = Run(attempt)
    dispatcher.bind(run)
    attempt.begin(options.config, handle_signals=options.signals)
    return run


def _verified_plan(run_dir: Path, options: Options, ranks: Ranks) -> Plan:
    """Has rank 0 plan the attempt, and plan again for as long as its checkpoint proves damaged."""
    damaged: dict[str, str] = {}
    while True:
        plan = ranks.agree_or_raise("tracker.start", None, lambda _: options.plan(run_dir, damaged))
        files = loading.damaged_on_ranks(run_dir, plan.checkpoint, ranks) if plan.checkpoint else []
        is_mendable = all(storage.INITIAL in path for path in files)
        if is_mendable:
            cure = "the script's own frozen weights will stand in for it, if they are the same"
        else:
            cure = "looking for an earlier checkpoint"
        is_news = bool(files) and files[0] not in damaged.values()  # many may share one part
        if is_news and ranks.rank == 0 and (is_mendable or options.rewind_to is None):
            warn(f"{run_dir / files[0]} is damaged; {cure}")
        if is_mendable or not plan.checkpoint:
            if plan.warning and ranks.rank == 0:
                warn(f"{run_dir}: {plan.warning}")
            return replace(plan, dir=run_dir, lost_parts=files)
        damaged[plan.checkpoint.path] = files[0]


def _start_event(
    plan: Plan,
    rerun: Rerun,
    sinks: Sequence[Plugin],
    world_size: int,
    secret_keys: Sequence[str],
    began: float,
) -> Start:
    return Start(
        step=plan.step,
        time=began,
        run_id=plan.run_id,
        attempt=plan.attempt,
        name=encodable(plan.dir.name),
        host=hostname(),
        pid=os.getpid(),
        command=mask_command([sys.executable, *sys.orig_argv[1:]], secret_keys),
        world_size=world_size,
        launch=job.launch if (job := Job.from_environment()) and not plan.edit else "",
        sinks=[sink.sink_info() for sink in sinks if sink.given is not None],
        from_position=plan.from_position,
        deferred=rerun.rewinds,  # nothing is abandoned until the script proves to be training
        from_step=plan.from_step,
        supersedes=rerun.supersedes,
        edit=plan.edit,
    )


def _latest_launch(run_dir: Path) -> str:
    starts = History(run_dir).starts.values() if attempt_numbers(run_dir) else ()
    return next((each.launch for each in reversed([*starts])), "")


def _new_folder() -> Path:
    """The runs that a job opens get the same folders each time that it is started."""
    if job := Job.from_environment():
        folders = map(writable_folder, numbered(job.folder))
        return next(each for each in folders if _latest_launch(each) != job.launch)
    path = Path("runs", new_name()).resolve()
    try:
        path.mkdir(parents=True)
    except OSError as error:
        raise LogError(f"cannot create {path}: {error.strerror}; give start a folder") from None
    return path
