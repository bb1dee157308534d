"""Runs a script as ``python`` would. The arguments are ``DIR RESUME [-m] SCRIPT ARG...``."""

import builtins
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType

from tracker_integrations._script import job


def main() -> None:
    dir, resume, *sys.argv = sys.argv[1:]
    sys.orig_argv = [sys.executable, *sys.argv]
    module = sys.argv.pop(1) if sys.argv[0] == "-m" else None
    path = os.path.abspath(sys.argv[0])
    job.begin(dir, bool(resume))
    sys.path.insert(0, os.getcwd() if module else os.path.dirname(os.path.realpath(path)))
    # runpy would put this module back afterwards, and exit handlers may still pickle the script's.
    script = sys.modules["__main__"] = ModuleType("__main__")
    vars(script).update(__builtins__=builtins)
    try:
        if module:
            vars(runpy)["_run_module_as_main"](module)  # which is what `python -m` calls
        else:
            loader = SourceFileLoader("__main__", path)
            vars(script).update(__file__=path, __loader__=loader, __cached__=None)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(script))
    except SystemExit as leaving:
        job.script_ended(leaving)
        raise
    except BaseException as error:
        assert error.__traceback__ is not None
        error.__traceback__ = error.__traceback__.tb_next  # which leaves this frame out
        sys.excepthook(type(error), error, error.__traceback__)
        sys.excepthook = lambda *_: None
        job.script_ended(error)
        raise  # so that Python chooses the exit code, and dies of SIGINT after Ctrl-C
    job.script_ended(None)


if __name__ == "__main__":
    main()
