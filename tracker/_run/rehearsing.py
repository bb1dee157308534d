"""The script's side of ``tracker verify`` and ``tracker redo``: a callback that ends it in time."""

import pdb
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tracker._bus import hooks_of, is_sink
from tracker._run.run import Run
from tracker._shared import job
from tracker._shared import plugins as registry
from tracker._shared.foreign import loaded
from tracker._shared.plugins import Plugin
from tracker._shared.rehearsal import Rehearsal
from tracker._state import frames
from tracker.events import Metrics
from tracker.hooks import hookimpl
from tracker.plugin import Progress

#: A script that has logged this many steps, and made no pass, is taken to have none.
_MOST_CALLS = 1000


def plugins_for(rehearsal: Rehearsal, run_dir: Path, plugins: Sequence[Plugin]) -> list[Plugin]:
    """Leaves out all that reach beyond the run's folder, since callbacks can change the numbers."""
    kept = [
        each
        for each in plugins
        if not (is_sink(hooks_of(each)) or getattr(each.instance, "stall_listener", None))
    ]
    if rehearsal.original and run_dir != rehearsal.target:
        return kept
    if rehearsal.reads_layers:
        options = {"every_steps": rehearsal.last_step, "layers": True, "images": 0}
        options |= dict.fromkeys(["histograms", "graph"], False)
        kept = [each for each in kept if each.name != "summaries"]
        kept.append(registry.build("summaries", options, registry.installed()))
    return [*kept, Plugin("rehearsal", _Rehearser(rehearsal))]


class _Rehearser:
    """Owns the last step's batches, and the count of the weights' updates."""

    essential = True

    def __init__(self, rehearsal: Rehearsal) -> None:
        self._rehearsal = rehearsal
        self._batches: list[Any] = []
        self._has_trained, self._versions = False, 0

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        run.decide_at(every=self._rehearsal.last_step)
        run.decide_at(every=self._rehearsal.stop_step or None)
        run._parts.evidence.read_every_step()
        if self._rehearsal.original:
            _record_indices()

    @hookimpl
    def on_log(self, run: Run, event: Metrics) -> None:
        if event.step > _MOST_CALLS and not self._has_trained and not run._parts.state.running:
            self._rehearsal.leave()

    @hookimpl(trylast=True)
    def on_batch(self, run: Run, progress: Progress) -> None:
        rehearsal = self._rehearsal
        if progress.phase != "train":
            return
        if not self._has_trained and run.rank == 0:
            can_save = bool(run.attached) and run._parts.script.is_saved
            rehearsal.note(folder=str(run.dir), first_step=run.step, can_save=can_save)
        self._has_trained = True
        if run.step == rehearsal.last_step and rehearsal.original:
            self._keep_batch(run, progress.batch)
            if rehearsal.debugs and run.rank == 0 and len(self._batches) == 1:
                pdb.Pdb().set_trace(next(filter(frames.is_users_frame, frames.stack()), None))

    def _keep_batch(self, run: Run, batch: Any) -> None:
        """It is written before the step, which may change the batch or never end."""
        import torch

        from tracker._checkpoints.codec import map_leaves

        def copy(_: object, leaf: Any) -> Any:
            return leaf.detach().to("cpu", copy=True) if isinstance(leaf, torch.Tensor) else leaf

        self._batches.append(map_leaves(batch, copy))
        path = Path(self._rehearsal.batch_file)
        path = path.with_stem(f"{path.stem}.rank{run.rank}") if run.rank and path.name else path
        if path.name:
            torch.save(self._batches if self._batches[1:] else self._batches[0], path)
        main = run._parts.state.main_pass
        place = {"rank": run.rank, "epoch": run.epoch, "batch": run.batch}
        place["is_counter"] = isinstance(batch, int)
        self._rehearsal.note(
            **place, indices=main and _indices_of(main.source), file=path.name and str(path)
        )

    @hookimpl
    def on_step(self, run: Run, progress: Progress) -> None:
        if progress.phase == "train" and not self._rehearsal.original:
            self._note_update(run)
        if progress.phase == "train" and run.step == self._rehearsal.stop_step:
            job.note("stop")
            run._parts.signals.stop_on_request()

    def _note_update(self, run: Run) -> None:
        """A sparse update can miss the samples in the evidence, but torch counts it."""
        from torch.nn import Module

        from tracker._state.values import instances_in, version_of

        models = instances_in(dict(run.attached), Module)
        versions = sum(version_of(each) for model in models for each in model.parameters())
        if versions != self._versions:
            self._versions = versions
            self._rehearsal.note(updated=run.step)

    @hookimpl
    def on_report(self, run: Run) -> None:
        if self._has_trained and run.step >= self._rehearsal.last_step:
            run._parts.ranks.close("finished", "")  # which sees the last messages off
            self._rehearsal.leave()


def _record_indices() -> None:
    """torch's loader fetches ahead and keeps no indices, so each of its iterators gets a list."""
    module = loaded("torch.utils.data.dataloader")
    if not module or hasattr(base := module._BaseDataLoaderIter, "_drawn"):
        return
    next_index, reset = base._next_index, base._reset

    def record(iterator: Any) -> Any:
        drawn = iterator._drawn = iterator._drawn or deque(maxlen=10_000)
        drawn.append((drawn[-1][0] + 1 if drawn else 1, index := next_index(iterator)))
        return index

    def begin_again(iterator: Any, *arguments: Any, **named: Any) -> None:
        iterator._drawn = None
        reset(iterator, *arguments, **named)

    base._drawn, base._next_index, base._reset = None, record, begin_again


def _indices_of(source: Any) -> list[int] | None:
    """Returns the indices of the latest batch's samples, beneath any ``Subset``, if they are known."""
    from torch.utils.data import Subset

    if source._planned:
        found = source._planned.indices(source.done)
    elif source.is_stream or hasattr(source.data, "state_dict"):
        found = None
    else:
        found = dict(getattr(source._iterator, "_drawn", None) or ()).get(source.done)
    try:
        indices = [int(found)] if isinstance(found, int) else [*map(int, found)]
    except (TypeError, ValueError):
        return None
    dataset = getattr(source.data, "dataset", None)
    while isinstance(dataset, Subset):
        indices, dataset = [int(dataset.indices[each]) for each in indices], dataset.dataset
    return indices
