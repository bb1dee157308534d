"""The sink, which keeps one MLflow run equal to the log's surviving history."""

from __future__ import annotations

import getpass
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

import tracker
from tracker import plugin
from tracker.errors import UsageError
from tracker.events import End, Event, Start
from tracker.plugin import Portable, Retry, SinkContext
from tracker_plugins.mlflow import _names as names
from tracker_plugins.mlflow import _runs as runs
from tracker_plugins.mlflow._address import Address
from tracker_plugins.mlflow._delivery import Delivery
from tracker_plugins.mlflow._history import Digest, Watermark, compare
from tracker_plugins.mlflow._models import Models
from tracker_plugins.mlflow._nesting import Nesting
from tracker_plugins.mlflow._outbox import Outbox, milliseconds
from tracker_plugins.mlflow._store import Store, StoreError, configure
from tracker_plugins.mlflow._translate import Translator

if TYPE_CHECKING:
    from mlflow.entities import Run

_VARIABLES = {"experiment": "MLFLOW_EXPERIMENT_NAME", "experiment_id": "MLFLOW_EXPERIMENT_ID"}


class _State(BaseModel):
    """Names the MLflow run that is being written, and digests the history up to the cursor."""

    mlflow_id: str = Field(pattern=r"^[0-9A-Za-z_-]+$", max_length=256)
    tally: Digest  # the key in saved cursors


class MlflowSink:
    """Sends params, metrics, tags, media and status to MLflow, each point once."""

    class Options(plugin.Options):
        uri: str | None = Field(
            None,
            repr=False,
            description="The tracking URI. Default: MLFLOW_TRACKING_URI, else mlflow.db beside "
            "the run folder.",
        )
        experiment: Annotated[str | None, Portable] = Field(
            None,
            pattern=r"\S",
            max_length=500,
            description="Created if missing. Default: MLFLOW_EXPERIMENT_NAME, else the one that "
            "holds the run already, else the name of the folder that the run is in.",
        )
        experiment_id: Annotated[str | None, Portable] = Field(
            None,
            coerce_numbers_to_str=True,
            description="An existing experiment, if no name is given. Default: MLFLOW_EXPERIMENT_ID.",
        )
        run_name: Annotated[str | None, Portable] = Field(
            None, min_length=1, description="The name of a new MLflow run. Default: the run's own."
        )
        on_rewind: Annotated[Literal["replace", "keep"], Portable] = Field(
            "replace",
            description="When delivered points are abandoned: 'replace' the MLflow run, or 'keep' "
            "its id and both values.",
        )
        artifacts: Annotated[bool, Portable] = Field(
            True, description="Upload media, text and artifacts."
        )
        models: Annotated[tuple[Literal["best", "final"], ...], Portable] = Field(
            (), description="Checkpoints to send as logged models when the run finishes."
        )
        register_as: str | None = Field(
            None, pattern=r"\S", description="Register the first of models under this name."
        )
        alias: str | None = Field(
            None, pattern=r"^[\w-]+$", description="Its alias, as in champion."
        )

        @field_validator("models", mode="before")
        @classmethod
        def _one_or_many(cls, given: Any) -> Any:
            return given.replace(",", " ").split() if isinstance(given, str) else given

        @model_validator(mode="after")
        def _alias_needs_a_name(self) -> Self:
            if self.alias and not self.register_as:
                raise ValueError("alias belongs to a registered model; set register_as too")
            return self

        @model_validator(mode="before")
        @classmethod
        def _experiment_from_environment(cls, given: Any) -> Any:
            # As an option it is recorded, so 'tracker sync' needs no such variable.
            if isinstance(given, Mapping) and all(given.get(key) is None for key in _VARIABLES):
                for key, variable in _VARIABLES.items():
                    if value := os.environ.get(variable, "").strip():
                        return {**given, key: value}
            return given

    def __init__(self, options: Options) -> None:
        """Owns the events that wait for a flush, and the delivery that a first flush sets up."""
        self._options = options
        uri = options.uri or os.environ.get("MLFLOW_TRACKING_URI", "").strip()
        if uri.startswith("tracker:") and not options.uri:
            uri = uri.partition("?server=")[2]  # the rest names where runs come from
        self._address = Address.parse(uri) if uri else None
        self.destination = self._address.public if self._address else ""
        named = options.experiment.startswith("/") if options.experiment else options.experiment_id
        if self.destination.startswith("databricks") and not named:
            raise UsageError(
                "Databricks needs an experiment's absolute path, such as /Users/you/project; set the "
                "option 'experiment', MLFLOW_EXPERIMENT_NAME or MLFLOW_EXPERIMENT_ID"
            )
        self._state: _State | None = None
        self._delivery: Delivery | None = None
        #: An ``End`` has come, and the run's models have not been sent since.
        self._ended = False

    def state_dict(self) -> dict[str, Any]:
        return self._state.model_dump() if self._state else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            self._state = _State.model_validate(state)
        except ValidationError:
            self._state = None  # it is only a cache, and can be rebuilt from the log and the store

    @tracker.hookimpl
    def on_open(self, context: SinkContext) -> None:
        configure()
        import mlflow  # noqa: F401  # takes seconds, better spent before the first event

        self._context = context
        self._nesting = Nesting(context.run_id)
        self._folder = context.dir.resolve().parent
        self._store = Store(self._address or Address.of_database(self._folder / "mlflow.db"))
        chosen = (self._options.experiment, self._options.experiment_id)
        self._runs = runs.Runs(self._store, context.run_id, *chosen)
        self._begin(from_start=context.from_start)

    @tracker.hookimpl
    def on_events(self, events: Sequence[Event]) -> None:
        self._waiting += events
        self._nesting.add(events)

    @tracker.hookimpl
    def on_flush(self) -> None:
        if self._delivery is None and not self._waiting:
            return
        delivery = self._delivery = self._delivery or self._connect()
        sent, options = delivery.sent, self._options
        self._ended |= any(isinstance(event, End) for event in self._waiting)
        roles = options.models or (("best", "final") if options.register_as else ())
        try:
            delivery.deliver(self._waiting)
            info = delivery.run.info
            self._nesting.send(self._store, info.experiment_id, info.run_id)
            if self._ended and roles and delivery.outbox.status.name == "FINISHED":
                models = Models(self._store, delivery.outbox, self._context.dir)
                models.send(roles, options.register_as, options.alias)
            self._ended = False
        except Retry as error:
            error.progressed = delivery.sent > sent
            raise
        self._state = _State(mlflow_id=delivery.run.info.run_id, tally=delivery.digest)

    @tracker.hookimpl
    def on_reset(self) -> bool:
        if self._options.on_rewind == "keep":
            return False
        # Whether MLflow ever got the abandoned events is settled on connecting again.
        self._begin(from_start=True)
        return True

    def _begin(self, *, from_start: bool) -> None:
        self._from_start = from_start
        self._waiting: list[Event] = []
        self._delivery, self._ended = None, False
        if from_start:
            self._state = None

    def _connect(self) -> Delivery:
        """Finds or makes an MLflow run that holds only a prefix of the history."""
        state = self._state
        run = self._runs.find(state.mlflow_id if state else None) or self._create()
        watermark, digest = Watermark.from_tag(run.data.tags.get(names.HISTORY)), Digest()
        if state and state.mlflow_id == run.info.run_id and watermark.upto.same_data(state.tally):
            return self._delivery_to(run, watermark, state.tally, iter(()))
        relation = compare(watermark.upto, self._history()) if watermark.upto.count else "prefix"
        if relation == "newer":
            raise StoreError(
                f"MLflow run {run.info.run_id} holds a later history than {self._context.dir}; "
                "deliver the newest copy of the folder, or delete that run first"
            )
        if relation == "abandoned":
            watermark = Watermark(Digest())
            if self._options.on_rewind == "replace":
                run = self._runs.replace(run)
            else:
                digest.checksum = 1  # the run is a mixture, and must match no history from now on
        return self._delivery_to(run, watermark, digest, self._before_cursor())

    def _delivery_to(
        self, run: Run, watermark: Watermark, digest: Digest, missed: Iterator[Event]
    ) -> Delivery:
        # A store that was merely found beside the run may be a stranger's, like the run itself.
        outbox = Outbox(self._store, run, None if self._address else self._folder)
        translator = Translator(outbox, self._context, artifacts=self._options.artifacts)
        return Delivery(self._store, self._runs, outbox, translator, watermark, digest, missed)

    def _create(self) -> Run:
        # A fork's history begins with its parent's events.
        starts = (event for event in self._history() if isinstance(event, Start))
        start = next((start for start in starts if start.run_id == self._context.run_id), None)
        name = self._options.run_name or (start and start.name) or self._context.dir.resolve().name
        began = milliseconds((start or self._waiting[0]).time)
        tags = {}
        with suppress(OSError, KeyError):  # a container's user may have no name
            tags["mlflow.user"] = getpass.getuser()
        experiment = names.fit(self._folder.name.strip() or "Default", names.MAX_KEY)
        return self._runs.create(names.fit(name, names.MAX_KEY), began, tags, experiment)

    def _history(self) -> Iterator[Event]:
        return iter(tracker.load(self._context.dir).events())

    def _before_cursor(self) -> Iterator[Event]:
        """Yields the events before the follower's cursor, to refill a store that has lost them."""
        if self._from_start:
            return iter(())
        # An End may have been supplied for a dead process, and then is not in the log.
        first = next((event for event in self._waiting if not isinstance(event, End)), None)
        if first is None:
            ended = self._waiting[-1].time
            return takewhile(lambda e: not isinstance(e, Start) or e.time <= ended, self._history())
        text = first.model_dump_json()  # compared as text, since NaN does not equal itself
        return takewhile(
            lambda event: event.time != first.time or event.model_dump_json() != text,
            self._history(),
        )
