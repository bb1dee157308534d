"""Gathers and writes one attempt's provenance."""

import json
import os
import platform
import re
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from tracker import Run
from tracker.errors import UsageError
from tracker.events import Start, Tags
from tracker.plugin import SinkContext, warn, write_atomically
from tracker_plugins._forks import no_fork
from tracker_plugins.provenance import _git
from tracker_plugins.provenance._gpus import gpu_names

# Only these are recorded, since any other variable may hold a secret.
_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUBLAS_WORKSPACE_CONFIG", "PYTORCH_CUDA_ALLOC_CONF"),
    *("OMP_NUM_THREADS", "PYTHONHASHSEED", "CONDA_DEFAULT_ENV", "SLURM_JOB_ID"),
)
_FIELD = re.compile(r"^(Name|Version): *(\S+)", re.MULTILINE)


def write_provenance(
    run: Run, start: Start, cwd: Path, repository: str | None, diff_limit: int
) -> None:
    # Git comes first, before the user has had time to edit the code again.
    folders = [cwd / os.path.expanduser(repository)] if repository else [*_script_folder(), cwd]
    described = (_git.describe(folder, diff_limit) for folder in folders)
    git, diff = next(filter(None, described), (None, b""))
    if repository and not git:
        warn(f"provenance: {repository} is not in a git repository with a commit")
    if git:
        with suppress(UsageError):  # the run has ended
            run.emit(Tags(tags=_tags(git)))
    details = {
        "attempt": start.attempt,
        "time": start.time,
        "command": start.command,
        "cwd": str(cwd),
        "host": start.host,
        "world_size": start.world_size,
        "platform": _platform(),
        "cpus": os.cpu_count(),
        "gpus": gpu_names(),
        "python": {"version": platform.python_version(), "executable": sys.executable},
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "git": git,
    }
    folder = SinkContext(run.dir, run.id, start.attempt, False).path(f"provenance/{start.attempt}")
    if diff:
        write_atomically(folder / "diff.patch", diff)
    write_atomically(folder / "provenance.json", json.dumps(details, indent=2).encode() + b"\n")
    write_atomically(folder / "packages.txt", _packages().encode())


def _platform() -> str:
    with no_fork:  # it may start `uname`
        return platform.platform()


def _script_folder() -> list[Path]:
    """Returns the script's folder, unless this is a notebook or an installed program."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    if not script:
        return []
    folder = Path(script).resolve().parent
    prefix = Path(sys.prefix).resolve()
    installed = folder == prefix / "bin" or folder.is_relative_to(prefix / "lib")
    return [] if installed or "site-packages" in folder.parts else [folder]


def _packages() -> str:
    versions: dict[str, str] = {}
    for distribution in metadata.distributions():
        # Parsing all of each file, as `distribution.metadata` does, would slow the first steps.
        text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
        fields = dict(_FIELD.findall(text.partition("\n\n")[0][:4096])[::-1])
        if "Name" in fields and "Version" in fields:
            versions.setdefault(fields["Name"], fields["Version"])  # the first one is imported
    return "".join(f"{name}=={versions[name]}\n" for name in sorted(versions, key=str.lower))


def _tags(git: dict[str, Any]) -> dict[str, str]:
    branch = git["branch"].encode(errors="backslashreplace").decode()
    dirty = {True: "true", False: "false", None: "unknown"}[git["dirty"]]
    return {"git.commit": git["commit"], "git.branch": branch, "git.dirty": dirty}
