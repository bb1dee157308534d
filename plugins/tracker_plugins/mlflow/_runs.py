"""Finds, creates and replaces the MLflow run of a tracker run. Every step may be repeated."""

from __future__ import annotations

import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from tracker_plugins.mlflow import _names as names
from tracker_plugins.mlflow._store import Refused, Store, StoreError

if TYPE_CHECKING:
    from mlflow.entities import Run

_EXPERIMENTS_PER_SEARCH = 100


def experiment_ids(store: Store) -> Iterator[str]:
    """Yields every experiment that is not deleted."""
    token = None
    while True:
        with store.request() as client:
            page = client.search_experiments(page_token=token)
        yield from (experiment.experiment_id for experiment in page)
        if not (token := page.token):
            return


def search(store: Store, experiments: Sequence[str], query: str = "") -> Iterator[Run]:
    """Yields the runs that match and are not deleted."""
    for first in range(0, len(experiments), _EXPERIMENTS_PER_SEARCH):
        some, token = list(experiments[first : first + _EXPERIMENTS_PER_SEARCH]), None
        while True:
            with store.request() as client:
                page = client.search_runs(some, query, page_token=token)
            yield from page
            if not (token := page.token):
                break


def get(store: Store, mlflow_id: str) -> Run | None:
    """Returns the run with that id, even if it is deleted."""
    try:
        with store.request() as client:
            return client.get_run(mlflow_id)
    except Refused:
        return None


def children(store: Store, parent: Run) -> list[Run]:
    """Returns the runs of a federated run's clients."""
    query = f"tags.`{names.PARENT}` = '{parent.info.run_id}'"
    found = search(store, [parent.info.experiment_id], query)
    return [run for run in found if names.CLIENT in run.data.tags]


def set_tags(store: Store, mlflow_id: str, tags: Mapping[str, str]) -> None:
    from mlflow.entities import RunTag

    with store.request() as client:
        entities = [RunTag(key, value) for key, value in tags.items()]
        client.log_batch(mlflow_id, tags=entities, synchronous=True)


def deleted(store: Store, mlflow_id: str) -> StoreError:
    return StoreError(
        f"run {mlflow_id} was deleted from MLflow at {store.address.public}; restore it there and "
        "use 'tracker sync', or make a new one with 'tracker replay'"
    )


class Runs:
    """Manages the MLflow runs that carry one tracker run's id. All their state is in MLflow."""

    def __init__(
        self, store: Store, run_id: str, experiment: str | None, experiment_id: str | None
    ) -> None:
        self._store = store
        self._experiment, self._chosen_id = experiment, experiment_id
        # The id comes from a run folder and goes into a search query.
        plain = re.fullmatch(r"[\w.-]{1,200}", run_id)
        self._run_id = run_id if plain else uuid.uuid5(uuid.NAMESPACE_OID, ascii(run_id)).hex

    def find(self, known_id: str | None) -> Run | None:
        """Returns the current run. ``known_id`` is the one that the cursor names, if any."""
        known = get(self._store, known_id) if known_id else None
        if known and known.data.tags.get(names.RUN_ID) != self._run_id:
            known = None
        if chosen := self._chosen_experiment():
            experiments = [chosen]
        elif known:
            experiments = [known.info.experiment_id]
        else:
            experiments = list(experiment_ids(self._store))
        active = {run.info.run_id: run for run in self._search(experiments)}
        replaced = {run.data.tags.get(names.REPLACES) for run in active.values()}
        candidates = [
            run
            for key, run in active.items()
            if key not in replaced and names.REPLACED_BY not in run.data.tags
        ]
        if not candidates:
            wanted = known and known.info.experiment_id in experiments
            if known and wanted and names.REPLACED_BY not in known.data.tags:
                raise deleted(self._store, known.info.run_id)
            return None
        run = max(candidates, key=lambda run: (names.HISTORY in run.data.tags, run.info.run_id))
        # Once the new run has data, an old one that is active was restored on purpose.
        if run.data.tags.get(names.REPLACES) in active and names.HISTORY not in run.data.tags:
            self._delete_replaced(active[run.data.tags[names.REPLACES]], run)
        return run

    def create(
        self, name: str, start_ms: int, tags: Mapping[str, str], default_experiment: str
    ) -> Run:
        experiment = self._chosen_experiment() or self._experiment_id(default_experiment)
        return self._create(experiment, start_ms, {**tags, names.RUN_NAME: name})

    def replace(self, old: Run) -> Run:
        """Creates an empty run with ``old``'s name, tags and notes, and deletes ``old``."""
        tags = {
            key: value
            for key, value in old.data.tags.items()
            if key not in (names.HISTORY, names.REFUSED) and not key.startswith("mlflow.logged")
        }
        tags[names.REPLACES] = old.info.run_id
        new = self._create(old.info.experiment_id, old.info.start_time, tags)
        self._delete_replaced(old, new)
        return new

    def delete_duplicates(self, run: Run) -> None:
        """Deletes the empty runs that were created by requests that seemed to time out."""
        for other in self._search([run.info.experiment_id]):
            unused = not {names.HISTORY, names.REPLACED_BY} & other.data.tags.keys()
            if unused and other.info.run_id != run.info.run_id:
                self._delete_replaced(other, run)

    def _search(self, experiments: Sequence[str]) -> list[Run]:
        return list(search(self._store, experiments, f"tags.`{names.RUN_ID}` = '{self._run_id}'"))

    def _create(self, experiment: str, start_ms: int, tags: Mapping[str, str]) -> Run:
        with self._store.request() as client:
            return client.create_run(
                experiment, start_ms, {**tags, names.RUN_ID: self._run_id}, tags.get(names.RUN_NAME)
            )

    def _delete_replaced(self, old: Run, successor: Run) -> None:
        # MLflow leaves a deleted run's children active. The parent goes last, so a retry finds it.
        family = children(self._store, old) if names.FEDERATED in old.data.tags else []
        for run in [*family, old]:
            set_tags(self._store, run.info.run_id, {names.REPLACED_BY: successor.info.run_id})
            with self._store.request() as client:
                client.delete_run(run.info.run_id)

    def _chosen_experiment(self) -> str | None:
        if self._experiment or not self._chosen_id:
            return self._experiment and self._experiment_id(self._experiment)
        with suppress(Refused), self._store.request() as client:
            if client.get_experiment(self._chosen_id).lifecycle_stage == "active":
                return self._chosen_id
        raise StoreError(
            f"MLflow at {self._store.address.public} has no experiment with the id "
            f"{self._chosen_id!r}; correct MLFLOW_EXPERIMENT_ID, or set the option 'experiment'"
        )

    def _experiment_id(self, name: str) -> str:
        with self._store.request() as client:
            experiment = client.get_experiment_by_name(name)
        if experiment is None:
            root = self._store.artifact_root
            try:
                with self._store.request() as client:
                    return client.create_experiment(name, root.as_uri() if root else None)
            except Refused:  # by now another job may have made it
                with self._store.request() as client:
                    experiment = client.get_experiment_by_name(name)
                if experiment is None:
                    raise
        if experiment.lifecycle_stage != "active":
            raise StoreError(
                f"the experiment {name!r} is deleted in MLflow at {self._store.address.public}, "
                "which keeps its name; restore it or set the option 'experiment' to another"
            )
        return str(experiment.experiment_id)


def sweep_parent(store: Store, child: Run, sweep_id: str, name: str) -> str:
    """Returns the id of the run that a sweep's trials are children of, and makes it if need be."""
    key, experiment = uuid.uuid5(uuid.NAMESPACE_OID, ascii(sweep_id)).hex, child.info.experiment_id
    query = f"tags.`{names.SWEEP}` = '{key}'"
    if not any(search(store, [experiment], query)):
        with store.request() as client:
            made = client.create_run(experiment, tags={names.SWEEP: key}, run_name=name)
            client.set_terminated(made.info.run_id)
    # Trials that start together may each make one. All agree on the oldest.
    first, *others = sorted(
        search(store, [experiment], query), key=lambda run: (run.info.start_time, run.info.run_id)
    )
    for other in others:
        for run in list(
            search(store, [experiment], f"tags.`{names.PARENT}` = '{other.info.run_id}'")
        ):
            set_tags(store, run.info.run_id, {names.PARENT: first.info.run_id})
        with suppress(Refused), store.request() as client:
            client.delete_run(other.info.run_id)
    return str(first.info.run_id)
