"""Formats the console's text, which is the same on every display."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tracker.events import PassEnd, RankTime, RoundEnd
from tracker.plugin import printable
from tracker_plugins._formulas import derived_values
from tracker_plugins.console._meters import MAX_METERS, Meter, wanted_names
from tracker_plugins.console._options import ConsoleOptions

_MAX_RANKS, _MAX_RATES, _MAX_CLIENTS = 8, 4, 16
#: A rank is a straggler when it lags the median rank by this share of a step.
_STRAGGLING = 0.2


@dataclass(frozen=True)
class Row:
    """The progress of one pass. Its text is safe to print."""

    title: str
    times: list[str]
    values: list[str]
    #: The share that is done, if the pass has a length.
    done: float | None = None

    def __str__(self) -> str:
        return "  ".join([self.title, *self.values, *self.times])


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def short_duration(seconds: float) -> str:
    """Formats a measured time, with decimals if it is under a minute."""
    return f"{seconds:.2f} s" if seconds < 60 else duration(seconds)


def pace(seconds: float, data_seconds: float) -> list[str]:
    return [f"{seconds:.4f} s/step", f"data {data_seconds:.4f} s"]


def _derived(means: Mapping[str, float], options: ConsoleOptions) -> list[str]:
    values = derived_values(means, options.perplexity, options.psnr, options.peak)
    formats = {"perplexity": "perplexity {:.4g}", "psnr": "PSNR {:.2f} dB"}
    return [formats[name].format(value) for name, value in values.items()]


def learning_rates(attached: Mapping[str, Any]) -> list[str]:
    """Formats the attached optimizers' rates. One on a device is left out, so that nothing waits."""
    groups = [group for item in attached.values() for group in getattr(item, "param_groups", ())]
    rates = [group["lr"] for group in groups if isinstance(group.get("lr"), int | float)]
    shown = list(dict.fromkeys(f"{rate:.3g}" for rate in rates))
    return [f"lr {'/'.join(shown[:_MAX_RATES])}"] if shown else []


def client_losses(losses: Mapping[str, float]) -> str:
    """Formats each client's loss, or in a large round the highest few."""
    highest = sorted(
        losses, key=lambda name: -losses[name] if losses[name] < math.inf else -math.inf
    )
    shown = set(highest[:_MAX_CLIENTS])
    fields = [f"{printable(name)}: {loss:.4g}" for name, loss in losses.items() if name in shown]
    more = [f"(+{len(losses) - len(shown)} lower)"] if len(shown) < len(losses) else []
    return "  loss by client  " + "  ".join(fields + more)


def meter_values(meters: Mapping[str, Meter], options: ConsoleOptions) -> list[str]:
    fields = []
    for name, meter in meters.items():
        own = options.meters.get(name)
        template = (own and own.format) or options.format
        fields.append(printable(f"{name} {template.format_map(meter.statistics())}"))
    return fields + _derived({name: meter.global_avg for name, meter in meters.items()}, options)


def mean_values(means: Mapping[str, float], options: ConsoleOptions) -> list[str]:
    wanted = wanted_names(options)
    shown = [name for index, name in enumerate(means) if index < MAX_METERS or name in wanted]
    more = [f"(+{len(means) - len(shown)} more)"] if len(shown) < len(means) else []
    fields = [f"{printable(name)} {means[name]:.4g}" for name in shown]
    return fields + more + _derived(means, options)


def finished_pass(title: str, event: PassEnd, options: ConsoleOptions) -> str:
    values = mean_values(event.means, options)
    if "loss" in event.means:
        values.append(f"total loss {event.means['loss'] * event.weights['loss']:.6g}")
    times = [f"{event.steps} step{'s' * (event.steps != 1)} in {short_duration(event.seconds)}"]
    if event.steps:
        times += pace(event.seconds / event.steps, event.data_seconds / event.steps)
    return str(Row(title, times + device_memory(), values))


def finished_round(event: RoundEnd) -> str:
    costs = event.costs
    clients = [f"{event.clients} client{'s' * (event.clients != 1)}", f"{event.examples} examples"]
    clients += [f"{event.failed} failed"] * bool(event.failed) + ["secure"] * event.secure
    times = [
        f"in {short_duration(costs.seconds)}",
        f"compute {short_duration(costs.compute_seconds)}",
        f"data copy {short_duration(costs.copy_seconds)}",
        f"communication {short_duration(costs.communication_seconds)}",
        f"up {costs.bytes_up / 2**20:.2f} MiB",
        f"down {costs.bytes_down / 2**20:.2f} MiB",
    ]
    return str(Row(f"round {event.step}", times, clients))


def rank_times(ranks: Sequence[RankTime]) -> str:
    """Formats each rank's time per step, or in a large job that of the slowest few."""
    paces = {
        rank: (time.seconds / time.steps, time.data_seconds / time.steps)
        for rank, time in enumerate(ranks)
        if time.steps
    }
    if len(paces) < 2:
        return ""
    middle = (len(paces) - 1) // 2
    usual_step, usual_data = (sorted(times)[middle] for times in zip(*paces.values(), strict=True))
    # Gradient exchange makes all ranks wait for the slowest, so its data time may be the only sign.
    lag = {rank: max(step - usual_step, data - usual_data) for rank, (step, data) in paces.items()}
    # One rank may lag in steps and another in data, and they cannot all hold each other up.
    late = sorted(lag.values())[middle] + _STRAGGLING * usual_step
    shown = sorted(sorted(paces, key=lag.__getitem__, reverse=True)[:_MAX_RANKS])
    fields = [
        f"{rank}: {paces[rank][0]:.4f} ({paces[rank][1]:.4f})"
        + (" straggler" if lag[rank] > late else "")
        for rank in shown
    ]
    if len(shown) < len(paces):
        fields.append(f"median of {len(paces)}: {usual_step:.4f} ({usual_data:.4f})")
    return "  s/step (data) by rank  " + "  ".join(fields)


def device_memory() -> list[str]:
    """Formats GPU memory use from the allocator's counters, so nothing waits for the device."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not hasattr(cuda, "is_initialized") or not cuda.is_initialized():
        return []
    counters = cuda.memory_stats_as_nested_dict()
    if not counters:
        return []
    peak = counters["allocated_bytes"]["all"]["peak"] / 2**30
    used = counters["reserved_bytes"]["all"]["current"] / 2**30
    total = cuda.get_device_properties(cuda.current_device()).total_memory / 2**30
    return [f"memory peak {peak:.2f} GiB, {used:.2f}/{total:.2f} GiB ({used / total:.0%})"]
