"""Ways to update the model, to divide training into stages, to evaluate and to time."""

from benchmarks._scripts.part import Part

OPTIMIZERS = (
    Part("SGD", optimizer="torch.optim.SGD(PARAMETERS, 0.01, 0.9)"),
    Part("Adam", optimizer="torch.optim.Adam(PARAMETERS, 0.01)"),
    Part(
        "channels last with a fused optimizer",
        model_init="self.conv = nn.Conv2d(2, 4, 2).to(memory_format=torch.channels_last)",
        model_forward="x = self.conv(x.repeat(1, 2).view(-1, 2, 2, 2)).flatten(1)",
        optimizer="torch.optim.AdamW(PARAMETERS, 0.01, fused=True)",
    ),
)


def accumulating(condition: str) -> str:
    return (
        f"LOSS\nloss.backward()\nif {condition}:\n    $optimizer.step()\n    $optimizer.zero_grad()"
    )


#: ``LOSS`` stands for the lines that compute the loss.
UPDATES = (
    Part("plain update", update="$optimizer.zero_grad()\nLOSS\nloss.backward()\n$optimizer.step()"),
    Part("accumulation by run.batch", update=accumulating("run.batch % 2")),
    Part(
        "accumulation across an epoch's end",
        setup="$pending = 0",
        update="$pending += 1\n" + accumulating("$pending % 3 == 0"),
    ),
    Part(
        "accumulation by run.steps",
        claims="epochs batches",
        accumulate=2,
        update=accumulating("run.update_due"),
    ),
    Part(
        "mixed precision with clipping",
        setup="$scaler = torch.amp.GradScaler('cpu', init_scale=8.0, growth_interval=3)",
        update="""
        with torch.autocast("cpu", torch.bfloat16):
            LOSS
        $scaler.scale(loss).backward()
        $scaler.unscale_($optimizer)
        nn.utils.clip_grad_norm_($model.parameters(), 1.0)
        $scaler.step($optimizer)
        $scaler.update()
        $optimizer.zero_grad()
        """,
        attach="scaler",
    ),
    Part(
        "optimizer with a closure",
        claims="groups graph",
        optimizer="torch.optim.LBFGS(PARAMETERS, 0.01, max_iter=2, history_size=3)",
        update="""
        def closure():
            $optimizer.zero_grad()
            LOSS
            loss.backward()
            return loss

        loss = $optimizer.step(closure)
        """,
    ),
)

STEPS_ONLY = Part("no epochs", claims="epochs", stages=())
#: A part with ``before_stage`` has one loop over its stages. The others' are written out in turn.
STAGES = (
    Part("one stage"),
    Part(
        "file, score and setting between stages",
        stages=(2, 4),
        setup="$strength = 1.0",
        before_step="x = x * $strength",
        between_stages="""
        export($model, "first_stage.json")
        run.log(first_stage=evaluate($model, $rows))
        $strength *= 0.5
        """,
    ),
    Part(
        "second stage with a new optimizer",
        claims="groups parameters",
        stages=(2, 4),
        parameters="$model.head.parameters()",
        between_stages="$optimizer = OPTIMIZER\nrun.attach(optimizer=$optimizer)",
    ),
    Part(
        "second stage with another group",
        claims="groups parameters",
        stages=(2, 4),
        parameters="$model.head.parameters()",
        before_stage="""
        if last_epoch == 4:
            $optimizer.add_param_group({"params": $model.body.parameters()})
        """,
    ),
    Part(
        "folds",
        claims="groups parameters model",
        stages=(1, 2, 3, 4),
        never_attach="model optimizer",
        setup="$scores = []",
        before_stage="""
        $model = Net()
        $optimizer = OPTIMIZER
        run.attach(model=$model, optimizer=$optimizer)
        """,
        after_stage="""
        $scores.append(evaluate($model, $rows))
        run.log(fold_score=$scores[-1], mean_score=sum($scores) / len($scores))
        """,
    ),
    Part("break out of the epochs", epochs=100, end_of_epoch="if epoch == 4:\n    break"),
    Part(
        "break out of the first stage",
        stages=(2, 4),
        epochs=3,
        setup="$patience = 2",
        end_of_epoch="$patience -= 1\nif $patience == 0:\n    break",
        before_step="x = x + $patience / 10",
        between_stages="$patience = 5",
    ),
    Part(
        "break out of each pass",
        claims="batches",
        batches=4,
        end_of_body="if run.batch == 3:\n    break",
    ),
)


def _evaluation(name: str, setup: str, steps: str) -> Part:
    after_epoch = f"""
    $model.eval()
    with torch.no_grad():
        for batch in run.steps({steps}):
            run.log(loss=($model(batch) - 1).square().mean(), n=len(batch))
            interrupt(run, "evaluation")
    $model.train()
    """
    return Part(name, claims="mode", setup=setup, after_epoch=after_epoch)


EVALUATIONS = (
    Part("no evaluation"),
    _evaluation("evaluation pass", "$valid = DataLoader(-$rows[:8], 4)", "$valid, 'valid'"),
    _evaluation(
        "evaluation on a shuffled loader with a generator",
        "$valid = DataLoader(-$rows, 4, shuffle=True, generator=torch.Generator().manual_seed(42))",
        "$valid, 'valid', limit=2",
    ),
    _evaluation("evaluation on random batches", "", "torch.randn(2, 4, 4), 'valid'"),
)

TIMINGS = (
    Part("no timing"),
    Part(
        "timing of a step",
        before_step="began = time.perf_counter()",
        after_step="run.log(TIMING=time.perf_counter() - began)",
    ),
    Part(
        "clock carried from step to step",
        setup="$tick = time.time()",
        after_step="now = time.time()\nrun.log(TIMING=now - $tick)\n$tick = now",
    ),
    Part(
        "whole microseconds since the start",
        setup="$started = time.monotonic()",
        after_epoch="run.log(TIMING=int(1e6 * (time.monotonic() - $started)))",
    ),
)
