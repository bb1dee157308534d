"""A real flower-superlink and two flower-supernodes on loopback, shared by these tests."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tracker
from support.federation import events
from support.flower import final_weights, write_sites
from tracker._cli._flower_app import write_app
from tracker.events import ClientFailure, ClientResult
from tracker.training._config import load

EXAMPLE = Path(__file__).parents[2] / "examples" / "flower_loopback.py"


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flower")
    config, path = write_sites(folder, "deployed_model"), list(sys.path)
    nodes = ['client="north"', f'client="st.mary" data="{folder / "own.npz"}"']
    with runpy.run_path(str(EXAMPLE))["deployment"](folder / "home", nodes) as env:
        write_app(config, [], folder / "app")
        yield config, env
    sys.path[:] = path


def test_real_hosts_end_with_the_in_process_weights_plain_and_secure(deployed, request):
    """Both runs are under way at once, since much of a Flower round is waiting."""
    config, env = deployed
    modes = {
        "plain": ["federated.rounds=2"],
        "secure": ["federated.secure=true", "federated.rounds=1"],
    }
    running = {}
    for mode, settings in modes.items():
        overrides = " ".join([f"run={config.parent / mode}", "federated.timeout=300", *settings])
        command = [
            "flwr",
            "run",
            config.parent / "app",
            "--stream",
            "-c",
            f'overrides="{overrides}"',
        ]
        running[mode] = subprocess.Popen(
            command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        request.addfinalizer(running[mode].kill)

    own = (
        f"federated.clients={{north: {config.parent}/north.npz, st.mary: {config.parent}/own.npz}}"
    )
    for mode, settings in modes.items():
        here, there = config.parent / f"{mode}-here", config.parent / mode
        load(config, [f"run={here}", own, *settings]).train()
        output, _ = running[mode].communicate()
        assert there.exists(), output
        record = tracker.load(there)
        assert (record.status, events(record, ClientFailure)) == ("finished", []), output
        torch.testing.assert_close(final_weights(there), final_weights(here), rtol=0, atol=1e-7)
        for name in ("train/loss", "valid/loss"):
            expected = list(tracker.load(here).metric(name).values)
            assert list(record.metric(name).values) == pytest.approx(expected, abs=1e-7)
        results = [(e.client, e.examples, e.values) for e in events(record, ClientResult)]
        assert results[:2] == [("north", 30, {}), ("st.mary", 13, {})]


def test_the_manuals_own_app_is_tracked(deployed):
    config, env = deployed
    app, run_dir = config.parent / "own-app", config.parent / "own-run"
    app.mkdir()
    page = (EXAMPLE.parents[1] / "docs" / "flower.md").read_text()
    (app / "own.py").write_text(re.findall(r"```python\n(.*?)```", page, re.S)[0])
    (app / "pyproject.toml").write_text(
        '[project]\nname = "own"\nversion = "1.0.0"\ndependencies = []\n'
        f'[tool.flwr.app]\npublisher = "test"\nconfig = {{run = "{run_dir}"}}\n'
        'components = {serverapp = "own:server", clientapp = "own:client"}\n'
    )
    done = subprocess.run(["flwr", "run", app, "--stream"], env=env, capture_output=True, text=True)
    assert run_dir.exists(), done
    results = events(tracker.load(run_dir), ClientResult)
    assert sorted((e.client, e.examples, e.values) for e in results) == [
        ("north", 10, {"loss": 0.5}),
        ("st.mary", 10, {"loss": 0.5}),
    ]
