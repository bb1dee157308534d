"""``tracker.start``."""

import os
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tracker._bus import Callbacks, hooks_of, is_sink
from tracker._checkpoints.index import read_index, write_index
from tracker._checkpoints.saver import Saver
from tracker._log.history import History
from tracker._log.liveness import RunLock, hostname
from tracker._log.writer import LogWriter
from tracker._run import ranks as ranks_module
from tracker._run import session
from tracker._run.plan import Plan, Resume, make_plan, no_run
from tracker._run.run import Run
from tracker._run.session import Settings
from tracker._run.values import whole
from tracker._shared import plugins as registry
from tracker._shared.config import SECRET_KEYS, mask_command, normalise
from tracker._shared.text import encodable
from tracker.errors import LogError, TrackerError, UsageError
from tracker.events import Start


def start(
    dir: str | os.PathLike[str] | None = None,
    *,
    config: object = None,
    plugins: Iterable[object] | None = None,
    resume: Resume = "auto",
    rewind_to: int | None = None,
    step: int | None = None,
    distributed: bool | None = None,
    deadline: float = 30.0,
    signals: bool = True,
    secret_keys: Iterable[str] = (),
    decide_every: int | None = None,
    rank_timeout: float = 1800.0,
) -> Run:
    """Opens the run in ``dir``, or a new one under ``runs/``. Use it in ``with``, or call ``finish``.

    Args:
        config: A mapping, dataclass, pydantic model or argparse namespace.
        plugins: Entry-point names, ``{name: options}`` mappings and plugin objects. None means
            console, tensorboard, stats and checkpoint. ``TRACKER_PLUGINS=+a,-b`` edits the list.
        resume: ``"auto"`` goes on with an unfinished run, and refuses a finished one or a changed
            config. True goes on in those cases too. False refuses any run that is there.
        rewind_to: Go back to the checkpoint at this step.
        step: Go on after this step, if you keep your own checkpoints.
        distributed: False where only this rank tracks. By default torchrun is detected.
        deadline: Seconds that the end of the run waits for sinks.
        signals: Whether SIGTERM, SIGUSR1 and Ctrl-C save a checkpoint before they end the run.
        secret_keys: More config keys and flags whose text is masked.
        decide_every: Steps between routine decision points: 100, or 20 across ranks.
        rank_timeout: Seconds to wait for another rank.
    """
    if resume not in ("auto", True, False):
        raise UsageError(f"resume is {resume!r}; choose from: 'auto', True, False")
    if rewind_to is not None and (step is not None or dir is None):
        raise UsageError("rewind_to needs the run's folder, and cannot be combined with step")
    for name, seconds in (("deadline", deadline), ("rank_timeout", rank_timeout)):
        if not isinstance(seconds, int | float) or not 0 <= seconds < 1e9:
            raise UsageError(f"{name} is {seconds!r}; give a number of seconds")
    rewind_to = None if rewind_to is None else whole("rewind_to", rewind_to, 0)
    step = None if step is None else whole("step", step, 0)
    every = None if decide_every is None else whole("decide_every", decide_every, 1)
    secrets = (*SECRET_KEYS, *([secret_keys] if isinstance(secret_keys, str) else secret_keys))
    values = None if config is None else normalise(config, secrets)
    enabled = registry.resolve(plugins)
    callbacks = Callbacks(enabled)
    sinks = [plugin for plugin in enabled if is_sink(hooks_of(plugin))]
    folder = None if dir is None else Path(dir).expanduser().resolve()

    ranks = ranks_module.join(distributed, rank_timeout)
    with ExitStack() as on_failure:
        on_failure.callback(ranks.close, "failed", "it could not open the run")
        locks: list[RunLock] = []

        def lead(_: Sequence[Any]) -> Plan | TrackerError:
            try:
                run_dir = folder or _new_folder()
                if rewind_to is not None and not run_dir.is_dir():
                    raise no_run(run_dir)
                session.take_over(run_dir)
                locks.append(RunLock(run_dir))
                on_failure.callback(locks[0].release)
                return make_plan(
                    run_dir, values, resume if resume == "auto" else bool(resume), rewind_to, step
                )
            except TrackerError as error:
                return error  # every rank raises it

        plan = ranks.meet("tracker.start", None, lead)
        if isinstance(plan, TrackerError):
            raise plan
        plan.dir = folder or plan.dir  # nodes need not share a disk, nor its layout
        first = Start(
            step=plan.step,
            time=time.time(),
            run_id=plan.run_id,
            attempt=plan.attempt,
            name=encodable(plan.dir.name),
            host=hostname(),
            pid=os.getpid(),
            command=mask_command([sys.executable, *sys.orig_argv[1:]], secrets),
            world_size=ranks.size,
            sinks=[sink.sink_info() for sink in sinks if sink.given is not None],
            from_position=plan.from_position,
            from_step=plan.from_step,
            supersedes=plan.supersedes,
        )
        resumed = plan.metadata.start is not None
        writer = LogWriter(plan.dir, first, plan.metadata, ranks.rank)
        on_failure.callback(writer.close)
        saver = _saver(plan, writer) if ranks.rank == 0 else Saver(plan.dir, [], [], writer)
        settings = Settings(deadline, signals, secrets, every or (100 if ranks.size == 1 else 20))
        run = Run(plan, settings, ranks, writer, saver, callbacks, next(iter(locks), None), resumed)
        on_failure.pop_all()
    run._begin(values, sinks)
    return run


def _new_folder() -> Path:
    path = Path("runs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(3).hex()}").resolve()
    try:
        path.mkdir(parents=True)
    except OSError as error:
        raise LogError(f"cannot create {path}: {error.strerror}; give start a folder") from None
    return path


def _saver(plan: Plan, writer: LogWriter) -> Saver:
    history = History(plan.dir)
    listed = [checkpoint for checkpoint in read_index(history) if checkpoint not in plan.useless]
    if plan.useless:
        with suppress(OSError):
            write_index(plan.dir, listed)
    kept = history.surviving(listed)
    saver = Saver(plan.dir, kept, [each for each in listed if each not in kept], writer)
    saver.delete(checkpoint.path for checkpoint in plan.useless)
    saver.clear_partial_files()
    return saver
