"""``tracker sweep``: workers that run each trial as a command."""

import hashlib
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
from tracker._shared.plugins import ENVIRONMENT, SWEPT_VARIABLE, TRIAL_VARIABLE
from tracker._shared.secrets import mask_command, mask_text
from tracker._shared.signals import STOP_SIGNALS
from tracker._shared.text import warn
from tracker._sweep.folder import require_room, runs_of, set_aside
from tracker._sweep.parameters import Value
from tracker._sweep.spec import Spec, WandbSpec
from tracker._sweep.study import Budget, Outcome, Sweep
from tracker._sweep.trial import ended_run, is_finished, outcome_of, pruner_named, tags_of
from tracker.errors import LogError

#: A run that is killed this often while its worker lives, as for lack of memory, counts as failed.
_MOST_KILLS = 3
#: A sweep with no end stops if it begins with this many failed trials.
_MOST_FAILURES = 5


class Workers:
    """Owns the running commands of this process, and the signal that ends them."""

    def __init__(self, spec: Spec, folder: Path, report: Callable[[FrozenTrial], None]) -> None:
        self.signal = 0
        self._spec, self._folder, self._report = spec, folder, report
        self._stopping = threading.Event()
        self._children: set[subprocess.Popen[bytes]] = set()

    def run(self, jobs: int) -> optuna.Study:
        sweeps = [self._open() for _ in range(jobs)]
        earlier = {number: signal.signal(number, self._stop) for number in STOP_SIGNALS}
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
            self._open(may_restart=False)

    def _open(self, *, may_restart: bool = True) -> Sweep:
        spec, samplers = self._spec, optuna.samplers
        if spec.method == "grid":
            grid = {name: each.grid() for name, each in spec.parameters.items()}
            sampler: Any = samplers.GridSampler(grid, seed=0)
        else:
            sampler = samplers.TPESampler() if spec.method == "tpe" else samplers.RandomSampler()
        parameters = {name: each.setting() for name, each in spec.parameters.items()}
        others = spec.model_dump(include={"method", "seeds", "watch"})
        return Sweep(
            self._folder,
            spec.mode or "min",
            normalise({"parameters": parameters} | others),
            storage=spec.storage,
            sampler=sampler,
            pruner=pruner_named(spec.pruner),
            command=hashlib.sha256(repr([spec.train, spec.words()]).encode()).hexdigest(),
            may_restart=may_restart,
        )

    def _stop(self, number: int, frame: object) -> None:
        """Each run saves a checkpoint. A second Ctrl-C would forbid that, so it is sent as SIGTERM."""
        self.signal = number
        self._stopping.set()
        for child in list(self._children):
            child.send_signal(signal.SIGTERM if number == signal.SIGINT else number)

    def _work(self, sweep: Sweep, device: str | None) -> None:
        def run_trial(trial: optuna.Trial, lock: FileLock) -> Outcome | None:
            known = len(trial.params)
            values, results = self._spec.suggest(trial), []
            if known < len(values):  # any run that is there had values that the study has lost
                set_aside(self._folder, runs_of(self._folder, trial.number))
            trial.set_user_attr("given", values)
            for seed in range(self._spec.seeds or 1):
                outcome = self._train(sweep, trial, values, seed, lock, device)
                if not isinstance(outcome, float):
                    return outcome
                results.append(outcome)
            trial.set_user_attr("values", results)
            return statistics.fmean(results)

        try:
            spec, sign = self._spec, -1 if self._spec.mode == "max" else 1
            target = spec.target if isinstance(spec, WandbSpec) else None
            budget = Budget(
                spec.trials,
                spec.minutes,
                lambda v: target is not None and sign * v <= sign * target,
            )
            for ended in sweep.work(budget, run_trial, self._stopping):
                self._report(ended)
                if spec.is_endless and ended.number + 1 >= _MOST_FAILURES:
                    results = (TrialState.COMPLETE, TrialState.PRUNED)
                    if not sweep.study.get_trials(False, results):
                        break
        except BaseException:
            self._stopping.set()
            raise

    def _train(
        self,
        sweep: Sweep,
        trial: optuna.Trial,
        values: Mapping[str, Value],
        seed: int,
        lock: FileLock,
        device: str | None,
    ) -> Outcome | None:
        spec = self._spec
        name = f"{trial.number}-seed-{seed}" if spec.seeds else str(trial.number)
        values = {**values, spec.seed_key: Value.of(seed)} if spec.seeds else values
        run_dir, output = self._folder / name, self._folder / "output" / f"{name}.txt"
        told = {
            "dir": str(run_dir),
            "config": spec.config(values),
            # These two are for `site/sitecustomize.py`.
            "flags": {
                text: data for data, text in values.values() if isinstance(data, bool | list)
            },
            "changes": str(output.with_suffix(".flags")),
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
        if isinstance(spec, WandbSpec):
            variables[SWEPT_VARIABLE] = json.dumps(told["config"])
        if told["flags"] and not spec.train:
            paths = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        code, earlier = None, output.stat().st_size if output.exists() else 0
        for _ in range(_MOST_KILLS):
            if is_finished(run_dir) or self._stopping.is_set():
                break
            code = self._call(spec.arguments(values, run_dir), variables, output, lock)
            if ended_run(run_dir) or (0 <= code < 128 and not _was_killed(run_dir)):
                break
        if record := ended_run(run_dir):
            outcome = outcome_of(record, spec.watch, spec.mode or "min")
        else:
            outcome = TrialState.FAIL
        if outcome is TrialState.FAIL:
            if self._stopping.is_set():
                return None
            said = output.read_bytes()[earlier:][-4000:].decode(errors="replace").strip()
            require_room(run_dir, said)
            last = said.rpartition("\n")[2]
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


def repeating(spec: Spec, folder: Path, trial: FrozenTrial, run_dir: Path) -> list[str]:
    """Returns the command that repeats a trial, with its flags as the script's parser took them."""
    values = values_of(trial) | ({spec.seed_key: Value.of(0)} if spec.seeds else {})
    line = "\0".join(["", *spec.arguments(values, run_dir), ""])
    name = f"{trial.number}-seed-0" if spec.seeds else trial.number
    with suppress(OSError, ValueError):
        for change in json.loads((folder / "output" / f"{name}.flags").read_text()):
            old, new = ("\0".join(["", *words, ""]) for words in change)
            line = line.replace(old, new)
    return line.split("\0")[1:-1]


def values_of(trial: FrozenTrial) -> dict[str, Value]:
    given = trial.user_attrs.get("given") or {k: Value.of(v) for k, v in trial.params.items()}
    return {name: Value(*value) for name, value in given.items()}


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
