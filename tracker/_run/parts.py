"""The parts of a live run, and how they are connected. Each part knows only those built before it."""

from collections.abc import Sequence

from tracker._bus import Dispatcher
from tracker._checkpoints.contents import Contents
from tracker._checkpoints.manager import CheckpointManager
from tracker._log.writer import LogWriter
from tracker._run.config import RunConfig
from tracker._run.distributed.ranks import Ranks
from tracker._run.hints import Hints
from tracker._run.loop.attached import Attached
from tracker._run.loop.boundaries import Boundaries
from tracker._run.loop.epochs import EpochLoop
from tracker._run.loop.exactness import Exactness
from tracker._run.loop.resume import Resume
from tracker._run.loop.saving import Saving
from tracker._run.loop.state import LoopState, SavedLoop
from tracker._run.loop.steps import StepLoop
from tracker._run.plan import Plan
from tracker._run.process.signals import SignalListener
from tracker._run.recording.counter import StepCounter, StepSource
from tracker._run.recording.device import Cuda
from tracker._run.recording.recorder import Recorder
from tracker._run.recording.rerun import Rerun
from tracker._run.recording.skipped import SkippedValues


class Parts:
    """Builds the parts and holds them for ``Run`` and ``Attempt``. It has no state of its own."""

    def __init__(
        self,
        plan: Plan,
        contents: Contents | None,
        rerun: Rerun,
        writer: LogWriter,
        manager: CheckpointManager,
        dispatcher: Dispatcher,
        ranks: Ranks,
        *,
        secret_keys: Sequence[str],
        decide_every: int,
        cuda: Cuda,
    ) -> None:
        saved = None
        if contents:
            from tracker._checkpoints.codec import unpack

            saved = SavedLoop.for_rank(unpack(contents["ranks"]), ranks.rank, ranks.size)
            dispatcher.load_states(unpack(contents["plugins"]))
        source = StepSource.ARGUMENT if plan.edit else StepSource.CALLS
        source = StepSource(tuple(saved.counting)) if saved else source

        self.ranks, self.manager, self.signals = ranks, manager, SignalListener()
        self.hints = hints = Hints(ranks.rank)
        self.counter = counter = StepCounter(plan.step, plan.loops_start, source)
        self.recorder = recorder = Recorder(writer, counter, dispatcher, hints, rerun, cuda)
        self.skipped = SkippedValues(recorder, counter, hints, plan.reopened, plan.edit)
        self.config = RunConfig(recorder, counter, secret_keys, plan.may_change_config)
        self.attached = attached = Attached(counter, plan.may_change_rates)
        self.state = state = LoopState.before_resuming(saved) if saved else LoopState()
        self.resume = resume = Resume(saved, contents, state, attached, counter, recorder, hints)
        exactness = Exactness(attached, resume.generators, counter, recorder, dispatcher, hints)
        self.saving = saving = Saving(
            state, resume, attached, counter, recorder, dispatcher, manager, exactness
        )
        self.boundaries = boundaries = Boundaries(
            decide_every, state, recorder, ranks, manager, saving, self.signals
        )
        self.steps = steps = StepLoop(
            state,
            resume,
            boundaries,
            saving,
            exactness,
            counter,
            recorder,
            ranks,
            self.signals,
            hints,
        )
        self.epochs = EpochLoop(
            state, resume, boundaries, steps, exactness, counter, recorder, ranks, hints
        )
