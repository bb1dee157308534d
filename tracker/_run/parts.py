"""The parts of a live run, and how they are connected. Each part knows only those built before it."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tracker._bus import Dispatcher
from tracker._checkpoints.contents import Contents, state_for
from tracker._checkpoints.manager import CheckpointManager
from tracker._log.writer import LogWriter
from tracker._run.config import RunConfig
from tracker._run.distributed.ranks import Ranks
from tracker._run.hints import Hints
from tracker._run.loop.boundaries import Boundaries
from tracker._run.loop.epochs import EpochLoop
from tracker._run.loop.evidence import Evidence
from tracker._run.loop.passes import with_merged_sums
from tracker._run.loop.resume import Resume
from tracker._run.loop.saving import Callbacks, Part, Saving
from tracker._run.loop.script import LazyScript
from tracker._run.loop.stages import Stages
from tracker._run.loop.state import LoopState
from tracker._run.loop.steps import StepLoop
from tracker._run.plan import Plan
from tracker._run.process.signals import SignalListener
from tracker._run.process.watching import Watching
from tracker._run.recording.counter import StepCounter, StepSource
from tracker._run.recording.device import Cuda
from tracker._run.recording.other_ranks import OtherRanks
from tracker._run.recording.recorder import Recorder
from tracker._run.recording.rerun import Rerun
from tracker._run.recording.skipped import SkippedValues

if TYPE_CHECKING:
    from tracker._state.script import Script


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
        transient: Collection[str],
        decide_every: int,
        cuda: Cuda,
    ) -> None:
        def build_script(objects: dict[str, Any]) -> "Script":
            from tracker._state.script import Script

            plugins, changes = dispatcher.stateful, config.changes_since
            return Script(
                objects,
                transient,
                plugins,
                changes,
                manager.copy,
                may_set_by_hand=plan.may_change_rates,
            )

        source = StepSource.ARGUMENT if plan.edit else StepSource.CALLS
        self.ranks, self.manager, self.signals = ranks, manager, SignalListener()
        self.hints = hints = Hints(ranks.rank)
        self.counter = counter = StepCounter(plan.step, plan.loops_start, source)
        self.watching, self.callbacks = Watching(), dispatcher.instances
        others = OtherRanks(ranks.rank, ranks.size, ranks.attachments)
        ranks.attach_to_messages(others.take)
        self._others, position = others, self.watching.dog.position
        self.recorder = recorder = Recorder(
            writer,
            counter,
            dispatcher,
            hints,
            rerun,
            cuda,
            position,
            others if ranks.size > 1 else None,
        )
        self.skipped = SkippedValues(recorder, counter, hints, plan.reopened, plan.edit)
        self.config = config = RunConfig(
            recorder, secret_keys, plan.may_change_config, plan.used_loops
        )
        self.script = script = LazyScript(dispatcher, build_script)
        self.state = state = LoopState()
        self._callbacks = Callbacks(dispatcher)
        self.saving = saving = Saving(self._saved_parts, script, state, recorder, manager, ranks)
        self.stages = stages = Stages(saving)
        self.evidence = evidence = Evidence(script, recorder, ranks, self.signals)
        saved_ranks = len(contents["ranks"]) if contents else 0
        self.resume = resume = Resume(
            state, script, stages, evidence, recorder, plan.step, saved_ranks
        )
        self.boundaries = boundaries = Boundaries(decide_every, stages, evidence)
        self.steps = steps = StepLoop(state, resume, boundaries, recorder, ranks, config.commit)
        self.epochs = EpochLoop(state, resume, boundaries, steps, recorder, ranks)
        if contents:
            own = state_for(contents, ranks.rank, ranks.size)
            loops = [each["loop"] for each in contents["ranks"]]
            saving.load(own | {"loop": with_merged_sums(loops, ranks.rank, ranks.size)})

    def _saved_parts(self) -> Mapping[str, Part]:
        """These are what a checkpoint holds for each rank, beside the attached objects' states."""
        script = self.script.state
        return {
            "loop": self.state,
            "counter": self.counter,
            "stages": self.stages,
            "attached": script.attached,
            "variables": script.variables,
            "settings": script.settings,
            "trained": script.trained,
            "config": self.config,
            "names": self.recorder.filter,
            "means": self.recorder.means,
            "watched": self.recorder.watched,
            "differing": self._others,
            "plugins": self._callbacks,
        }
