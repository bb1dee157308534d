"""What secure aggregation costs, and whether memory grows with the number of clients."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import tracker
from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results
from benchmarks._runs import peak_mb
from tracker.training import Recipe, federate
from tracker.training.federated import _masks, weighted_mean
from tracker.training.federated._messages import Exchange
from tracker.training.federated._weights import layout_of

#: The sizes of ResNet-18's larger layers, and small ones that bring the sum to 11 million.
SIZES = [2_359_296] * 3 + [1_179_648] + [589_824] * 3 + [147_456] * 6 + [2_000] * 44 + [256]
EXAMPLES = [500, 1_000, 2_000, 4_000, 7_000, 10_000]

Update = dict[str, Tensor]


def aggregate(folder: Path, sizes: list[int], repeats: int) -> dict[str, Any]:
    """CPU time on one thread, with all six clients' work and the server's summed."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    updates = [{str(i): torch.randn(size) * 0.05 for i, size in enumerate(sizes)} for _ in EXAMPLES]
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
    error = max((result[k] - exact[k]).abs().max().item() for k in exact)
    return {"error": error} | {name: [1e3 * each[name] for each in rounds] for name in ways}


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


def play_round(folder: Path, secure: bool, clients: int, width: int) -> dict[str, float]:
    torch.set_num_threads(1)
    datasets = [TensorDataset(torch.randn(4, width), torch.arange(4)) for _ in range(clients)]
    recipe = Recipe(epochs=1, optimizer="sgd", device="cpu")
    with tracker.start(folder / "run", plugins=[]) as run:
        model = nn.Linear(width, width)
        federate(run, model, datasets, recipe=recipe, secure=secure, min_clients=clients)
    return {"peak": peak_mb()}


def measure(bench: Bench) -> Results:
    """Federated training."""
    sizes = bench.size(SIZES, [1000, 10])
    result = bench.run(Job(aggregate, {"sizes": sizes, "repeats": bench.size(5, 1)}))
    secure, target = result["secure"], Target("≤", 10)
    what = f"{sum(sizes):,} parameters, {len(EXAMPLES)} clients"
    means = {
        "usual": "plain mean",
        "floor": "plain mean in place",
        "weighted_mean": "tracker's mean",
    }
    for key, name in means.items():
        yield Figure(f"{what}: {name}", result[key], "ms")
    for key, name in means.items():
        yield Figure(
            f"{what}: secure", secure, "ms", target if key == "usual" else None, result[key], name
        )
    yield Figure("Secure aggregation's largest error", [result["error"]], "", Target("≤", 1e-7))

    # The model has width² parameters. Secure mode's is smaller, as its work grows with clients²;
    # a hundred kept uploads would still add 800 MB.
    for mode, width in {"plain": 3316, "secure": 1000}.items():
        arguments = {"secure": mode == "secure", "width": bench.size(width, 8)}
        jobs = {f"{n} clients": Job(play_round, arguments | {"clients": n}) for n in (10, 100)}
        few, many = (sample["peak"] for sample in bench.rounds(1, jobs).values())
        yield Figure(f"Peak memory, {mode}, 10 clients", few, "MB")
        yield Figure(
            f"Peak memory, {mode}, 100 clients", many, "MB", Target("≤", 1.3), few, "10 clients"
        )
