"""``tracker sweep``: workers that run each trial as a command."""

import json
import os
import signal
import statistics
import subprocess
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

import tracker
from tracker._shared.config import normalise
from tracker._shared.files import FileLock, replacing
from tracker._shared.plugins import ENVIRONMENT, TRIAL_VARIABLE
from tracker._shared.secrets import mask_command, mask_text
from tracker._shared.text import warn
from tracker._sweep.spec import Spec
from tracker._sweep.study import Budget, Outcome, Sweep
from tracker._sweep.trial import ended_run, outcome_of, pruner_named, tags_of
from tracker.errors import LogError

#: A run that is killed this often while its worker lives, as for lack of memory, counts as failed.
_MOST_KILLS = 3
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class Workers:
    """Owns the running commands of this process, and the signal that ends them."""

    def __init__(self, spec: Spec, folder: Path, report: Callable[[FrozenTrial], None]) -> None:
        self.signal = 0
        self._spec, self._folder, self._report = spec, folder, report
        self._stopping = threading.Event()
        self._children: set[subprocess.Popen[bytes]] = set()

    def run(self, jobs: int) -> optuna.Study:
        sweeps = [self._open() for _ in range(jobs)]
        earlier = {number: signal.signal(number, self._stop) for number in _SIGNALS}
        try:
            with ThreadPoolExecutor(jobs) as pool:
                list(pool.map(self._work, sweeps, _devices(jobs)))
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)
        return sweeps[0].study

    def check(self) -> None:
        """Raises if the folder holds a sweep with other settings."""
        if self._folder.exists():
            self._open()

    def _open(self) -> Sweep:
        spec, samplers = self._spec, optuna.samplers
        if spec.method == "grid":
            sampler: Any = samplers.GridSampler(spec.grid(), seed=0)
        else:
            sampler = samplers.TPESampler() if spec.method == "tpe" else samplers.RandomSampler()
        settings = normalise(spec.model_dump(include={"parameters", "method", "seeds", "watch"}))
        options = {"storage": spec.storage, "sampler": sampler, "pruner": pruner_named(spec.pruner)}
        return Sweep(self._folder, spec.mode or "min", settings, **options)

    def _stop(self, number: int, frame: object) -> None:
        """Each run saves a checkpoint. A second Ctrl-C would forbid that, so it is sent as SIGTERM."""
        self.signal = number
        self._stopping.set()
        for child in list(self._children):
            child.send_signal(signal.SIGTERM if number == signal.SIGINT else number)

    def _work(self, sweep: Sweep, device: str | None) -> None:
        def run_trial(trial: optuna.Trial, lock: FileLock) -> Outcome | None:
            values, results = self._spec.suggest(trial), []
            for seed in range(self._spec.seeds or 1):
                outcome = self._train(sweep, trial, values, seed, lock, device)
                if not isinstance(outcome, float):
                    return outcome
                results.append(outcome)
            trial.set_user_attr("values", results)
            return statistics.fmean(results)

        try:
            budget = Budget(self._spec.trials, self._spec.minutes)
            for ended in sweep.work(budget, run_trial, self._stopping):
                self._report(ended)
        except BaseException:
            self._stopping.set()
            raise

    def _train(
        self,
        sweep: Sweep,
        trial: optuna.Trial,
        values: Mapping[str, Any],
        seed: int,
        lock: FileLock,
        device: str | None,
    ) -> Outcome | None:
        spec = self._spec
        name = f"{trial.number}-seed-{seed}" if spec.seeds else str(trial.number)
        values = {**values, spec.seed_key: seed} if spec.seeds else values
        run_dir, output = self._folder / name, self._folder / "output" / f"{name}.txt"
        told = {
            "dir": str(run_dir),
            "config": {} if spec.train else values,
            "tags": tags_of(self._folder, sweep.id, trial.number),
            "watch": spec.watch,
            "mode": spec.mode,
            # The first seed decides, since the other trials' reports are those of their first.
            "pruner": spec.pruner if seed == 0 else "none",
            "study": [sweep.study.study_name, spec.storage, trial._trial_id],
        }
        variables = os.environ | {TRIAL_VARIABLE: json.dumps(told), "TRACKER_DIR": str(run_dir)}
        variables[ENVIRONMENT] = f"{variables.get(ENVIRONMENT, '')},+sweep_trial"
        variables |= {"CUDA_VISIBLE_DEVICES": device} if device else {}
        code = None
        for _ in range(_MOST_KILLS):
            if ended_run(run_dir) or self._stopping.is_set():
                break
            code = self._call(spec.arguments(values, run_dir), variables, output, lock)
            if 0 <= code < 128 and not _was_killed(run_dir):
                break
        if record := ended_run(run_dir):
            outcome = outcome_of(record, spec.watch, spec.mode or "min")
        else:
            outcome = TrialState.FAIL
        if not record and self._stopping.is_set():
            return None
        if outcome is TrialState.FAIL:
            last = output.read_bytes()[-2000:].decode(errors="replace").strip().rpartition("\n")[2]
            if code == 0 and not record:
                last += " (it left no run; have it call tracker.start, or use tracker run)"
            warn(f"trial {trial.number} failed; see {output}, which ends: {last}")
        return outcome

    def _call(
        self, words: list[str], variables: Mapping[str, str], output: Path, lock: FileLock
    ) -> int:
        """The command shares the lock, so its trial stays taken if only this process is killed."""
        output.parent.mkdir(exist_ok=True)
        with output.open("ab") as file:
            child = subprocess.Popen(
                words,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                pass_fds=[lock.fileno()],
            )
        self._children.add(child)
        if self._stopping.is_set():
            child.terminate()
        try:
            return child.wait()
        finally:
            self._children.discard(child)
            _mask_output(output, words)


def _mask_output(output: Path, command: list[str]) -> None:
    """The command writes straight to the file, so that it can outlive this process."""
    mask_command(command, ())
    with suppress(OSError), output.open("rb") as printed, replacing(output) as masked:
        while lines := printed.readlines(2**20):
            masked.write(os.fsencode(mask_text(os.fsdecode(b"".join(lines)))))


def _was_killed(run_dir: Path) -> bool:
    try:
        return tracker.load(run_dir).status == "killed"
    except LogError:
        return False


def _gpu_count() -> int:
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    return 0


def _devices(jobs: int) -> list[str | None]:
    """Gives each job a GPU of its own. A single job keeps them all."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = map(str, range(_gpu_count())) if listed is None else listed.split(",")
    found = [each.strip() for each in devices if each.strip()]
    if jobs > len(found) > 0:
        warn(f"there are {jobs} jobs and {len(found)} GPUs, so some jobs share one")
    return [found[job % len(found)] if found and jobs > 1 else None for job in range(jobs)]
