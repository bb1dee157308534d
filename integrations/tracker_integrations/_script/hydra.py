"""Gives each job of Hydra's multirun its own runs, whichever launcher calls it."""

import sys
from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any

from tracker._shared.foreign import loaded
from tracker._shared.secrets import SECRET_KEYS, mask_command
from tracker_integrations._adapters import runs
from tracker_integrations._adapters.session import rank
from tracker_integrations._script import signals


def with_own_runs(run_job: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run_job)
    def run(*args: Any, **kwargs: Any) -> Any:
        given, script = signature(run_job).bind(*args, **kwargs).arguments, runs.script()
        if script is None or rank() != 0 or given.get("job_subdir_key") is None:
            return run_job(*args, **kwargs)  # only a multirun has a folder for each job
        overrides = mask_command(list(given["config"].hydra.overrides.task), SECRET_KEYS)
        outer, end = _mlflow_run(), script.begin_job(" ".join(overrides))
        result = run_job(*args, **kwargs)  # what this raises ends the script, and with it the runs
        error = result._return_value if result.status.name == "FAILED" else None
        while _mlflow_run() not in (None, outer):  # the next job would go on with it
            sys.modules["mlflow"].end_run("FAILED" if error else "FINISHED")
        end(error or (KeyboardInterrupt() if signals.told_to_stop(exited=False) else None))
        return result

    return run


def _mlflow_run() -> str | None:
    run = mlflow.active_run() if (mlflow := loaded("mlflow")) else None
    return run.info.run_id if run else None
