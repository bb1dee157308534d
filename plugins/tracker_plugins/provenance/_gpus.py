"""The machine's NVIDIA GPUs."""

from tracker_plugins._forks import no_fork


def gpu_names() -> list[str]:
    """Asks the driver and not torch, which would open a context on a GPU."""
    with no_fork:
        import pynvml

    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        names = [str(pynvml.nvmlDeviceGetName(handle)) for handle in handles]
        pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []
    return names
