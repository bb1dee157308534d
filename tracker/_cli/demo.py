import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import click

import tracker
from tracker._cli._common import say
from tracker._shared.naming import new_name


@click.command("demo")
def command() -> None:
    """Train a small CNN on digits, in a new folder under runs/, and say how to look at it."""
    from tracker._shared.plugins import build, installed
    from tracker.training._config import load

    build("mlflow", {}, installed())  # a bad MLFLOW_TRACKING_URI is no fault of the demo's config
    folder = Path("runs", f"demo-{new_name()}")
    say(f"Training a small CNN on scikit-learn's digits, in {folder}")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # more threads only slow so small a model
    experiment = load(Path(__file__).with_name("demo.yaml"), [f"run={folder}"])
    # Training is over in seconds, while a slow machine may still be creating MLflow's database.
    embedded = os.environ.get("MLFLOW_TRACKING_URI", "").strip().partition(":")[0] in ("", "sqlite")
    experiment.train(say, resume=False, deadline=300 if embedded else 30)

    accuracy = tracker.load(folder).metric("valid/accuracy").values[-1]
    say("")
    say(f"Done: valid/accuracy {accuracy:.4f}. To look at the run:")
    for what, how in _ways_to_look(folder):
        say(f"  {what:<13}{how}")
    say("")
    say(f"To train on your own data: {_command('tracker', 'init', '--data', 'FOLDER')}")


def _ways_to_look(folder: Path) -> Iterator[tuple[str, str]]:
    from tracker.events import Start

    record = tracker.load(folder)
    start = next(event for event in record.events() if isinstance(event, Start))
    sinks = {sink.name: sink.destination for sink in start.sinks}  # recorded without credentials
    yield "Terminal", _command("tracker", "show", folder)
    yield "Browser", _command("tracker", "ui", folder.parent)
    if "tensorboard" in sinks:
        yield "TensorBoard", _command("tensorboard", "--logdir", folder / "tensorboard")
        if not find_spec("tensorboard") and not shutil.which("tensorboard"):
            python = Path(sys.executable).name
            yield "", f"(get it first: {_command(python, '-m', 'pip', 'install', 'tensorboard')})"
    if "mlflow" in sinks:
        store = sinks["mlflow"] or f"sqlite:///{folder.parent.absolute() / 'mlflow.db'}"
        if store.startswith("sqlite:"):
            yield "MLflow", _command("mlflow", "ui", "--backend-store-uri", store)
        elif store.startswith(("http:", "https:", "databricks")):
            yield "MLflow", store
        else:
            ui = _command("mlflow", "ui", "--backend-store-uri")
            yield "MLflow", f'{ui} "$MLFLOW_TRACKING_URI"'
    if "stats" in sinks:
        yield "Stats", shlex.join(["cat", str(folder / "Stats")])
    if "plots" in sinks:
        yield "Curve", shlex.quote(str(folder / "plots" / "learning_curve.png"))
    if record.best:
        yield "Checkpoints", shlex.join(["ls", str(folder / "checkpoints")])


def _command(name: str, *arguments: str | Path) -> str:
    """Builds a command that works when pasted, even if this Python's environment is not active."""
    own, found = Path(sys.executable).with_name(name), shutil.which(name)
    if found and (Path(found) == own or not own.exists()):
        own = Path(name)
    elif Path.cwd() in own.parent.parents:
        own = own.relative_to(Path.cwd())
    return shlex.join(map(str, [own, *arguments]))
