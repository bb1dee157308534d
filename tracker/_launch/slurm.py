"""Writes the job script of ``tracker submit``, and tells that script how its run stands."""

import argparse
import re
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from string import Template

from tracker._shared.naming import new_name
from tracker.errors import TrackerError, UsageError

#: The warning comes this long before the time limit, or a quarter of the limit if that is less.
_WARNING_SECONDS = 300
#: A run that has ended this many times without getting further is not requeued.
_STALLED_STARTS = 3
_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT, signal.SIGURG)


class _Script(Template):
    delimiter = "@"
    idpattern = "(?!)"
    braceidpattern = "[a-z]+"


def job_script(options: Sequence[str], command: Sequence[str]) -> str:
    """Returns a script for sbatch that runs ``command`` until it ends by itself."""
    for option in options:
        if "\n" in option or "\r" in option:
            raise UsageError(f"sbatch cannot take a line break in an option; remove it: {option!r}")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-t", "--time", nargs="?")
    parser.add_argument("--signal", nargs="?")
    given, _ = parser.parse_known_args(options)
    warning, request = _warning(given.signal or f"USR1@{_warning_seconds(given.time or '')}")
    # The last of an option's values wins. sbatch reads quotes as a shell does, but not backslashes.
    directives = shlex.join([*options, f"--signal={request}"]).replace("\\", "\\\\")
    return _Script(Path(__file__).with_name("job.sh").read_text()).safe_substitute(
        options=directives,
        command=shlex.join(command),
        python=shlex.quote(sys.executable),
        folder=shlex.quote(str(Path.cwd() / "runs" / new_name())),
        warning=warning,
    )


def _warning_seconds(limit: str) -> int:
    """``limit`` is in one of sbatch's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)):
        return _WARNING_SECONDS  # such as UNLIMITED; sbatch refuses what is no limit at all
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(match[1] or 0) + sum(map(int.__mul__, parts, units))
    return min(max(seconds, 60) // 4, _WARNING_SECONDS) if seconds else _WARNING_SECONDS


def _warning(request: str) -> tuple[str, str]:
    """Returns the signal's name, and the request for it, addressed to the job script (``B:``)."""
    match = re.fullmatch(r"(?:([RB]+):)?(?:SIG)?(\w+)(@\d+)?", request.upper())
    for each in _WARNINGS:
        if match and match[2] in (name := each.name.removeprefix("SIG"), str(each.value)):
            return name, f"{'R' * ('R' in (match[1] or ''))}B:{name}{match[3] or ''}"
    raise UsageError(
        f"--signal={request} is no warning that the job can tell from a cancellation; use "
        "--signal=USR1@SECONDS, which reaches the command as SIGTERM"
    )


def _standing(folder: str) -> str:
    """Returns the run's status, ``stalled``, or nothing if the job's run is in another folder."""
    from tracker._record.record import load
    from tracker.events import End

    try:
        record = load(folder)
        ends = [event.step for event in record.events() if isinstance(event, End)]
    except TrackerError:
        return ""
    earlier, latest = ends[:-_STALLED_STARTS], ends[-_STALLED_STARTS:]
    is_stalled = record.status != "finished" and earlier and max(latest) <= max(earlier)
    return "stalled" if is_stalled else record.status


if __name__ == "__main__":
    print(_standing(sys.argv[1]))
