"""A real flower-superlink and two flower-supernodes on loopback.

Much of a Flower round is waiting, so all the runs are under way at once.
"""

import runpy
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

import tracker
from support.federation import events
from support.flower import final_weights, write_sites
from support.manual import ROOT, blocks
from tracker._cli._flower_app import write_app
from tracker.events import ClientFailure, ClientResult
from tracker.training._config import load

MODES = {
    "plain": ["federated.rounds=2"],
    "secure": ["federated.secure=true", "federated.rounds=1"],
}


def write_the_manuals_app(app):
    app.mkdir()
    (app / "own.py").write_text(blocks("docs/flower.md")[0])
    (app / "pyproject.toml").write_text(
        '[project]\nname = "own"\nversion = "1.0.0"\ndependencies = []\n'
        '[tool.flwr.app]\npublisher = "test"\nconfig = {run = ""}\n'
        'components = {serverapp = "own:server", clientapp = "own:client"}\n'
    )


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    """The config, and a function that waits for a run and gives its record and its output."""
    folder = tmp_path_factory.mktemp("flower")
    config, path = write_sites(folder, "deployed_model"), list(sys.path)
    write_app(config, [], folder / "app")
    write_the_manuals_app(folder / "own-app")
    runs = {
        mode: ("app", f'overrides="run={folder / mode} federated.timeout=300 {" ".join(settings)}"')
        for mode, settings in MODES.items()
    }
    runs["own"] = ("own-app", f'run="{folder / "own"}"')

    def ended(name):
        output, _ = running[name].communicate()
        assert (folder / name).exists(), output
        return tracker.load(folder / name), output

    deployment = runpy.run_path(str(ROOT / "examples" / "flower_loopback.py"))["deployment"]
    nodes = ['client="north"', f'client="st.mary" data="{folder / "own.npz"}"']
    with deployment(folder / "home", nodes) as env, ExitStack() as afterwards:
        running = {}
        for name, (app, settings) in runs.items():
            command = ["flwr", "run", folder / app, "--stream", "-c", settings]
            running[name] = subprocess.Popen(
                command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
            afterwards.callback(running[name].kill)
        yield config, ended
    sys.path[:] = path


@pytest.mark.parametrize("mode", MODES)
def test_real_hosts_end_with_the_in_process_weights(deployed, tmp_path, mode):
    config, ended = deployed
    own = f"{{north: {config.parent}/north.npz, st.mary: {config.parent}/own.npz}}"
    load(config, [f"run={tmp_path}", f"federated.clients={own}", *MODES[mode]]).train()
    record, output = ended(mode)
    assert (record.status, events(record, ClientFailure)) == ("finished", []), output
    weights = final_weights(record.dir), final_weights(tmp_path)
    torch.testing.assert_close(*weights, rtol=0, atol=1e-7)
    for name in ("train/loss", "valid/loss"):
        expected = tracker.load(tmp_path).metric(name).values
        assert record.metric(name).values == pytest.approx(expected, abs=1e-7)
    results = [(e.client, e.examples, e.values) for e in events(record, ClientResult)]
    assert results[:2] == [("north", 30, {}), ("st.mary", 13, {})]


def test_the_manuals_own_app_is_tracked(deployed):
    _, ended = deployed
    record, output = ended("own")
    results = sorted((e.client, e.examples, e.values) for e in events(record, ClientResult))
    assert results == [("north", 10, {"loss": 0.5}), ("st.mary", 10, {"loss": 0.5})], output
