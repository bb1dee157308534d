"""State that a loop carries. All of it reaches the weights, so losing any of it shows."""

from benchmarks._scripts.part import Part


def _generator(name: str, make: str, draw: str) -> Part:
    return Part(
        name,
        claims="rng",
        setup=f"$rng = {make}",
        before_step=f"x = x + {draw} / 10",
        may_attach="rng",
    )


def _shaped_by_first_batch(name: str, placeholder: str) -> Part:
    return Part(
        name,
        claims="center",
        model_init=f"self.register_buffer('center', {placeholder})",
        model_forward="""
        if self.center is None or self.center.numel() == 0:
            self.center = x.detach().mean(0)
        x = x - self.center
        """,
    )


def _running_level(name: str, model_init: str) -> Part:
    forward = """
    if self.training:
        self.level = 0.9 * self.level + 0.1 * x.detach().mean(0)
    x = x - self.level
    """
    return Part(name, claims="level", model_init=model_init, model_forward=forward)


VARIABLES = (
    Part(
        "decaying float",
        setup="$WEIGHT = 1.0",
        loss="loss = loss + $WEIGHT * output.square().mean()",
        after_step="$WEIGHT *= 0.9\nrun.log(WEIGHT=$WEIGHT)",
    ),
    Part(
        "counter",
        setup="$COUNTER = 0",
        before_step="$COUNTER += 1\nx = x + 1 / $COUNTER",
    ),
    Part(
        "copy of the step",
        setup="$step = 0",
        before_step="$step = run.step\nx = x * min(1, $step / 10)",
    ),
    Part(
        "flag",
        setup="$warm = False",
        before_step="x = x if $warm else x / 2",
        after_step="if run.step == 3:\n    $warm = True",
    ),
    Part(
        "best score so far",
        setup="$best, $bad = float('inf'), 0",
        loss="loss = loss * (1 + $bad / 10 + min($best, 1))",
        after_epoch="""
        score = evaluate($model, $rows)
        if score < $best:
            $best, $bad = score, 0
        else:
            $bad += 1
        run.log(best=$best)
        """,
    ),
    Part(
        "running sum of an epoch",
        setup="$baseline = 0.0",
        before_epoch="$total = 0.0",
        before_step="x = x + $baseline / 10",
        after_step="$total += loss.item()",
        after_epoch="$baseline = math.tanh($total / 20)\nrun.log(total=$total)",
    ),
    Part(
        "list of losses",
        setup="$history = []",
        loss="loss = loss / (1 + sum($history) / (1 + len($history)))",
        after_step="$history.append(loss.item())",
        may_attach="history",
    ),
    Part(
        "recurrent state, zeroed each epoch",
        claims="hidden graph",
        model_init="self.cell = nn.GRUCell(4, 4)",
        before_epoch="$hidden = torch.zeros(4, 4)",
        before_step="$hidden = $model.cell(x, $hidden.detach())\nx = x + $hidden",
    ),
    Part(
        "recurrent state that begins as None",
        claims="hidden",
        setup="$hidden = None",
        before_step="""
        $hidden = x.detach() if $hidden is None else torch.tanh(x.detach() + $hidden)
        x = x + $hidden
        """,
    ),
    Part(
        "replay deque",
        setup="$memory = deque(maxlen=8)",
        before_step="$memory.append((x.detach(), 1.0))\nx = x + random.choice($memory)[0] / 2",
        may_attach="memory",
    ),
    Part(
        "replay buffer of a class",
        definitions="""
        Transition = namedtuple("Transition", "state reward")


        class Replay:
            def __init__(self):
                self.items, self.position = [], 0

            def push(self, *values):
                if len(self.items) < 6:
                    self.items.append(None)
                self.items[self.position] = Transition(*values)
                self.position = (self.position + 1) % 6
        """,
        setup="$replay = Replay()",
        before_step="$replay.push(x.detach(), 1.0)\nx = x + random.choice($replay.items).state / 2",
        may_attach="replay",
    ),
    Part(
        "dict of statistics",
        setup="$stats = defaultdict(float)",
        before_step="""
        $stats["count"] += 1
        $stats["mean"] += (x.mean().item() - $stats["mean"]) / $stats["count"]
        x = x - $stats["mean"]
        """,
        may_attach="stats",
    ),
    Part(
        "array and a view of it",
        setup="$moments = np.zeros((2, 4), np.float32)\n$mean = $moments[0]",
        before_step="""
        $moments[0] += (x.detach().numpy().mean(0) - $moments[0]) / 4
        x = x - torch.tensor($mean)
        """,
        may_attach="moments",
    ),
    Part(
        "queue of features",
        setup="$queue, $pointer = torch.zeros(12, 4), 0",
        before_step="""
        $queue[$pointer : $pointer + 4] = x.detach()
        $pointer = ($pointer + 4) % 12
        x = x + $queue.mean(0)
        """,
        may_attach="queue",
    ),
    _generator("NumPy generator", "np.random.default_rng(3)", "$rng.normal()"),
    _generator("NumPy RandomState", "np.random.RandomState(3)", "$rng.randn()"),
    _generator("Python generator", "random.Random(3)", "$rng.gauss(0, 1)"),
    _generator(
        "torch generator", "torch.Generator().manual_seed(3)", "torch.randn(4, generator=$rng)"
    ),
    Part(
        "noise seeded each step",
        setup="$noise = torch.Generator()",
        before_step="$noise.manual_seed(run.step)\nx = x + torch.randn(4, generator=$noise) / 10",
    ),
    Part(
        "parameter that only the optimizer holds",
        claims="parameters",
        setup="$temperature = nn.Parameter(torch.tensor(1.0))",
        parameters="[*$model.parameters(), $temperature]",
        loss="loss = loss + (output * $temperature).square().mean()",
    ),
    _running_level("module's tensor outside its state dict", "self.level = torch.zeros(4)"),
    _running_level(
        "buffer that is not persistent",
        "self.register_buffer('level', torch.zeros(4), persistent=False)",
    ),
    _shaped_by_first_batch("empty buffer shaped by the first batch", "torch.empty(0)"),
    _shaped_by_first_batch("None buffer shaped by the first batch", "None"),
)


def _scheduler(name: str, make: str, after_step: str = "", after_epoch: str = "") -> Part:
    return Part(
        name,
        claims="rate groups",
        after_optimizer=f"$scheduler = lr_scheduler.{make}",
        after_step=after_step,
        after_epoch=after_epoch,
        may_attach="scheduler",
    )


def _at_epoch_two(line: str) -> str:
    return f"if epoch == 2:\n    {line}"


_STEP = "$scheduler.step()"

OBJECTS = (
    _scheduler("scheduler each epoch", "StepLR($optimizer, 2, 0.5)", after_epoch=_STEP),
    _scheduler("one cycle each step", "OneCycleLR($optimizer, 0.03, 21)", _STEP),
    _scheduler(
        "warm-up then cosine",
        "SequentialLR($optimizer, [lr_scheduler.LinearLR($optimizer, total_iters=7), "
        "lr_scheduler.CosineAnnealingLR($optimizer, 13)], [7])",
        _STEP,
    ),
    _scheduler(
        "plateau scheduler",
        "ReduceLROnPlateau($optimizer, 'max', patience=0)",
        after_epoch="$scheduler.step(evaluate($model, $rows))",
    ),
    Part(
        "plateau scheduler on the pass's mean",
        claims="rate groups epochs",
        after_optimizer="$scheduler = lr_scheduler.ReduceLROnPlateau($optimizer, 'max', patience=0)",
        after_epoch="$scheduler.step(run.last_pass.means['loss'])",
        attach="scheduler",
    ),
    Part(
        "scheduler not attached",
        claims="rate groups",
        after_optimizer="$scheduler = lr_scheduler.CosineAnnealingLR($optimizer, 5)",
        after_epoch=_STEP,
    ),
    Part("rate set by hand", claims="rate", before_epoch="$optimizer.param_groups[0]['lr'] *= 0.7"),
    Part("optimizer not attached", claims="parameters", never_attach="optimizer"),
    Part(
        "averaged weights",
        claims="model center",
        setup="$average = torch.optim.swa_utils.AveragedModel($model).eval()",
        loss="loss = loss + (output - $average(x).detach()).square().mean()",
        after_step="$average.update_parameters($model)",
        attach="average",
    ),
    Part(
        "moving average in a copy",
        claims="model",
        setup="$ema = copy.deepcopy($model).requires_grad_(False).eval()",
        loss="loss = loss + (output - $ema(x)).square().mean()",
        after_step="""
        for own, new in zip($ema.parameters(), $model.parameters()):
            own.data.lerp_(new.data, 0.1)
        """,
        may_attach="ema",
    ),
    Part(
        "frozen teacher",
        claims="seed",
        setup="$teacher = nn.Linear(4, 4).requires_grad_(False).eval()",
        before_step="x = $teacher(x)",
    ),
    Part(
        "second network and optimizer",
        setup="$maker = nn.Linear(4, 4)\n$maker_optimizer = torch.optim.Adam($maker.parameters())",
        before_step="""
        $maker_optimizer.zero_grad()
        fake = $maker(torch.randn(4, 4))
        (fake - x.detach()).square().mean().backward()
        $maker_optimizer.step()
        x = x + fake.detach() / 2
        """,
        attach="maker maker_optimizer",
    ),
    Part(
        "torchmetrics",
        definitions="import torchmetrics",
        setup="$peak, $lows = torchmetrics.MeanMetric(), torchmetrics.CatMetric()",
        after_step="$peak.update(x.detach().max())\n$lows.update(x.detach().min())",
        after_epoch="run.log(peak=$peak.compute(), lows=$lows.compute().sum())\n$peak.reset()",
        attach="peak lows",
    ),
    Part(
        "layer unfrozen at an epoch",
        claims="model",
        setup="$model.body.requires_grad_(False)",
        before_epoch=_at_epoch_two("$model.body.requires_grad_(True)"),
    ),
    Part(
        "batch norm frozen at an epoch",
        claims="mode",
        before_epoch=_at_epoch_two("$model.norm.eval()"),
    ),
    Part("dropout changed at an epoch", before_epoch=_at_epoch_two("$model.dropout.p = 0.5")),
    Part(
        "parameter group added at an epoch",
        claims="groups parameters",
        parameters="$model.head.parameters()",
        before_epoch=_at_epoch_two(
            "$optimizer.add_param_group({'params': $model.body.parameters(), 'lr': 0.02})"
        ),
    ),
    Part(
        "optimizer replaced at an epoch",
        claims="groups parameters epochs",
        parameters="$model.head.parameters()",
        before_epoch="""
        if epoch == 2:
            $optimizer = torch.optim.SGD($model.parameters(), 0.01, 0.9)
            run.attach(optimizer=$optimizer)
        """,
    ),
    Part("no seed", claims="seed", seeded=False),
)
