"""The typed events that make up a run. One event is one line of the log.

Define your own by subclassing ``Event`` with a dotted ``type``, and record it with ``run.emit``::

    class Confusion(Event):
        type: Literal["acme.confusion"] = "acme.confusion"
        matrix: list[list[int]]

A process that has not imported your class sees an ``Unknown`` with the same fields. Subclass
``FileEvent`` for an event that carries a file, and ``PersistentEvent`` for one that no rewind abandons.
"""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from tracker.errors import UsageError

__all__ = [
    "Alert",
    "Artifact",
    "Audio",
    "BestCheckpoint",
    "Checkpoint",
    "ClientFailure",
    "ClientResult",
    "Config",
    "Costs",
    "End",
    "EpochEnd",
    "Event",
    "Evidence",
    "Extremes",
    "Failure",
    "FileEvent",
    "Fingerprint",
    "Frame",
    "Goal",
    "Graph",
    "GraphNode",
    "Hang",
    "Histogram",
    "Horizon",
    "Image",
    "Input",
    "Layers",
    "Metrics",
    "Mode",
    "Model",
    "Note",
    "Output",
    "Parameters",
    "Parent",
    "PassEnd",
    "Patience",
    "PersistentEvent",
    "Position",
    "RankState",
    "RankTime",
    "Recovery",
    "Request",
    "Role",
    "RoundEnd",
    "Score",
    "SinkInfo",
    "Stack",
    "Start",
    "Status",
    "StoredFile",
    "Supersede",
    "SystemSample",
    "Table",
    "Tags",
    "Text",
    "Unknown",
    "Video",
]

Status = Literal["running", "finished", "failed", "killed"]
Mode = Literal["min", "max"]
#: Why a checkpoint is kept: ``last``, ``best``, ``periodic``, ``final``, ``stage`` or another word.
Role = Annotated[str, Field(pattern=r"^[a-z_]+$")]

_classes: dict[str, type["Event"]] = {}


class Position(NamedTuple):
    """A place in the log: a byte offset into one attempt's file."""

    attempt: int
    offset: int


class Model(BaseModel):
    """The base of events and of any model nested in one: frozen, with NaN and inf kept."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", defer_build=True)


class Event(Model):
    """Something that happened at ``step``, at ``time`` seconds since the Unix epoch."""

    type: str
    step: int = 0
    time: float = 0.0

    #: A persistent event is about the job and not about a step, so no rewind abandons it.
    _persistent: ClassVar[bool] = False
    #: Only the run itself writes a reserved event, so ``run.emit`` refuses it.
    _reserved: ClassVar[bool] = False
    #: Frequent events can be as many as metrics, so the index of a log leaves their lines out.
    _frequent: ClassVar[bool] = False
    #: On another rank than 0, such an event goes to the run's log through the watchdog.
    _forwarded: ClassVar[bool] = False
    #: These fields may quote an error or a value, so secrets in them are masked when they are written.
    _quotes: ClassVar[tuple[str, ...]] = ()

    def _series(self) -> list[str]:
        """Returns the names under which a ``Supersede`` can abandon this event."""
        name = getattr(self, "name", "")
        return [name if isinstance(name, str) else ""]

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        name = cls.model_fields["type"].default
        if not isinstance(name, str):
            return
        if name in _classes and _classes[name].__module__ == __name__:
            raise UsageError(
                f"{cls.__name__}: the event type {name!r} is built in; "
                f"give yours a dotted name such as 'myproject.{name}'"
            )
        _classes[name] = cls


class Unknown(Event):
    """An event whose type this process has no class for. Its fields are attributes."""

    model_config = ConfigDict(extra="allow")


class PersistentEvent(Event):
    """The base of your own events that are about the job and not about a step. Rewinds keep them."""

    _persistent = True
    #: It is written with the event, for readers that have not imported your class.
    survives_rewind: Literal[True] = True


class FileEvent(Event):
    """The base of your own events that carry a file.

    Give ``path`` as any file on disk. ``run.emit`` copies the file into the run, and records a path
    that is relative to the run folder. A sink opens it with ``SinkContext.path``.
    """

    path: str


# The life of a run


class SinkInfo(Model):
    """A sink that an attempt fed, for ``tracker sync``. Only portable options are kept."""

    name: str
    options: dict[str, Any] = {}
    destination: str = ""


class Parent(Model):
    """The run and step that a fork branched from."""

    run_id: str
    name: str
    step: int


class Start(Event):
    """A process opened the run. ``step`` is where it goes on from."""

    _persistent = _reserved = True
    type: Literal["start"] = "start"
    run_id: str
    attempt: int
    name: str = ""
    host: str = ""
    pid: int = 0
    command: list[str] = []
    world_size: int = 1
    #: Tells the starts of a job that is restarted apart. It is empty for any other.
    launch: str = ""
    sinks: list[SinkInfo] = []
    parent: Parent | None = None
    #: The history goes on from this place, and what came after it is abandoned.
    from_position: Position | None = None
    #: ``from_position`` takes effect only when the attempt trains, which a ``Supersede`` confirms.
    deferred: bool = False
    #: The steps after this one are abandoned.
    from_step: int | None = None
    #: This attempt's file may hold ``Supersede`` events that name series.
    supersedes: bool = False
    #: The attempt only adds to a run that has ended. Its ``End`` repeats the earlier one.
    edit: bool = False


class Supersede(Event):
    """Earlier attempts' ``of`` events with these names are abandoned from ``step`` on."""

    _reserved = _frequent = True
    type: Literal["supersede"] = "supersede"
    of: str
    names: list[str]


class Evidence(Event):
    """Readings after one of the steps that follow a checkpoint, by which a resume is checked.

    It is no part of the history, so no sink gets it.
    """

    _reserved = _frequent = True
    type: Literal["evidence"] = "evidence"
    #: The readings are from before the step's body, and not from after it.
    before: bool = False
    #: For each thing that was read: a checksum, and two sums that tell the size of a difference.
    state: dict[str, tuple[int, float, float]]
    #: After a resume, this has what could explain a difference.
    causes: list[str] = []


class Config(Event):
    """The whole config as it now stands, with secrets masked."""

    _persistent = _reserved = True
    type: Literal["config"] = "config"
    values: dict[str, Any]
    #: The keys that came from ``run.update_config`` rather than from ``start``.
    later: list[str] = []


class Parameters(Event):
    """The parameter counts of the attached modules."""

    _persistent = True
    type: Literal["parameters"] = "parameters"
    trainable: int
    total: int


class Goal(Event):
    """The metric that says which weights are best. Without this event it is the validation score."""

    _persistent = True
    type: Literal["goal"] = "goal"
    name: str
    mode: Mode


class Horizon(Event):
    """Where the run expects to end, as far as the loops can tell: for an ETA from the log."""

    _persistent = True
    type: Literal["horizon"] = "horizon"
    epochs: int | None = None
    last_step: int | None = None


class Tags(Event):
    """Tags to add or change. A plain tag has the empty string as its value."""

    _persistent = True
    type: Literal["tags"] = "tags"
    tags: dict[str, str]
    #: The names of the tags to take away.
    removed: list[str] = []


class Note(Event):
    """A remark on the run."""

    _persistent = True
    type: Literal["note"] = "note"
    text: str


class Alert(Event):
    """Something a person should know. The core has ``lost_events``, ``inexact_resume``, ``stall``."""

    _persistent = True
    _quotes = ("message",)
    type: Literal["alert"] = "alert"
    kind: str
    message: str
    level: Literal["info", "warning", "error"] = "warning"
    #: The rank that it is about, in a job that has several.
    rank: int | None = None


class SystemSample(Event):
    """Readings of a machine. They follow the clock, so a step may have several."""

    _persistent = _frequent = _forwarded = True
    type: Literal["system"] = "system"
    values: dict[str, float]
    #: It is given for any node but rank 0's, and the names then begin with ``node<number>/``.
    host: str = ""


class Output(Event):
    """Whole lines that the script printed, with secrets masked."""

    _persistent = _frequent = _forwarded = True
    type: Literal["output"] = "output"
    stream: Literal["stdout", "stderr"] = "stdout"
    text: str
    #: Other ranks than 0 leave only their last lines, at a hang and at their end.
    rank: int = 0


class End(Event):
    """An attempt ended. Another may follow it."""

    _persistent = _reserved = True
    _quotes = ("reason", "traceback")
    type: Literal["end"] = "end"
    status: Literal["finished", "failed", "killed"]
    reason: str = ""
    traceback: str = ""
    #: Events that could not be written, as on a full disk.
    lost: int = 0


FailureCause = Literal["error", "cuda_error", "out_of_memory", "signal", "hang", "lost_node"]


class Failure(Event):
    """What ``tracker run`` or ``tracker train`` saw of a start that failed, at ``time``.

    It follows that attempt's events. A start that never opened the run has only this.
    """

    _persistent = True
    _quotes = ("message", "traceback")
    type: Literal["failure"] = "failure"
    cause: FailureCause
    #: One line with the rank, the host and the cause.
    message: str
    rank: int
    host: str
    traceback: str = ""
    #: The attempt that failed, or None if the processes never opened the run.
    attempt: int | None = None
    #: When those processes were started.
    launched: float
    #: Why the job was not started again. It is empty if it was.
    gave_up: str = ""


class Frame(Model):
    """A running call."""

    function: str
    file: str
    line: int


class Stack(Model):
    """The calls of a thread, or of a child process such as a loader's worker, innermost first."""

    name: str
    frames: list[Frame]


class RankState(Model):
    """Where a rank was during a hang."""

    rank: int
    host: str = ""
    pid: int = 0
    step: int = 0
    #: Such as ``in a training step`` or ``saving a checkpoint``.
    place: str = ""
    #: ``stopped``, ``holds the GIL``, ``in a debugger``, ``does not answer``, or nothing.
    condition: str = ""
    #: The training thread's comes first.
    stacks: list[Stack] = []
    #: For each process group, what torch's flight recorder says of its latest collective.
    collectives: list[str] = []
    #: Why there are no stacks.
    problem: str = ""


class Hang(Event):
    """No rank has moved for ``seconds``. A ``stall`` alert follows, which says it in a sentence."""

    _persistent = _reserved = True
    type: Literal["hang"] = "hang"
    seconds: float
    #: The ranks that are not where the others are.
    suspects: list[int]
    ranks: list[RankState]


class Request(Event):
    """The run has taken up a request from ``tracker save`` or ``tracker stop``."""

    _persistent = _reserved = True
    type: Literal["request"] = "request"
    action: Literal["save", "stop"]
    id: str
    #: Why it cannot be done. It is empty if it will be.
    refused: str = ""


class Input(Event):
    """The run read another run's artifact or checkpoint."""

    _persistent = True
    type: Literal["input"] = "input"
    kind: Literal["artifact", "checkpoint"]
    #: The artifact's name, or the checkpoint's path in its run.
    name: str
    run_id: str
    run_name: str
    #: The step that it has in that run.
    source_step: int
    sha256: str = ""


# Training


class Metrics(Event):
    """The numbers of one ``run.log`` call, or a pass's means as ``<phase>/<name>``."""

    type: Literal["metrics"] = "metrics"
    values: dict[str, float]
    n: float = 1.0

    def _series(self) -> list[str]:
        return list(self.values)


class Extremes(Event):
    """By metric, the ranks that had this step's ``ranks/NAME/min`` and ``ranks/NAME/max``.

    A NaN counts as both.
    """

    _frequent = True
    type: Literal["extremes"] = "extremes"
    lowest: dict[str, int]
    highest: dict[str, int]


class RankTime(Model):
    """How one rank spent a pass."""

    steps: int
    seconds: float
    data_seconds: float


class PassEnd(Event):
    """A pass over data ended. The ``Metrics`` event before it holds the same means."""

    type: Literal["pass_end"] = "pass_end"
    phase: str
    epoch: int
    steps: int
    #: Time in the pass, less the passes nested in it; ``data_seconds`` of it went on fetching.
    seconds: float
    data_seconds: float
    #: Weighted means over all ranks, by plain name, and the sum of ``n`` behind each.
    means: dict[str, float]
    weights: dict[str, float]
    #: By rank. Empty in a single process.
    ranks: list[RankTime] = []

    def _series(self) -> list[str]:
        return [self.phase]


class EpochEnd(Event):
    """An epoch ended. ``total_seconds`` sums the epochs of the surviving history."""

    type: Literal["epoch_end"] = "epoch_end"
    epoch: int
    seconds: float
    total_seconds: float


class Score(Model):
    """A value of the watched metric, and which way is better."""

    name: str
    mode: Mode
    value: float
    #: The step whose weights were scored, if that is not the checkpoint's own.
    step: int | None = None

    def beats(self, other: "Score | None") -> bool:
        """Whether this is strictly better. NaN never is; a score of another name is always beaten."""
        if self.value != self.value:
            return False
        if other is None or (other.name, other.mode) != (self.name, self.mode):
            return True
        return self.value < other.value if self.mode == "min" else self.value > other.value


class Patience(Event):
    """Early stopping has seen ``used`` evaluations without improvement, and stops at ``limit``."""

    type: Literal["patience"] = "patience"
    used: int
    limit: int


class StoredFile(Model):
    """A file of a checkpoint. Its path is relative to the run folder."""

    path: str
    size: int
    sha256: str


class Checkpoint(Event):
    """A checkpoint is complete on disk. It may have been pruned since."""

    _reserved = True
    type: Literal["checkpoint"] = "checkpoint"
    #: Relative to the run folder.
    path: str
    epoch: int
    roles: list[Role]
    score: Score | None = None
    #: While the run has several validation scores and no goal, these are the ones that it has.
    candidates: list[Score] = []
    #: Where the log stood when the state was taken. The event survives as long as that place does.
    position: Position
    #: These describe the ``.pt`` file. A checkpoint of sharded state has more files beside it.
    size: int
    sha256: str
    shards: list[StoredFile] = []
    #: Files in ``checkpoints/parts``, which other checkpoints may list too.
    parts: list[StoredFile] = []
    #: The ``.pt`` file is a link to this earlier one, and the last part has the rest of the state.
    repeats: str = ""
    #: How long the save held the training loop.
    seconds: float = 0.0
    #: How long it then took to write, in the background.
    write_seconds: float = 0.0

    @property
    def scored_step(self) -> int:
        return self.step if self.score is None or self.score.step is None else self.score.step


class Fingerprint(Event):
    """Digests that tell where two runs part. Step 0 is the state before the first update."""

    _frequent = True
    type: Literal["fingerprint"] = "fingerprint"
    #: By rank, a digest of the step's batches.
    batches: list[str] = []
    #: By rank, a digest of each global random generator.
    rng: list[dict[str, str]] = []
    #: By attached name and block. It is rank 0's, or for sharded state that of all ranks together.
    state: dict[str, dict[str, str]] = {}
    #: Only digests that were made by the same method can be compared.
    method: int = 1


class Recovery(Event):
    """The guard undid the updates after ``restored_step``, up to and including ``step``."""

    type: Literal["recovery"] = "recovery"
    #: The metric that spiked, and where.
    name: str
    value: float
    spike_step: int
    restored_step: int
    checkpoint: str
    #: The skipped batches come after the first of these and end with the second: (epoch, index).
    skipped_after: tuple[int, int]
    skipped_through: tuple[int, int]


class BestCheckpoint(Event):
    """Another library's trainer keeps its best checkpoint so far, from ``step``, at ``location``."""

    type: Literal["best_checkpoint"] = "best_checkpoint"
    #: A file or folder that the trainer owns. It is relative if it is inside the run folder.
    location: str
    score: Score


# Federated training. A round is one step and one epoch.


class Costs(Model):
    """Where time and bytes went. Waiting and start-up count as neither copy nor communication."""

    seconds: float = 0.0
    compute_seconds: float = 0.0
    #: Moving batches to the device.
    copy_seconds: float = 0.0
    #: Handing the model out, collecting it and aggregating.
    communication_seconds: float = 0.0
    bytes_up: int = 0
    bytes_down: int = 0


class ClientResult(Event):
    """A client's update went into the round ``step``."""

    type: Literal["client_result"] = "client_result"
    client: str
    examples: int
    #: Its means over the round, such as ``loss``. Empty where clients keep them private.
    values: dict[str, float] = {}
    costs: Costs = Costs()


class ClientFailure(Event):
    """A client was left out of the round ``step``."""

    _quotes = ("message",)
    type: Literal["client_failure"] = "client_failure"
    client: str
    #: ``empty``, ``shape``, ``non_finite``, ``out_of_range``, ``no_answer`` or ``error``.
    kind: str
    message: str


class RoundEnd(Event):
    """The round ``step`` is aggregated and validated. It comes before the round's ``EpochEnd``."""

    type: Literal["round_end"] = "round_end"
    clients: int
    failed: int
    examples: int
    secure: bool = False
    #: Of this round, and of all rounds so far.
    costs: Costs
    total: Costs


# Media


class _Media(Event):
    """What a script logs under a name at a step, other than a number."""

    _frequent = True
    name: str


class _MediaFile(_Media):
    #: Relative to the run folder: open it with ``SinkContext.path``.
    path: str


class Image(_MediaFile):
    """A PNG picture."""

    type: Literal["image"] = "image"
    width: int
    height: int


class Histogram(_Media):
    """Counts between ``edges``, which is one longer, and the moments of the finite values."""

    type: Literal["histogram"] = "histogram"
    edges: list[float]
    counts: list[int]
    sum: float
    sum_squares: float
    non_finite: int = 0


class Text(_Media):
    """Plain text, such as a generated sample."""

    type: Literal["text"] = "text"
    text: str


class GraphNode(Model):
    """An operation or a module. Slashes in its name say which modules it is inside."""

    name: str
    operation: str
    inputs: list[str] = []
    shape: list[int] | None = None


class Graph(Event):
    """The operations of the attached models, or only their modules if they cannot be traced."""

    type: Literal["graph"] = "graph"
    nodes: list[GraphNode]


class Layers(Event):
    """Readings of a model's blocks. Each list in ``values`` has one number for each of ``blocks``.

    The keys are ``gradient_norm``, ``update_ratio`` and ``activation_rms``. None means not measured.
    """

    type: Literal["layers"] = "layers"
    #: The name that the model was attached under.
    name: str
    blocks: list[str]
    values: dict[str, list[float | None]]


class Table(_MediaFile):
    """A JSON file of the form ``{"columns": [name, ...], "data": [[cell, ...], ...]}``.

    A cell is a JSON value. A picture is ``{"png": <base64>}``, and NaN and the infinities are text.
    """

    type: Literal["table"] = "table"
    rows: int
    columns: int


class Audio(_MediaFile):
    """A sound: WAV, or the user's own MP3, FLAC or Ogg file, whose numbers are 0 if unknown."""

    type: Literal["audio"] = "audio"
    rate: int = 0
    channels: int = 0
    frames: int = 0


class Video(_MediaFile):
    """A moving picture: GIF, or the user's own MP4 or WebM file, whose numbers are 0 if unknown."""

    type: Literal["video"] = "video"
    width: int = 0
    height: int = 0
    frames: int = 0
    fps: float = 0.0


class Artifact(_MediaFile):
    """A file kept with the run. ``name`` is what the user called it, and may hold slashes."""

    type: Literal["artifact"] = "artifact"
    size: int
