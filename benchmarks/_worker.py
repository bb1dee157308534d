"""The inside of a measuring process. It runs in the peers' environment too, without tracker."""

import json
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import psutil


def _report(result: dict[str, Any]) -> None:
    Path(sys.argv[1]).write_text(json.dumps(result))


def die(result: dict[str, Any], helpers: list[psutil.Process] | None = None) -> NoReturn:
    """Reports, then kills this process and those it started, as a scheduler kills a job.

    Finding them takes milliseconds, so give ``helpers`` where the kill has to be prompt.
    """
    _report(result)
    for helper in psutil.Process().children(recursive=True) if helpers is None else helpers:
        with suppress(psutil.NoSuchProcess):
            helper.kill()
    os.kill(os.getpid(), signal.SIGKILL)
    raise AssertionError("survived SIGKILL")


if __name__ == "__main__":
    module, name, arguments = sys.argv[2:]
    _report(getattr(import_module(module), name)(Path.cwd(), **json.loads(arguments)))
