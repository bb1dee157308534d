"""Sends a finished run's weights as MLflow logged models, and registers one. It may be repeated."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import tracker
from tracker.errors import CheckpointError
from tracker.events import Checkpoint, Metrics
from tracker.plugin import warn
from tracker_plugins.mlflow import _names as names
from tracker_plugins.mlflow._outbox import Outbox, milliseconds
from tracker_plugins.mlflow._store import Refused, Store

if TYPE_CHECKING:
    from mlflow.entities import LoggedModel


@dataclass(frozen=True)
class Models:
    """It owns no state: a checkpoint's checksum, in a tag, says what MLflow has already."""

    store: Store
    outbox: Outbox
    run_dir: Path

    def send(self, roles: Sequence[str], registered_name: str | None, alias: str | None) -> None:
        """The first of ``roles`` that the run has is the one to register."""
        for role in roles:
            try:
                checkpoint = tracker.checkpoints.find(self.run_dir, role)
                model = self._logged(role, checkpoint)
                if registered_name:
                    self._register(model, registered_name, alias)
                    registered_name = None
            except (CheckpointError, Refused) as error:
                warn(f"mlflow: skipped the {role} model: {error}")

    def _logged(self, role: str, checkpoint: Checkpoint) -> LoggedModel:
        from mlflow.entities import LoggedModelOutput

        run = self.outbox.run.info
        with self.store.request() as client:
            found = client.search_logged_models(
                [run.experiment_id], f"source_run_id = '{run.run_id}' AND name = '{role}'"
            )
        model = next((m for m in found if m.tags.get(names.CHECKPOINT) == checkpoint.sha256), None)
        if model is None or model.status != "READY":
            with tempfile.TemporaryDirectory(prefix="tracker-") as scratch:
                self._write_files(Path(scratch), checkpoint)
                with self.store.request() as client:
                    tags = {names.CHECKPOINT: checkpoint.sha256}
                    model = model or client.create_logged_model(
                        run.experiment_id, role, run.run_id, tags
                    )
                    self.outbox.check_artifact_location(model.artifact_location)
                    client.log_model_artifacts(model.model_id, scratch)
            outputs = self.outbox.fetch_run().outputs
            with self.store.request() as client:
                if model.model_id not in [
                    o.model_id for o in (outputs.model_outputs if outputs else ())
                ]:
                    client.log_outputs(
                        run.run_id, [LoggedModelOutput(model.model_id, checkpoint.step)]
                    )
                self._link_metrics(model.model_id, checkpoint.step)
                client.finalize_logged_model(model.model_id, "READY")
        return model

    def _write_files(self, folder: Path, checkpoint: Checkpoint) -> None:
        from mlflow.models import Model

        from tracker.plugin import write_weights

        objects = tracker.checkpoints.read(self.run_dir, checkpoint.path)
        files, metadata = {"weights": "model.safetensors"}, {"step": str(checkpoint.step)}
        write_weights(objects, folder / files["weights"], metadata)
        with suppress(CheckpointError):  # it may hold no average
            write_weights(objects, folder / "averaged.safetensors", metadata, averaged=True)
            files["averaged"] = "averaged.safetensors"
        description = Model(run_id=self.outbox.run.info.run_id)
        description.add_flavor("safetensors", **files).save(folder / "MLmodel")

    def _link_metrics(self, model_id: str, step: int) -> None:
        """The run has these very points, so MLflow adds them only to the model."""
        from mlflow.entities import Metric

        latest = {
            name: Metric(names.key_for(name), value, milliseconds(event.time), step, model_id)
            for event in tracker.load(self.run_dir).events()
            if isinstance(event, Metrics) and event.step == step
            for name, value in event.values.items()
        }
        with self.store.request() as client:
            client.log_batch(self.outbox.run.info.run_id, list(latest.values()), synchronous=True)

    def _register(self, model: LoggedModel, name: str, alias: str | None) -> None:
        """A version that exists keeps its aliases, since a person may have moved them since."""
        with suppress(Refused), self.store.request() as client:  # it is refused if it exists
            client.create_registered_model(name)
        with self.store.request() as client:
            versions = client.search_model_versions(f"run_id = '{model.source_run_id}'")
            # With a models:/ source, MLflow would look the model up in its default store.
            source = model.artifact_location
            version = next((v for v in versions if (v.name, v.source) == (name, source)), None)
            version = version or client.create_model_version(
                name, source, model.source_run_id, await_creation_for=0, model_id=model.model_id
            )
            if alias and version.tags.get(names.ALIAS) != alias:
                client.set_registered_model_alias(name, alias, version.version)
                client.set_model_version_tag(name, version.version, names.ALIAS, alias)
