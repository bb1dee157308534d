"""Agreement between the processes of a multi-GPU job."""

import os

from tracker._run.distributed.ranks import Ranks
from tracker._shared.foreign import loaded
from tracker.errors import UsageError


def connect(distributed: bool | None, timeout: float) -> Ranks:
    """Connects to the other ranks, if torchrun or a process group says that there are any."""
    dist = loaded("torch.distributed")
    initialised = dist is not None and dist.is_available() and dist.is_initialized()
    if dist is not None and initialised:
        size = dist.get_world_size()
    else:
        size = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
    if distributed and not initialised and "RANK" not in os.environ:
        raise UsageError(
            "distributed=True needs torchrun or torch.distributed.init_process_group; "
            "leave it out to detect them"
        )
    if distributed is False or size == 1:
        return Ranks()
    from tracker._run.distributed.gloo import GlooRanks
    from tracker._run.distributed.meeting import make_group

    return GlooRanks(*make_group(timeout), timeout)
