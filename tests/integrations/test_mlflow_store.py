import json
import os

import pytest

import tracker
from support.mlflow_server import client, mlflow_points, mlflow_runs
from support.processes import python
from support.proxy import FaultProxy
from support.trainers import curves, of_type
from support.unedited import tracker_run
from tracker._shared.plugins import resolve
from tracker.errors import UsageError

#: MLflow keeps its state in globals and in the environment, so scripts get a process of their own.
BOTH = """
import json, sys
from pathlib import Path
import mlflow, numpy
sys.path.insert(0, sys.argv[1])
from support.unedited import mlflow_logging

for uri in sys.argv[2:]:
    mlflow.set_tracking_uri(uri)
    print(json.dumps(mlflow_logging(mlflow, Path())))

class Twice(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input: list[int]):
        return model_input * 2

with mlflow.start_run(run_name="more") as run:
    mlflow.log_metric("loss", 1, step=0)
    mlflow.log_metric("loss", 2, step=1, synchronous=False).wait()
    mlflow.log_image(numpy.zeros((2, 3, 3), "uint8"), key="a/b", step=4)
    model = mlflow.pyfunc.log_model(
        name="model", python_model=Twice(), pip_requirements=[], registered_model_name="twice"
    )
    assert mlflow.pyfunc.load_model(model.model_uri).predict([1]) == [1, 1]
    assert mlflow.search_experiments() == []
with mlflow.start_run(run.info.run_id):
    mlflow.log_metric("loss", 3)
with mlflow.start_run(run_name="crash"):
    1 / 0
"""


def test_the_same_script_reads_back_what_a_server_gives(tmp_path, mlflow_uri):
    quiet = {
        "TRACKER_PLUGINS": "-tensorboard,-stats",
        "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "1",
    }
    tests = os.path.dirname(os.path.dirname(__file__))
    done = python(
        BOTH, tests, mlflow_uri, "tracker://my runs", cwd=tmp_path, env=os.environ | quiet
    )
    assert "ZeroDivisionError" in done.stderr, done.stderr
    real, ours = map(json.loads, done.stdout.splitlines())
    assert ours == real

    outer, inner, more, crash = (
        tmp_path / "my runs" / n for n in ("outer", "inner", "more", "crash")
    )
    assert json.loads(json.dumps(curves(outer))) == real["outer"]["points"]
    record = tracker.load(outer)
    assert record.config == {"lr": 0.1, "layers": [1, 2], "name": "007"}
    assert (record.status, record.notes) == ("finished", ["why"])
    assert [e.name for e in of_type(outer, "artifact")] == ["docs/notes.txt", "facts.json"]
    assert tracker.load(inner).tags["mlflow.parentRunId"] == record.id

    assert curves(more) == {"loss": [(0, 1), (1, 2), (2, 3)]}
    assert [(e.name, e.step) for e in of_type(more, "image")] == [("a/b", 4)]
    assert "model/MLmodel" in [e.name for e in of_type(more, "artifact")]
    (alert,) = of_type(more, "alert")
    assert alert.message.endswith("1 of mlflow.register_model, 1 of mlflow.search_experiments")
    assert "ZeroDivisionError" in of_type(crash, "end")[0].traceback


def test_an_outage_does_not_stop_a_script_and_its_own_server_gets_the_run(tmp_path, mlflow_uri):
    script = """
        import os, sys, mlflow
        mlflow.set_tracking_uri(sys.argv[1])
        mlflow.set_experiment("buffered")
        with mlflow.start_run(run_name="mine"):
            mlflow.log_param("lr", 0.1)
            for step in range(3):
                mlflow.log_metric("loss", step, step=step)
            with mlflow.start_run(run_name="child", nested=True):
                mlflow.log_metric("loss", 9)
                open("logged", "w").close()
    """
    with FaultProxy(
        mlflow_uri, rule=lambda _: None if (tmp_path / "logged").exists() else "down"
    ) as proxy:
        done = tracker_run(
            tmp_path, script, proxy.uri, env=os.environ | {"TRACKER_PLUGINS": "+mlflow"}
        )
    assert done.returncode == 0, done.stderr
    assert mlflow_points(mlflow_uri, tmp_path / "run") == {"loss": [(0, 0), (1, 1), (2, 2)]}
    (run,), (child,) = (mlflow_runs(mlflow_uri, tmp_path / name) for name in ("run", "run-2"))
    assert (run.info.run_name, run.info.status, run.data.params) == (
        "mine",
        "FINISHED",
        {"lr": "0.1"},
    )
    assert client(mlflow_uri).get_experiment(run.info.experiment_id).name == "buffered"
    assert child.data.tags["mlflow.parentRunId"] == run.info.run_id
    assert not list(tmp_path.rglob("mlflow.db"))


def test_a_rerun_replaces_only_the_curves_that_have_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKER_PLUGINS", "-tensorboard,-stats")
    script = """
        import sys, mlflow
        for step in range(2):
            mlflow.log_metric("plain", int(sys.argv[1]))
            mlflow.log_metric("counted", int(sys.argv[1]), step=step)
        print([len(mlflow.search_runs(filter_string=f"metrics.plain = {n}")) for n in (1, 2)])
        sys.exit(1)
    """
    for mark, found in ((1, "[1, 0]\n"), (2, "[0, 1]\n")):
        assert tracker_run(tmp_path, script, mark).stdout == found
    plain = [(0, 1), (0, 1), (1, 2), (1, 2)]
    assert curves(tmp_path / "run") == {"plain": plain, "counted": [(0, 2), (1, 2)]}


def test_the_sink_never_delivers_to_trackers_own_store(monkeypatch):
    for uri, destination in [
        ("runs", ""),
        ("runs?server=http://127.0.0.1:1", "http://127.0.0.1:1"),
    ]:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"tracker://{uri}")
        assert resolve(["mlflow"])[0].instance.destination == destination
    with pytest.raises(UsageError, match="not an MLflow tracking URI"):
        resolve([{"mlflow": {"uri": "tracker://runs"}}])


def test_the_server_is_remembered_when_the_script_replaces_the_uri():
    code = """
import os
from tracker_integrations._adapters.destination import sink_options
os.environ["MLFLOW_TRACKING_URI"] = "tracker://runs"
print(sink_options()["uri"], sink_options("tracker://runs?server=http://127.0.0.1:2")["uri"])
"""
    done = python(code, env=os.environ | {"MLFLOW_TRACKING_URI": "http://127.0.0.1:1"})
    assert done.stdout.split() == ["http://127.0.0.1:1", "http://127.0.0.1:2"], done.stderr
