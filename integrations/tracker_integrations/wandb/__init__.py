"""W&B's logging calls, recorded in a run: ``import tracker_integrations.wandb as wandb``.

Nothing leaves the machine. Any other name of W&B's exists too. It warns when it is called, and
raises if the script depends on it.
"""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tracker._shared.foreign import in_notebook
from tracker.errors import UsageError
from tracker_integrations._adapters import runs
from tracker_integrations._adapters.request import Request
from tracker_integrations._adapters.session import load, rank
from tracker_integrations._adapters.unsupported import absent_attribute, skip
from tracker_integrations.wandb import _tensorboard, plot, util
from tracker_integrations.wandb._artifact import Artifact
from tracker_integrations.wandb._config import Config, as_dict, defaults
from tracker_integrations.wandb._media import Audio, Histogram, Html, Image, Table, Video
from tracker_integrations.wandb._run import AlertLevel, Run, active, folder_of
from tracker_integrations.wandb._stored import Error, restore_file

__all__ = [
    "AlertLevel",
    "Artifact",
    "Audio",
    "Histogram",
    "Html",
    "Image",
    "Run",
    "Settings",
    "Table",
    "Video",
    "alert",
    "define_metric",
    "finish",
    "init",
    "log",
    "log_artifact",
    "log_model",
    "login",
    "plot",
    "save",
    "unwatch",
    "use_artifact",
    "use_model",
    "util",
    "watch",
]
#: Libraries compare this with the oldest release that they work with.
__version__ = "0.32.0"

_LABELS = ("project", "entity", "group", "job_type")
_UNSUPPORTED = ("fork_from", "resume_from", "save_code", "monitor_gym")
#: This file names the run that ``resume="auto"`` goes on with, if that has not finished.
_LATEST = ".wandb-resume"
_config_before_init = Config(None)


class Settings(SimpleNamespace):
    """Takes any of W&B's settings. Only those that are also arguments of ``init`` have an effect."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)


def init(
    entity: str | None = None,
    project: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    id: str | None = None,
    name: str | None = None,
    notes: str | None = None,
    tags: Iterable[str] | None = None,
    config: Any = None,
    **options: Any,
) -> Run:
    """Opens a run in ``runs/``, which is under ``dir`` if that is given."""
    given = {k: v for k, v in options.items() if v is not None}
    options = as_dict(options.get("settings")) | given | {"entity": entity, "project": project}
    reinit = options.get("reinit", "default")
    if reinit == "default":
        reinit = in_notebook()  # as in W&B, only a notebook starts afresh
    if active and reinit in (False, "return_previous"):
        return active[-1]
    if active and reinit != "create_new":
        active[-1].finish()
    script = runs.script()
    id, name = str(id or os.getenv("WANDB_RUN_ID", "")), str(name or os.getenv("WANDB_NAME", ""))
    resume = options.get("resume") or os.getenv("WANDB_RESUME")
    values = as_dict(config, options.get("config_include_keys"), options.get("config_exclude_keys"))
    values = defaults(options.get("config_paths") or os.getenv("WANDB_CONFIG_PATHS")) | values
    request = Request("wandb", _parent(dir), name, id, config=values)
    if resume in (True, "auto") and not id:
        request = replace(request, resumes=(id := _unfinished_id(request)))
    _check_resume(request, resume)
    # Whoever types `tracker run` wants a record, whatever keeps W&B itself quiet.
    mode = options.get("mode") or (None if script else os.getenv("WANDB_MODE"))
    if mode == "disabled":
        session = runs.silent()
    else:
        session = runs.begin(request if resume else replace(request, name=name or id, resumes=""))
    labels = {key: options.get(key) or os.getenv(f"WANDB_{key.upper()}") for key in _LABELS}
    labels["group"] = labels["group"] or os.getenv("WANDB_RUN_GROUP")
    resumed = bool(resume and session.history and request.is_for(session.history))
    run = Run(session, id, labels, request.parent, resumed=resumed)
    if resume in (True, "auto") and not run.disabled:
        with suppress(OSError):
            (request.parent / _LATEST).write_text(run.id)
    for attribute in ("run", "config", "summary"):
        globals().pop(attribute, None)  # a script may have assigned these, and W&B resets them here
    run.config.update(values)
    if name:
        run.name = name
    run.tags = tags or [tag for tag in os.getenv("WANDB_TAGS", "").split(",") if tag]
    run.notes = notes or os.getenv("WANDB_NOTES")
    for option in filter(options.get, _UNSUPPORTED):
        skip(f"wandb.init({option}=...)")
    if (options.get("sync_tensorboard") or options.get("tensorboard")) and not script:
        skip("wandb.init(sync_tensorboard=...)", "only 'tracker run' can redirect a SummaryWriter")
    return run


def _parent(dir: str | os.PathLike[str] | None) -> Path:
    """Returns the folder that holds the runs."""
    if script := runs.script():
        return script.launch.dir.parent if script.launch.dir else script.launch.parent
    return Path(dir or os.getenv("WANDB_DIR") or ".", "runs").expanduser().absolute()


def _unfinished_id(request: Request) -> str:
    with suppress(OSError, ValueError):
        id = (request.parent / _LATEST).read_text()
        folder = replace(request, resumes=id).find()
        if folder and (record := load(folder)) and record.status in ("killed", "failed"):
            return id
    return ""


def _check_resume(request: Request, resume: object) -> None:
    if resume in ("must", "never") and rank() == 0 and bool(request.find()) != (resume == "must"):
        found = "there is no" if resume == "must" else "there is already a"
        raise UsageError(
            f"resume is {resume!r}, but {found} run with the id {request.resumes!r} in "
            f"{request.parent}; check the id, or use resume='allow'"
        )


def login(*args: Any, **kwargs: Any) -> bool:
    """There is no account to sign in to."""
    return True


def finish(exit_code: int | None = None, quiet: bool | None = None) -> None:
    if active:
        active[-1].finish(exit_code)


def require(*args: Any, **kwargs: Any) -> None:
    """This chooses among W&B's back ends, of which none is used."""


def restore(name: str, run_path: str | None = None, replace: bool = False, root: Any = None) -> Any:
    if active:
        return active[-1].restore(name, run_path, replace, root)
    if not run_path:
        raise UsageError("wandb.restore needs an open run or a run_path; give one")
    return restore_file(folder_of(run_path, _parent(None)), name, Path(root or "."), replace)


join, tensorboard = finish, _tensorboard


def _of_the_run(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not active:
            return skip(f"wandb.{name}", "no run is open; call wandb.init first")
        return getattr(active[-1], name)(*args, **kwargs)

    return call


log = _of_the_run("log")
alert = _of_the_run("alert")
define_metric = _of_the_run("define_metric")
log_artifact = _of_the_run("log_artifact")
log_model = _of_the_run("log_model")
save = _of_the_run("save")
unwatch = _of_the_run("unwatch")
use_artifact = _of_the_run("use_artifact")
use_model = _of_the_run("use_model")
watch = _of_the_run("watch")


def termlog(string: str = "", *args: Any, **kwargs: Any) -> None:
    print(f"wandb: {string}", file=sys.stderr)


termwarn = termerror = termlog


class _OfTheActiveRun:
    """``from wandb import config`` may come before ``init``, so this looks the run up each time."""

    def __init__(self, find: Callable[[], Any]) -> None:
        vars(self)["_find"] = find

    def __getattr__(self, name: str) -> Any:
        return getattr(self._find(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._find(), name, value)

    def __getitem__(self, name: str) -> Any:
        return self._find()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._find()[name] = value

    def __contains__(self, name: str) -> bool:
        return name in self._find()


def __getattr__(name: str) -> Any:
    if name == "run":
        return active[-1] if active else None
    if name in ("sdk", "wandb_run", "data_types"):
        return sys.modules[__name__]  # for `wandb.sdk.wandb_run.Run` and its like
    if name == "integration" and runs.script():
        return import_module("wandb.integration")
    if name in ("config", "summary"):
        if active:
            return getattr(active[-1], name)
        return _OfTheActiveRun(lambda: getattr(active[-1], name) if active else _config_before_init)
    return Error if name.endswith("Error") else absent_attribute("wandb", name)
