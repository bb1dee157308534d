"""``run.attach`` and ``run.load_best``, the two calls that load state into the user's objects."""

from collections.abc import Mapping
from typing import Any

from tracker._run.attempt import Attempt
from tracker.errors import UsageError


def attach(attempt: Attempt, objects: Mapping[str, Any]) -> None:
    parts, stages, script = attempt.parts, attempt.parts.stages, attempt.parts.script.state
    if attempt.plan.lost_checkpoints:
        raise attempt.plan.lost_checkpoints
    if any([script.attached.check(name, item) for name, item in objects.items()]):  # noqa: C419
        _require_all_ranks(parts.ranks.size)
        parts.manager.use_shards()
    if lost := parts.manager.lost:
        from tracker._checkpoints.mending import tensors_of

        lost.fill_from({k: v.state_dict() for k, v in objects.items() if hasattr(v, "state_dict")})
        lost.require_filled(tensors_of([script.saved.get(name) for name in objects]))
    stages.before_attaching(objects)
    place = stages.begun, parts.state.epoch if parts.state.running else 0
    restore = bool(parts.state.target) and not stages.replaying
    for name, item in objects.items() if parts.script.may_be_saved else ():
        script.trained.note(name, item, parts.ranks.rank, is_untrained=not parts.state.target)
    script.attach(objects, place, restore=restore, staged=bool(stages.done))
    parts.saving.reserve_memory(parts.counter.value)
    parts.config.set_parameters(script.attached.parameters())


def load_best(attempt: Attempt) -> None:
    parts = attempt.parts
    if after_training := not parts.state.running:
        attempt.end_training()  # the last evaluation may not have reached the checkpointer yet
    best = parts.manager.best(parts.counter.value if parts.stages.replaying else None)
    if after_training:
        parts.state.loaded_best = parts.stages.loaded = best
    if attempt.plan.edit:
        parts.counter.move_to(best.scored_step)
        parts.recorder.filter.go_back_to(best.scored_step)
        parts.state.epoch = best.epoch
    parts.saving.restore(best, list(parts.script.objects))


def _require_all_ranks(tracking: int) -> None:
    import torch.distributed as dist

    if dist.get_world_size() != tracking:
        raise UsageError(
            "each rank saves its own part of a sharded model, so every rank must track; call "
            "tracker.start on all of them, and leave out distributed=False"
        )
