"""Python imports this as it starts, in each process that a script under ``tracker run`` starts.

That may be any Python, with or without tracker.
"""

import contextlib
import os
import sys


def _redirect() -> None:
    # Sinks and servers need the real MLflow.
    words = [word for word in getattr(sys, "orig_argv", [])[1:] if not word.startswith("-")]
    program = os.path.basename(words[0]) if words else ""
    is_tool = program in ("tracker", "mlflow") or program.startswith(("tracker._", "mlflow."))
    if "_TRACKER_RUN" in os.environ and not is_tool:
        with contextlib.suppress(ImportError, SyntaxError, TypeError):
            from tracker_integrations._script import redirect

            redirect.install()


def _import_the_hidden_one() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError:
        sys.modules[__name__] = ours


if __name__ == "sitecustomize":
    _redirect()
    _import_the_hidden_one()
