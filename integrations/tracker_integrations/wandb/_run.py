"""What ``wandb.init`` returns."""

import enum
import glob
import os
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Literal, Self

from tracker._shared.text import encodable
from tracker.events import Alert
from tracker.plugin import mask_text, warn
from tracker_integrations._adapters import runs
from tracker_integrations._adapters.request import Request
from tracker_integrations._adapters.session import Session, end_with_worker
from tracker_integrations._adapters.unsupported import absent_attribute, skip, tolerant
from tracker_integrations.wandb import _stored, _watch
from tracker_integrations.wandb._artifact import Artifact
from tracker_integrations.wandb._config import Config
from tracker_integrations.wandb._history import History
from tracker_integrations.wandb._summary import Summary
from tracker_integrations.wandb.util import generate_id

_tolerant = tolerant("wandb")
_LEVELS: dict[str, Literal["warning", "error"]] = {"WARN": "warning", "ERROR": "error"}
_GOALS = {"minimize": "min", "maximize": "max"}
_WATCHED = {"all": {"gradients", "parameters"}, None: set()}

#: The runs that have not finished. The last is ``wandb.run``.
active: list["Run"] = []


class AlertLevel(enum.Enum):
    INFO = "INFO"
    WARN = "WARN"
    ERROR = "ERROR"


class Run:
    """Owns W&B's view of one run: its labels, its hooks and the files to keep at the end."""

    url = project_url = sweep_id = sweep_url = None
    offline = True

    def __init__(
        self, session: Session, id: str, labels: Mapping[str, Any], parent: Path, *, resumed: bool
    ) -> None:
        before = session.history if resumed else None
        self.id, self.resumed, self.disabled = id or generate_id(), resumed, session.is_silent
        self.project, self.entity = labels["project"] or "uncategorized", labels["entity"] or ""
        self.group, self.job_type = labels["group"] or "", labels["job_type"] or ""
        self.path = f"{self.entity}/{self.project}/{self.id}".lstrip("/")
        self.config = Config(session, before.config if before else None)
        self.summary = Summary(session, resumed)
        self._session, self._pid, self._parent = session, os.getpid(), parent
        self._history = History(session, resumed, self.summary._committed)
        self.summary._go_on_at(self._history.step)
        self.starting_step, self.start_time = self._history.step, time.time()
        self._name = (before and before.tags.get("wandb.name")) or session.dir.name
        self._tags: tuple[str, ...] = ()
        self._notes: str | None = None
        self._has_goal = self._finished = self._joined = False
        self._hooks: list[tuple[Any, Any]] = []
        #: Maps each pattern that was given to ``save`` to the folder that its names start from.
        self._saved: dict[str, Path] = {}
        self._copied: dict[Path, tuple[int, int]] = {}
        session.tag({f"wandb.{key}": value for key, value in {"id": self.id, **labels}.items()})
        session.flushes.append(self._flush)
        active.append(self)

    @property
    def step(self) -> int:
        return self._history.step

    @property
    def dir(self) -> str:
        """What the script puts here is recorded when the run finishes, as W&B would upload it."""
        (files := self._session.dir / "files").mkdir(exist_ok=True)
        self._saved.setdefault(f"{glob.escape(str(files))}/**", files)
        return str(files)

    @property
    def name(self) -> str:
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = name
        self._session.tag({"wandb.name": name})

    @property
    def tags(self) -> tuple[str, ...]:
        return self._tags

    @tags.setter
    def tags(self, tags: Iterable[str]) -> None:
        self._tags = (tags,) if isinstance(tags, str) else tuple(tags)
        self._session.tag(dict.fromkeys(self._tags, ""))

    @property
    def notes(self) -> str | None:
        return self._notes

    @notes.setter
    def notes(self, notes: str | None) -> None:
        self._notes, before = notes, self._session.history
        if notes and not (before and notes in before.notes):
            self._session.call("note", notes)

    def log(
        self,
        data: Mapping[str, Any],
        step: Any = None,
        commit: bool | None = None,
        sync: Any = None,
    ) -> None:
        try:
            if self._finished:
                return skip("wandb.log", "its run has finished")
            if self._joined:
                self._join_worker()
            if not self.disabled:
                self._history.log(data, None if step is None else int(step), commit)
        except Exception as error:
            skip("wandb.log", error)

    @_tolerant
    def define_metric(
        self,
        name: str,
        step_metric: Any = None,
        step_sync: bool | None = None,
        hidden: bool | None = None,
        summary: str | None = None,
        goal: str | None = None,
        overwrite: bool | None = None,
    ) -> str:
        """The first name with a direction becomes the goal. Points stay at W&B's own step."""
        kinds = [kind.strip() for kind in (summary or "").split(",")]
        if summary:
            self.summary._define(name, kinds)
        modes = [_GOALS[goal]] if goal else [kind for kind in kinds if kind in ("min", "max")]
        if len(modes) == 1 and "*" not in name and not self._has_goal:
            self._has_goal = True
            self._session.call("set_goal", name, modes[0])
        self._session.tag({f"wandb.step_metric.{name}": step_metric})
        axis = None if step_sync is False else step_metric
        self._history.set_axis(name, axis, bool(overwrite) or step_sync is False)
        return name

    @_tolerant
    def watch(
        self,
        models: Any,
        criterion: Any = None,
        log: str | None = "gradients",
        log_freq: int = 1000,
        idx: int | None = None,
        log_graph: bool = False,
    ) -> None:
        def record(name: str, values: Any) -> None:
            self._session.call("log_histogram", name, values, step=self.step)

        for model in models if isinstance(models, list | tuple) else [models]:
            self.unwatch(model)
            number = len({id(watched) for watched, _ in self._hooks}) if idx is None else idx
            prefix, kinds = f"graph_{number}" if number else "", _WATCHED.get(log, {str(log)})
            hooks = _watch.watch(model, prefix, kinds, max(log_freq, 1), record)
            self._hooks += [(model, hook) for hook in hooks]
            if log_graph:
                self._session.call("log_text", f"graph/{number}", str(model), step=self.step)

    def unwatch(self, models: Any = None) -> None:
        chosen = models if isinstance(models, list | tuple) else [models]
        for model, hook in list(self._hooks):
            if models is None or any(model is each for each in chosen):
                hook.remove()
                self._hooks.remove((model, hook))

    @_tolerant
    def save(self, glob_str: Any = None, base_path: Any = None, policy: str = "live") -> list[str]:
        """Keeps the files now, and again at the end if they have changed or appeared since."""
        if glob_str is None:
            return []
        pattern = os.path.abspath(glob_str)
        above = Path(pattern).parent if os.path.isabs(glob_str) else Path.cwd()
        base = Path(os.path.abspath(base_path or above))
        if policy != "now":
            self._saved[pattern] = base
        return [] if policy == "end" else self._keep(pattern, base)

    def restore(
        self, name: str, run_path: str | None = None, replace: bool = False, root: Any = None
    ) -> IO[str]:
        """Opens a file that a run has saved. Like W&B, it raises ValueError without one."""
        folder = self._session.dir
        if run_path and run_path.rpartition("/")[2] != self.id:
            folder = folder_of(run_path, self._parent)
        return _stored.restore_file(folder, name, Path(root or self.dir), replace)

    def use_artifact(self, artifact_or_name: Any, *args: Any, **kwargs: Any) -> Any:
        """Finds an artifact among the runs beside this one. A new one is logged, as in W&B."""
        if isinstance(artifact_or_name, Artifact):
            artifact_or_name = self.log_artifact(artifact_or_name).name
        name = getattr(artifact_or_name, "name", artifact_or_name)
        return _stored.find_artifact(self._parent, str(name))

    def use_model(self, name: str) -> str:
        artifact = _stored.find_artifact(self._parent, name)
        return artifact.file() if len(artifact._files) == 1 else artifact.download()

    def _keep(self, pattern: str, base: Path) -> list[str]:
        files = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
        for file in map(Path, files):
            state = (file.stat().st_mtime_ns, file.stat().st_size)
            if self._copied.get(file) != state:
                self._copied[file] = state
                name = file.relative_to(base).as_posix() if file.is_relative_to(base) else file.name
                self._session.call("log_artifact", file, name, step=self._last_step)
        return files

    @property
    def _last_step(self) -> int:
        return self.step if self._history.row else max(self.step - 1, 0)

    def log_artifact(
        self,
        artifact_or_path: Any,
        name: str | None = None,
        type: str | None = None,
        aliases: Iterable[str] | None = None,
        tags: Any = None,
    ) -> Artifact:
        artifact = artifact_or_path
        if not isinstance(artifact, Artifact):
            path = Path(str(artifact_or_path))
            artifact = Artifact(name or path.name, type or "unspecified")
            (artifact.add_dir if path.is_dir() else artifact.add_file)(path)
        artifact.aliases = [aliases] if isinstance(aliases, str) else list(aliases or ())
        try:
            artifact._record(self._session, self._last_step)
        except Exception as error:
            skip("wandb.log_artifact", error)
        return artifact

    def log_model(self, path: Any, name: str | None = None, aliases: Any = None) -> None:
        self.log_artifact(path, name, "model", aliases)

    @_tolerant
    def alert(self, title: str, text: str, level: Any = None, wait_duration: Any = None) -> None:
        message = encodable(mask_text(f"{title}: {text}"))
        severity = _LEVELS.get(str(getattr(level, "value", level)).upper())
        self._session.call("emit", Alert(kind="wandb", message=message, level=severity or "info"))
        warn(f"alert: {message}")

    def finish(self, exit_code: int | None = None, quiet: bool | None = None) -> None:
        # In a `finally` block, the exception that is on its way up says how the run ended.
        error = sys.exception() if exit_code is None else SystemExit(exit_code)
        self._finish(None if isinstance(error, SystemExit) and not error.code else error)

    def _finish(self, error: BaseException | None) -> None:
        if not self._finished:
            self._flush()
            if self._pid == os.getpid():
                runs.release(self._session, error)

    def _flush(self) -> None:
        if self._finished:
            return
        self.unwatch()
        for pattern, base in self._saved.items():
            with suppress(OSError):  # the script has deleted a file just now
                self._keep(pattern, base)
        self._history.close()
        self.summary._write()
        self._finished = True
        if self in active:
            active.remove(self)

    def _leave_to_parent(self) -> None:
        self._history.leave_to_parent()
        self.summary._unwritten, self._saved, self._hooks, self._joined = {}, {}, [], True

    def _join_worker(self) -> None:
        """Has a worker's last row sent when it exits."""
        self._joined = False
        self._session.flushes.append(self._flush)
        end_with_worker()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_hooks": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.config._session = self._session
        self._leave_to_parent()

    def get_url(self) -> None:
        """An offline run of W&B's has no address either."""

    get_project_url = get_sweep_url = get_url

    def project_name(self) -> str:
        return str(self.project)

    def _label(self, *args: Any, **kwargs: Any) -> None:
        """Transformers names itself here, for W&B's telemetry."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._finish(error)

    def __getattr__(self, name: str) -> Any:
        return absent_attribute("wandb.run", name)


def folder_of(run_path: str, parent: Path) -> Path:
    """Finds the run ``[ENTITY/][PROJECT/]ID`` in the folder."""
    if folder := Request("wandb", parent, resumes=run_path.rpartition("/")[2]).find():
        return folder
    raise _stored.NotFound(f"no run in {parent} has the id of {run_path!r}; check the id")


def _leave_all_to_parent() -> None:
    for run in active:
        run._leave_to_parent()


os.register_at_fork(after_in_child=_leave_all_to_parent)
