"""Ways to feed the loop."""

from benchmarks._scripts.part import Part

#: The data of a loop whose body gets the batch by itself. Such a loop needs no epochs.
COUNT = "range(5)"
SHUFFLED = "$loader = DataLoader($rows, 4, shuffle=True)"
NOISY = """
class Noisy(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + (torch.rand(()) + random.random() + np.random.rand()) / 10
"""
_WITH_GENERATOR = "DataLoader($rows, 4, shuffle=True, generator=torch.Generator().manual_seed(42))"
_ON_DEVICE = """
class OnDevice:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return (x.to("cpu") for x in self.loader)
"""
_GET_BATCH = """
def get_batch(rows):
    return rows[torch.randint(len(rows), (4,))]
"""


def loader(name: str, expression: str, definitions: str = "", before_epoch: str = "") -> Part:
    setup = f"$loader = {expression}"
    return Part(
        name, definitions=definitions, setup=setup, before_epoch=before_epoch, data="$loader"
    )


SOURCES = (
    Part("shuffled loader", setup=SHUFFLED, data="$loader"),
    loader("augmentation", "DataLoader(Noisy($rows), 4, shuffle=True)", NOISY),
    loader("workers", "DataLoader(Noisy($rows), 4, shuffle=True, num_workers=1)", NOISY),
    loader("loader with a generator", _WITH_GENERATOR),
    Part("new loader and generator each epoch", data=_WITH_GENERATOR),
    Part(
        "new loader on one generator",
        setup="$shuffler = torch.Generator().manual_seed(42)",
        data="DataLoader($rows, 4, shuffle=True, generator=$shuffler)",
    ),
    loader(
        "generator seeded again each epoch",
        _WITH_GENERATOR,
        before_epoch="$loader.generator.manual_seed(42)",
    ),
    loader(
        "weighted sampler",
        "DataLoader($rows, 4, sampler=torch.utils.data.WeightedRandomSampler(range(1, 21), 20))",
    ),
    loader(
        "distributed sampler",
        "DataLoader($rows, 4, sampler=torch.utils.data.DistributedSampler($rows, 1, 0))",
        before_epoch="$loader.sampler.set_epoch(epoch)",
    ),
    loader("tracker's loader", "tracker.data.DataLoader(Noisy($rows), 4, shuffle=True)", NOISY),
    loader("loader in a wrapper", "OnDevice(DataLoader($rows, 4, shuffle=True))", _ON_DEVICE),
    loader("loader with a generator in a wrapper", f"OnDevice({_WITH_GENERATOR})", _ON_DEVICE),
    loader(
        "dataset with its own generator",
        "DataLoader(Jittered($rows), 4, shuffle=True)",
        """
        class Jittered(Dataset):
            def __init__(self, rows):
                self.rows, self.rng = rows, np.random.default_rng(0)

            def __len__(self):
                return len(self.rows)

            def __getitem__(self, index):
                return self.rows[index] + self.rng.random()
        """,
    ),
    Part(
        "progress bar",
        definitions="from tqdm import tqdm",
        setup=SHUFFLED,
        data="tqdm($loader, disable=True)",
    ),
    loader("tensor of batches", "$rows.reshape(5, 4, 4)"),
    loader("fixed list", "list($rows.split(4))"),
    loader(
        "list shuffled in place", "list($rows.split(4))", before_epoch="random.shuffle($loader)"
    ),
    Part(
        "new permutation each epoch",
        before_epoch="$order = torch.randperm(20)",
        data="range(0, 20, 4)",
        loop="for first in STEPS:",
        fetch="x = $rows[$order[first : first + 4]]",
    ),
    Part(
        "indices shuffled in place",
        setup="$order = np.arange(20)",
        before_epoch="np.random.shuffle($order)",
        data="range(0, 20, 4)",
        loop="for first in STEPS:",
        fetch="x = $rows[$order[first : first + 4]]",
    ),
    Part(
        "tensor permuted again and again",
        setup="$samples = $rows.clone()",
        before_epoch="$samples = $samples[torch.randperm(20)]",
        data="$samples.split(4)",
    ),
    Part(
        "generator function",
        definitions="""
        def minibatches(rows):
            for indices in torch.randperm(len(rows)).split(4):
                yield rows[indices]
        """,
        data="minibatches($rows)",
    ),
    Part("enumerate inside", setup=SHUFFLED, data="enumerate($loader)", loop="for i, x in STEPS:"),
    Part(
        "enumerate around, to print",
        setup=SHUFFLED,
        data="$loader",
        loop="for i, x in enumerate(STEPS):",
        fetch="if i % 2 == 0:\n    print('batch', i)",
    ),
    Part(
        "zip of loaders",
        setup=f"{SHUFFLED}\n$second = DataLoader($rows, 4, shuffle=True)",
        data="zip($loader, $second)",
        loop="for x, other in STEPS:",
        fetch="x = x + other / 2",
    ),
    Part(
        "preview of a batch",
        setup=f"{SHUFFLED}\n$preview = iter($loader)\nx = next($preview)",
        data="$loader",
    ),
    Part(
        "random batches",
        definitions=_GET_BATCH,
        data=COUNT,
        loop="for _ in STEPS:",
        fetch="x = get_batch($rows)",
    ),
    Part(
        "batch fetched ahead",
        definitions=_GET_BATCH,
        setup="$ahead = get_batch($rows)",
        data=COUNT,
        loop="for _ in STEPS:",
        fetch="x = $ahead",
        after_step="$ahead = get_batch($rows)",
    ),
    Part(
        "reader with a position",
        definitions="""
        class Reader:
            def __init__(self, rows):
                self.rows, self.position = rows, 0

            def next_batch(self):
                self.position = (self.position + 1) % 17
                return self.rows[self.position : self.position + 4]
        """,
        setup="$reader = Reader($rows)",
        data=COUNT,
        loop="for _ in STEPS:",
        fetch="x = $reader.next_batch()",
    ),
    Part(
        "rollout at the top of an epoch",
        before_epoch="""
        with torch.no_grad():
            $rollout = [state + $model(state).tanh() for state in torch.randn(5, 4, 4)]
        """,
        data="$rollout",
    ),
)
