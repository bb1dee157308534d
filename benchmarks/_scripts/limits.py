"""Scripts that a checkpoint may not be able to make exact, and what must happen to them then."""

from benchmarks._scripts.part import Outcome, Part
from benchmarks._scripts.sources import COUNT, NOISY, SHUFFLED
from benchmarks._scripts.training import accumulating

_MARKED, _REFUSED = (Outcome.MARKED,), (Outcome.REFUSED,)

LIMITS = (
    Part(
        "unseeded random_split",
        claims="seed",
        excuses=_REFUSED,
        seeded=False,
        setup="""
        $train_set, $held_out = torch.utils.data.random_split(torch.cat([$rows, -$rows]), [20, 20])
        $loader = DataLoader($train_set, 4, shuffle=True)
        """,
        data="$loader",
    ),
    Part(
        "reference copied after attach",
        claims="model center",
        excuses=_REFUSED,
        after_attach="$reference = copy.deepcopy($model).requires_grad_(False).eval()",
        loss="loss = loss + (output - $reference(x)).square().mean()",
    ),
    Part(
        "noise from the operating system",
        excuses=_MARKED,
        before_step="x = x + int.from_bytes(os.urandom(3)) / 2**24 * torch.eye(4)",
    ),
    Part(
        "state in an opaque object",
        excuses=_MARKED,
        definitions="import hashlib",
        setup="$simulator = hashlib.sha256()",
        before_step="$simulator.update(b'step')\nx = x + torch.tensor([*$simulator.digest()[:4]]) / 256",
    ),
    Part(
        "next on an epoch's iterator",
        excuses=_MARKED,
        setup=SHUFFLED,
        before_epoch="$batches = iter($loader)",
        data=COUNT,
        loop="for _ in STEPS:",
        fetch="x = next($batches)",
    ),
    Part(
        "endless generator",
        excuses=_MARKED,
        definitions="def forever(loader):\n    while True:\n        yield from loader",
        setup=f"{SHUFFLED}\n$batches = forever($loader)",
        data=COUNT,
        loop="for _ in STEPS:",
        fetch="x = next($batches)",
    ),
    Part(
        "second source in a cycle",
        excuses=_MARKED,
        setup="$unlabelled = itertools.cycle($rows[:12].split(4))",
        before_step="x = x + next($unlabelled) / 2",
    ),
    Part(
        "persistent workers",
        excuses=_MARKED,
        definitions=NOISY,
        setup="$loader = DataLoader(Noisy($rows), 4, True, num_workers=1, persistent_workers=True)",
        data="$loader",
    ),
    Part(
        "accumulation by enumerate",
        excuses=_MARKED,
        setup=SHUFFLED,
        data="$loader",
        loop="for i, x in enumerate(STEPS):",
        update=accumulating("i % 2"),
    ),
    Part(
        "object made and attached at an epoch",
        claims="model center epochs",
        excuses=_MARKED + _REFUSED,
        setup="$swa = None",
        before_epoch="""
        if epoch == 2:
            $swa = torch.optim.swa_utils.AveragedModel($model).eval()
            run.attach(swa=$swa)
        """,
        loss="if $swa is not None:\n    loss = loss + (output - $swa(x).detach()).square().mean()",
        after_step="if $swa is not None:\n    $swa.update_parameters($model)",
    ),
)
