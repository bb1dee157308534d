"""Writes the Flower app for a config. The app is only text, so Flower need not be installed here."""

import json
import re
import sys
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path

from tracker._shared.config import normalise
from tracker._shared.secrets import MASK
from tracker._shared.yaml import dump_yaml
from tracker.errors import UsageError
from tracker.training._config import load
from tracker.training._config._loading import overridden

_MODULE = "tracker_flower_app"
_OURS = ("tracker", "tracker_plugins", "tracker_integrations")
_INSTALLED = {"site-packages", "dist-packages"}
_HEADING = "# Written by `tracker flower`, with its KEY=VALUE arguments applied."

_PROJECT = """\
[project]
name = "{name}"
version = "1.0.0"
description = "Federated training with tracker"
license = {{ text = "Unspecified" }}
# Nothing is installed at run time. Each host needs tracker-bus[flower].
dependencies = []

[tool.flwr.app]
publisher = "tracker"
# Only these go to the nodes, whatever else is in this folder.
fab-include = {files}

[tool.flwr.app.components]
serverapp = "{module}:server"
clientapp = "{module}:client"

[tool.flwr.app.config]
# KEY=VALUE settings, with spaces between them, as `tracker train` takes them.
overrides = ""
# Go on even with a finished run or a changed config.
resume = false
"""

_APP = '''\
"""Written by `tracker flower`."""

from pathlib import Path

from tracker_integrations.flower import client_app, server_app

CONFIG = Path(__file__).with_name({config!r})

server = server_app(CONFIG)
client = client_app(CONFIG)
'''


def write_app(
    config: Path, overrides: Sequence[str], out: Path, included: Iterable[Path] = ()
) -> list[str]:
    """Writes the app to ``out``, and returns the names of the files that nodes will receive."""
    modules, path = set(sys.modules), set(sys.path)
    experiment = load(config, overrides)
    if experiment.federated is None:
        raise UsageError(f"{config} has no federated section; add one, such as federated.clients=2")
    if needed := experiment.needed_from_data():
        examples = (f"model.{k}={'[3,64,64]' if k == 'input_shape' else 2}" for k in needed)
        raise UsageError(
            f"without a data section the server cannot tell the model's {' and '.join(needed)}; "
            f"give what the sites' data has, as in {' '.join(examples)}"
        )
    config = config.expanduser()
    tree = overridden(config, overrides)
    if MASK in json.dumps(normalise(tree.plain())):
        raise UsageError(
            f"{config} or an argument holds a password, token or webhook, and every node receives "
            "the app; give it through the SuperLink's environment instead"
        )
    # A site reads the app's YAML to see what will run, so the overrides belong in it.
    rewritten = f"{_HEADING}\n{dump_yaml(tree.plain(as_spelt=True))}"
    text = rewritten.encode() if overrides else config.read_bytes()
    # Libraries put folders on the path too, as setuptools does for the packages that it carries.
    added = [each for each in map(Path, set(sys.path) - path) if _INSTALLED.isdisjoint(each.parts)]
    folders = [config.parent, Path.cwd(), *added]
    code = [*_local_modules(set(sys.modules) - modules, folders), *included]

    # Its stem is the default name of the run. Flower would read other signs as a pattern.
    stem = re.sub(r"[^\w-]+", "-", config.stem)
    files = {f"{stem}.yaml": text}
    for each in code:
        each = each.absolute()
        for file in sorted(each.rglob("*.py")) if each.is_dir() else [each]:
            files[file.relative_to(each.parent).as_posix()] = file.read_bytes()
    app = _APP.format(config=f"{stem}.yaml")
    files[f"{_MODULE}.py"] = app.encode()
    name = "-".join(["tracker", *re.findall(r"[a-z0-9]+", stem.lower())])[:32].rstrip("-")
    listed = json.dumps([f"/{each}" for each in files], ensure_ascii=False)
    project = _PROJECT.format(name=name, module=_MODULE, files=listed)

    _check_output_folder(out)
    for relative, content in (files | {"pyproject.toml": project.encode()}).items():
        (out / relative).parent.mkdir(parents=True, exist_ok=True)
        (out / relative).write_bytes(content)
    return list(files)


def _local_modules(imported: Iterable[str], folders: Iterable[Path]) -> list[Path]:
    """Finds the user's own modules and packages among those that loading the config imported."""
    homes, found = {folder.resolve() for folder in folders}, []
    for name in sorted(imported):
        module = sys.modules.get(name)
        if "." in name or name in _OURS or module is None:
            continue
        places = vars(module).get("__path__") or [vars(module).get("__file__")]
        found += [Path(each) for each in places if each and Path(each).parent.resolve() in homes]
    return found


def _check_output_folder(out: Path) -> None:
    """Refuses a folder that holds anything but an app that this command wrote."""
    if not out.exists() or not any(out.iterdir()):
        return
    try:
        project = tomllib.loads((out / "pyproject.toml").read_text("utf-8"))
        ours = project["tool"]["flwr"]["app"]["components"]["serverapp"] == f"{_MODULE}:server"
    except (OSError, ValueError, LookupError, TypeError):
        ours = False
    if not ours:
        raise UsageError(f"{out} holds other files; name a new or empty folder with --out")
