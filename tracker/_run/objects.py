"""``run.attach`` and ``run.load_best``, the two calls that load state into the user's objects."""

from collections.abc import Mapping
from typing import Any

from tracker._run.attempt import Attempt
from tracker._run.loop.attached import check_attachable, restore_objects
from tracker._run.loop.gradients import is_optimizer
from tracker.errors import UsageError


def attach(attempt: Attempt, objects: Mapping[str, Any]) -> None:
    parts, plan = attempt.parts, attempt.plan
    if plan.lost_checkpoints:
        raise plan.lost_checkpoints
    if check_attachable(objects):
        _require_all_ranks(parts.ranks.size)
        parts.manager.use_shards()
    for name, item in objects.items():
        if is_optimizer(item) and parts.attached.objects.get(name) is not item:
            parts.attached.rates.note_built(name, item)
    for name, item in objects.items():
        parts.resume.restore_object(name, item)
        parts.attached.add(name, item, parts.state.epoch if parts.state.open_epoch else 0)
    parts.attached.rates.note_attached(parts.attached.optimizers)
    parts.saving.reserve_memory()
    parts.config.set_parameters(parts.attached.parameters())


def load_best(attempt: Attempt) -> None:
    parts = attempt.parts
    if after_training := not parts.state.running:
        attempt.end_training()  # the last evaluation may not have reached the checkpointer yet
    best, contents = parts.manager.read_best()
    if after_training:
        parts.state.record_best_loaded(best)
    restore_objects(contents["objects"], parts.attached.objects)


def _require_all_ranks(tracking: int) -> None:
    import torch.distributed as dist

    if dist.get_world_size() != tracking:
        raise UsageError(
            "each rank saves its own part of a sharded model, so every rank must track; call "
            "tracker.start on all of them, and leave out distributed=False"
        )
