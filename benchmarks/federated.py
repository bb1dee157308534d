"""What secure aggregation costs, and whether memory grows with the number of clients.

python benchmarks/federated.py
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import tracker
from tracker.training import Recipe, federate
from tracker.training.federated import _masks, weighted_mean
from tracker.training.federated._messages import Exchange
from tracker.training.federated._weights import layout_of

#: The sizes of ResNet-18's larger layers, and small ones that bring the sum to 11 million.
SIZES = [2_359_296] * 3 + [1_179_648] + [589_824] * 3 + [147_456] * 6 + [2_000] * 44 + [256]
EXAMPLES = [500, 1_000, 2_000, 4_000, 7_000, 10_000]

Update = dict[str, Tensor]


def secure_aggregation(repeats: int = 5) -> dict[str, float]:
    """Median CPU seconds on one thread, with all six clients' work and the server's summed."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    updates = [{str(i): torch.randn(size) * 0.05 for i, size in enumerate(SIZES)} for _ in EXAMPLES]
    shares = [count / sum(EXAMPLES) for count in EXAMPLES]
    result = {name: torch.empty_like(each) for name, each in updates[0].items()}

    def plain() -> None:
        """The floor: float32, in place, with no allocation and no check."""
        for name, total in result.items():
            torch.mul(updates[0][name], shares[0], out=total)
            for update, share in zip(updates[1:], shares[1:], strict=True):
                total.add_(update[name], alpha=share)

    flat = [torch.cat(list(update.values())) for update in updates]

    def usual() -> None:
        """As it is usually written: float32, into a new tensor."""
        total = torch.zeros_like(flat[0])
        for update, share in zip(flat, shares, strict=True):
            total.add_(update, alpha=share)

    def ours() -> None:
        keep(weighted_mean(updates[0], zip(updates, shares, strict=True)))

    def secure() -> None:
        keep(_secure_mean(updates, shares))

    def keep(mean: Update) -> None:
        for name, each in mean.items():
            result[name].copy_(each)

    ways = {"floor": plain, "usual": usual, "weighted_mean": ours, "secure": secure}
    rounds = [{name: _seconds(way) for name, way in ways.items()} for _ in range(repeats + 1)][1:]
    exact = weighted_mean(updates[0], zip(updates, shares, strict=True))
    return {
        "parameters": sum(SIZES),
        **{f"{name}_seconds": statistics.median(each[name] for each in rounds) for name in ways},
        **{
            f"ratio_to_{name}": statistics.median(each["secure"] / each[name] for each in rounds)
            for name in ("floor", "usual", "weighted_mean")
        },
        "largest_error": max((result[k] - exact[k]).abs().max().item() for k in exact),
    }


def _secure_mean(updates: list[Update], shares: list[float]) -> Update:
    secrets = [_masks.fresh_secret() for _ in updates]
    keys = [_masks.public_key(secret) for secret in secrets]
    for key in keys:
        _masks.check_key(key)
    exchange = Exchange(id=_masks.fresh_secret(), keys=keys, examples=sum(EXAMPLES))
    total, lock = _masks.MaskedSum(layout_of(updates[0])), b""
    for secret, update, share in zip(secrets, updates, shares, strict=True):
        upload = _masks.mask(secret, exchange, update, share, 32, {})
        total.add(upload.words, upload.means)
        if upload.digest:
            lock = _masks.open_lock(upload.seals[0], upload.pad, upload.digest)
        del upload
    return total.reveal(lock, 32)[0]


def _seconds(work: Callable[[], None]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def peak_memory(plain_width: int = 3_316, secure_width: int = 1_000) -> dict[str, float]:
    """Peak resident MB of a whole process that plays one round, with 10 clients and with 100.

    The model has width² parameters. Secure mode's is smaller, as its work grows with clients²;
    a hundred kept uploads would still add 800 MB.
    """
    figures = {}
    for mode, width in (("plain", plain_width), ("secure", secure_width)):
        for clients in (10, 100):
            command = [sys.executable, __file__, mode, str(clients), str(width)]
            figures[f"{mode}_{clients}_mb"] = float(subprocess.check_output(command))
        figures[f"{mode}_ratio"] = figures[f"{mode}_100_mb"] / figures[f"{mode}_10_mb"]
    return figures


def _play_round(mode: str, clients: int, width: int) -> float:
    torch.set_num_threads(1)
    datasets = [TensorDataset(torch.randn(4, width), torch.arange(4)) for _ in range(clients)]
    recipe = Recipe(epochs=1, optimizer="sgd", device="cpu")
    with tempfile.TemporaryDirectory() as folder, tracker.start(folder, plugins=[]) as run:
        model, secure = nn.Linear(width, width), mode == "secure"
        federate(run, model, datasets, recipe=recipe, secure=secure, min_clients=clients)
    return _peak_bytes() / 1e6


def _peak_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux carries ru_maxrss over from the parent process, whose peak may be the higher.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


if __name__ == "__main__":
    if len(sys.argv) == 4:
        print(_play_round(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
    else:
        figures = {"secure_aggregation": secure_aggregation(), "peak_memory": peak_memory()}
        print(json.dumps(figures, indent=2))
