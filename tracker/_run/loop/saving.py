"""A checkpoint as a mapping of parts, each of which saves and loads its own state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tracker._bus import Dispatcher
from tracker._checkpoints.contents import RankState, objects_as_held, state_for
from tracker._checkpoints.manager import CheckpointManager, SaveRequest
from tracker._run.distributed.ranks import Ranks
from tracker._run.loop.script import LazyScript
from tracker._run.loop.state import LoopState
from tracker._run.recording.recorder import Recorder
from tracker.events import Checkpoint, Role, Score


class Part(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


@dataclass(frozen=True)
class Callbacks:
    """The callbacks as one part. Each state is packed apart, so that a bad one harms no other."""

    dispatcher: Dispatcher

    def state_dict(self) -> dict[str, Any]:
        from tracker._checkpoints.codec import pack_copy

        return self.dispatcher.states(pack_copy)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.dispatcher.load_states(state)


@dataclass(frozen=True)
class Saving:
    """Hands the parts' states to the manager, and back. It owns no state."""

    parts: Callable[[], Mapping[str, Part]]
    script: LazyScript
    state: LoopState
    recorder: Recorder
    manager: CheckpointManager
    ranks: Ranks

    def load(self, saved: RankState) -> None:
        from tracker._checkpoints.codec import unpack

        self.script.state.saved = dict(saved["objects"])
        self.script.state.saved_config = unpack(saved.get("config"))
        for name, part in self.parts().items():
            if name in saved:
                part.load_state_dict(unpack(saved[name]))

    def reserve_memory(self, attached_at: int | None = None) -> None:
        """Runs at ``attach``, and again after the first step, when the optimizer has its state."""
        if self.script.is_saved:
            self.manager.reserve(self._objects, attached_at)

    def _objects(self) -> dict[str, Any]:
        main = self.state.main_pass
        return self.script.state.attached.states(main.source.data if main else None)

    def save(
        self,
        keep: Mapping[Role, int | None],
        score: Score | None,
        began: float,
        candidates: Sequence[Score] = (),
        **more: Any,
    ) -> None:
        """Takes a snapshot, which is then written in the background. Every rank calls it."""
        self.manager.wait_on_all_ranks(
            "the save before"
        )  # one snapshot at a time bounds the memory
        with self.recorder.lock:
            self.recorder.drain()
            step, position = self.recorder.counter.value, self.recorder.writer.position
            state = {"objects": self._objects(), **more}
            state |= {name: part.state_dict() for name, part in self.parts().items()}
        scores = [each.model_copy(update={"step": score and score.step}) for each in candidates]
        ranked = (None, scores if "candidate" in keep else []) if candidates else (score, [])
        request = SaveRequest(step, self.state.epoch, keep, *ranked, position, began)
        self.manager.save(request, state, self.recorder.writer, self.recorder.announce)

    def read(self, checkpoint: Checkpoint) -> tuple[Mapping[str, Any], RankState]:
        """Returns this rank's objects and all of its state. Every rank calls it."""
        where = self.manager.read(checkpoint), self.ranks.rank, self.ranks.size
        return objects_as_held(*where), state_for(*where)

    def restore(self, checkpoint: Checkpoint, names: Sequence[str]) -> None:
        self.script.state.load(*self.read(checkpoint), names)
