"""Each tracker as its documentation has users log a step, and a count of the steps it has kept.

Imports are inside the methods, since each process has only some of these packages.
"""

import json
import os
import socket
import struct
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar, Literal

from benchmarks._offline import WANDB_SETTINGS
from benchmarks._runs import wait_for_sinks, with_mlflow

Values = dict[str, float]
Log = Callable[[int, Values], object]
#: A step counts as kept if its last value is.
_LAST = "metric_9"


class Logger:
    #: The distribution that it needs in the peers' environment.
    peer: ClassVar[str] = ""

    def __init__(self, folder: Path, store: str) -> None:
        """``store`` is an MLflow database that outlasts the folder: creating one takes seconds."""
        self.folder, self.store = folder, store

    def open(self) -> Log:
        raise NotImplementedError

    def loop(self, steps: range) -> Iterable[int]:
        return steps

    def readable(self) -> int:
        """Called in another process, after the one that logged was killed."""
        raise NotImplementedError


class Floor(Logger):
    """One pydantic event and one ``os.write``, and nothing else."""

    def open(self) -> Log:
        from pydantic import BaseModel

        class Event(BaseModel, frozen=True):
            type: Literal["metrics"] = "metrics"
            step: int
            time: float
            values: dict[str, float]

        file = os.open(self.folder / "floor.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        return lambda step, values: os.write(
            file,
            Event(step=step, time=time.time(), values=values).model_dump_json().encode() + b"\n",
        )

    def readable(self) -> int:
        with (self.folder / "floor.jsonl").open() as file:
            return sum(_LAST in json.loads(line)["values"] for line in file)


class Tracker(Logger):
    def plugins(self) -> list[object] | None:
        return None

    def open(self) -> Log:
        import tracker

        self.run = run = tracker.start(self.folder / "run", plugins=self.plugins())
        wait_for_sinks(run.dir)  # so that they are at work during the calls, not still starting
        return lambda step, values: run.log(values)

    def readable(self) -> int:
        import tracker

        return len(tracker.load(self.folder / "run").metric(_LAST))


class TrackerInSteps(Tracker):
    def loop(self, steps: range) -> Iterable[int]:
        return self.run.steps(steps)


class TrackerMlflow(Tracker):
    def plugins(self) -> list[object]:
        return with_mlflow(self.store)


class TrackerMlflowInSteps(TrackerMlflow, TrackerInSteps):
    pass


class LightningCsv(Logger):
    peer = "lightning"

    def open(self) -> Log:
        from lightning.pytorch.loggers import CSVLogger

        logger: Any = CSVLogger(self.folder)
        return lambda step, values: logger.log_metrics(values, step)

    def readable(self) -> int:
        return sum(path.read_bytes().count(b"\n") - 1 for path in self.folder.rglob("metrics.csv"))


class Trackio(Logger):
    peer = "trackio"

    def _imported(self) -> Any:
        os.environ["TRACKIO_DIR"] = str(self.folder)
        import trackio

        return trackio

    def open(self) -> Log:
        run = self._imported().init(project="bench", name="run")
        return lambda step, values: run.log(values, step=step)

    def readable(self) -> int:
        logs = self._imported().sqlite_storage.SQLiteStorage.get_logs("bench", "run")
        return sum(_LAST in entry for entry in logs)


class Wandb(Logger):
    peer = "wandb"

    def open(self) -> Log:
        import wandb

        # Should it ever try a server all the same, both of its addresses are this closed port.
        self._closed = socket.socket()
        self._closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{self._closed.getsockname()[1]}"
        settings = wandb.Settings(
            base_url=nowhere, x_stats_coreweave_metadata_base_url=nowhere, **WANDB_SETTINGS
        )
        run = wandb.init(project="bench", dir=self.folder, mode="offline", settings=settings)
        return lambda step, values: run.log(values, step=step)

    def readable(self) -> int:
        from wandb.proto.wandb_internal_pb2 import Record

        (path,) = self.folder.glob("wandb/offline-run-*/*.wandb")
        histories = (
            Record.FromString(data).history for data in _leveldb_records(path.read_bytes())
        )
        return sum(any(_LAST in (i.key, *i.nested_key) for i in each.item) for each in histories)


def _leveldb_records(data: bytes) -> Iterable[bytes]:
    """W&B has no public reader for its offline file, which is a LevelDB log after 7 bytes."""
    block, head, whole, last = 32768, struct.Struct("<IHB"), 1, 4
    at, record = 7, b""
    while at + head.size <= len(data):
        _, size, kind = head.unpack_from(data, at)
        at += head.size + size
        record += data[at - size : at]
        if at <= len(data) and kind in (whole, last):
            yield record
            record = b""
        if -at % block < head.size:
            at += -at % block


class MlflowSync(Logger):
    peer = "mlflow"
    synchronous = True

    def open(self) -> Log:
        import mlflow

        mlflow.set_tracking_uri(f"sqlite:///{self.store}")
        (self.folder / "id").write_text(mlflow.start_run().info.run_id)
        return lambda step, values: mlflow.log_metrics(values, step, synchronous=self.synchronous)

    def readable(self) -> int:
        from mlflow import MlflowClient

        client = MlflowClient(f"sqlite:///{self.store}")
        return len(client.get_metric_history((self.folder / "id").read_text(), _LAST))


class MlflowAsync(MlflowSync):
    synchronous = False


class TorchWriter(Logger):
    peer = "tensorboard"

    def writer(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(str(self.folder))

    def open(self) -> Log:
        add_scalar = self.writer().add_scalar

        def log(step: int, values: Values) -> None:
            for name, value in values.items():
                add_scalar(name, value, step)

        return log

    def readable(self) -> int:
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(self.folder), size_guidance={"scalars": 0}).Reload()
        return len(events.Scalars(_LAST)) if _LAST in events.Tags()["scalars"] else 0


class TensorboardX(TorchWriter):
    peer = "tensorboardx"

    def writer(self) -> Any:
        from tensorboardX import SummaryWriter

        return SummaryWriter(str(self.folder))


class Aim(Logger):
    peer = "aim"

    def open(self) -> Log:
        from aim import Run

        run = Run(repo=str(self.folder))
        (self.folder / "id").write_text(run.hash)
        return lambda step, values: run.track(values, step=step)

    def readable(self) -> int:
        from aim import Run
        from aim.storage.context import Context

        # Only a run that is opened for writing reads what its killed process left unindexed.
        run = Run((self.folder / "id").read_text(), repo=str(self.folder), force_resume=True)
        metric = run.get_metric(_LAST, Context({}))
        return 0 if metric is None else len(metric.values.values_list())


FLOOR = "floor: one pydantic event, one os.write"
LOGGERS: dict[str, type[Logger]] = {
    FLOOR: Floor,
    "tracker": Tracker,
    "tracker, in run.steps": TrackerInSteps,
    "tracker with MLflow": TrackerMlflow,
    "tracker with MLflow, in run.steps": TrackerMlflowInSteps,
    "Lightning CSVLogger": LightningCsv,
    "Trackio": Trackio,
    "W&B, offline": Wandb,
    "MLflow async, SQLite": MlflowAsync,
    "torch SummaryWriter": TorchWriter,
    "tensorboardX": TensorboardX,
    "Aim": Aim,
    "MLflow sync, SQLite": MlflowSync,
}
