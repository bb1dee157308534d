"""Nests the runs that a script nested through ``tracker://``, where MLflow's ids were tracker's."""

import re
from collections.abc import Sequence

from tracker.events import End, Event, Tags
from tracker_plugins.mlflow import _names as names
from tracker_plugins.mlflow import _runs as runs
from tracker_plugins.mlflow._store import Store

_ID = re.compile(r"[0-9a-f]{32}")


class Nesting:
    """Owns the links that are still to be made. Either run may arrive first, so both look."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self._parent = ""
        self._may_have_children = self._ended = False

    def add(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, Tags):
                self._parent = event.tags.get(names.PARENT, self._parent)
                self._may_have_children |= names.RUN_NAME in event.tags
            self._ended |= isinstance(event, End)

    def send(self, store: Store, experiment_id: str, mlflow_id: str) -> None:
        if _ID.fullmatch(self._parent):
            query = f"tags.`{names.RUN_ID}` = '{self._parent}'"
            if parent := next(runs.search(store, [experiment_id], query), None):
                runs.set_tags(store, mlflow_id, {names.PARENT: parent.info.run_id})
            self._parent = ""
        if self._ended and self._may_have_children and _ID.fullmatch(self._run_id):
            query = f"tags.`{names.PARENT}` = '{self._run_id}'"
            for child in list(runs.search(store, [experiment_id], query)):
                runs.set_tags(store, child.info.run_id, {names.PARENT: mlflow_id})
            self._ended = False
