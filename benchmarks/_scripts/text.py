"""Writes a script's parts out as source text, in one of the ways that people lay a script out."""

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from textwrap import dedent, indent

from benchmarks._scripts.part import Part

_HEAD = '''
import copy, itertools, json, math, os, random, signal, threading, time
from collections import defaultdict, deque, namedtuple

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset

import tracker


def interrupt(run, place):
    """Stops the script once, where the environment says: STOP="SIGKILL step 7"."""
    how, _, where = os.environ.get("STOP", "").partition(" ")
    if where == f"{place} {run.step}":
        del os.environ["STOP"]
        while any(each.name == "tracker-save" for each in threading.enumerate()):
            time.sleep(0.001)
        if how == "exception":
            raise InterruptedError
        os.kill(os.getpid(), signal.Signals[how])


def export(model, path):
    with open(path, "w") as file:
        json.dump({name: value.tolist() for name, value in model.state_dict().items()}, file)


def evaluate(model, rows):
    with torch.no_grad():
        return (model.head(model.body(rows)) - 1).square().mean().item()
'''
_MODEL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)
        self.dropout, self.norm = nn.Dropout(0.2), nn.BatchNorm1d(4)
        INIT

    def forward(self, x):
        FORWARD
        return self.head(self.norm(self.dropout(self.body(x))))
"""


def _join(*pieces: str, gap: str = "\n") -> str:
    return gap.join(dedent(piece).strip("\n") for piece in pieces if piece.strip())


def _block(header: str, *body: str) -> str:
    return f"{header}\n{indent(_join(*body), '    ')}" if _join(*body) else ""


def _fill(template: str, word: str, lines: str) -> str:
    """Puts the lines in place of the line that holds only this word, at its depth."""
    return re.sub(
        rf"^( *){word}\n", lambda m: lines and indent(lines, m[1]) + "\n", template, flags=re.M
    )


def _variables(code: str) -> set[str]:
    return set(re.findall(r"\$(\w+)", code))


def _assigned(code: str) -> set[str]:
    nodes = ast.walk(ast.parse(code.replace("$", "")))
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return stored & _variables(code)


def _declare(keyword: str, code: str) -> str:
    return f"{keyword} {', '.join(sorted(names))}" if (names := _assigned(code)) else ""


@dataclass(frozen=True)
class Draft:
    """The sections of a script, which a layout puts into functions or methods."""

    parts: Sequence[Part]
    attached: Sequence[str]
    stages: Part
    save_every: int | None

    def lines(self, place: str) -> str:
        return _join(*(getattr(part, place) for part in self.parts))

    def first(self, field: str, default: str = "") -> str:
        return next(filter(None, (getattr(part, field) for part in self.parts)), default)

    def optimizer(self, parameters: str = "") -> str:
        return self.first("optimizer").replace("PARAMETERS", parameters or "$model.parameters()")

    @property
    def setup(self) -> str:
        seeds = "random.seed(0)\nnp.random.seed(0)\ntorch.manual_seed(0)"
        return _join(
            seeds if all(part.seeded for part in self.parts) else "",
            "$rows = torch.randn(20, 4, generator=torch.Generator().manual_seed(1))",
            "$model = Net()",
            self.lines("setup"),
            f"$optimizer = {self.optimizer(self.first('parameters'))}",
            self.lines("after_optimizer"),
        )

    @property
    def step(self) -> str:
        loss = _join("output = $model(x)\nloss = (output - 1).square().mean()", self.lines("loss"))
        update = _fill(self.lines("update") + "\n", "LOSS", loss)
        return _join(
            self.lines("before_step"), update, "run.log(loss=loss)", self.lines("after_step")
        )

    @property
    def step_arguments(self) -> str:
        return "run, i, x" if "for i," in self.first("loop") else "run, x"

    @property
    def _after_epoch(self) -> str:
        return _join(self.lines("after_epoch"), 'interrupt(run, "epoch")')

    def one_pass(self, step: str) -> str:
        """With no epochs, the one pass does at every fifth step what others do at each epoch."""
        loop = self.first("loop", "for x in STEPS:")
        body = _join(self.lines("fetch"), step, 'interrupt(run, "step")', self.lines("end_of_body"))
        if not self.stages.stages:
            return _block(
                loop.replace("STEPS", "run.steps(range(20))"),
                "epoch = (run.step + 4) // 5",
                _block("if run.step % 5 == 1:", self.lines("before_epoch")),
                body,
                _block("if run.step % 5 == 0:", self._after_epoch),
            )
        size = max(part.accumulate for part in self.parts)
        steps = f"run.steps({self.first('data')}{f', accumulate={size}' if size > 1 else ''})"
        return _join(self.lines("before_epoch"), _block(loop.replace("STEPS", steps), body))

    def training(self, one_pass: str) -> str:
        options = {"last_every_steps": self.save_every}
        plugin = {"checkpoint": options} if self.save_every else "checkpoint"
        attached = ", ".join(f"{name}=${name}" for name in self.attached)
        return _block(
            f'with tracker.start("run", plugins=[{plugin!r}]) as run:',
            attached and f"run.attach({attached})",
            self.lines("after_attach"),
            self._loops(one_pass).replace("OPTIMIZER", self.optimizer()),
            'export($model, "final.json")',
        )

    def _loops(self, one_pass: str) -> str:
        def epochs(last: object) -> str:
            header = f"for epoch in run.epochs({last}):"
            return _block(header, one_pass, self._after_epoch, self.lines("end_of_epoch"))

        stages, between = self.stages, 'interrupt(run, "stage")'
        if not stages.stages:
            return one_pass
        if stages.before_stage:
            body = stages.before_stage, epochs("last_epoch"), stages.after_stage, between
            return _block(f"for last_epoch in {stages.stages}:", *body)
        first, *rest = stages.stages
        later = (_join(stages.between_stages, between, epochs(last)) for last in rest)
        return _join(epochs(stages.epochs or first), *later)


def _module(draft: Draft) -> str:
    return _join(draft.setup, draft.training(draft.one_pass(draft.step)))


def _main(*body: str) -> str:
    return _join(_block("def main():", *body), "main()", gap="\n\n\n")


def _function(draft: Draft) -> str:
    return _main(_module(draft))


def _with_step_function(draft: Draft, keyword: str) -> str:
    call = f"train_step({draft.step_arguments})"
    function = _block(f"def {call}:", _declare(keyword, draft.step), draft.step)
    return _join(draft.setup, function, draft.training(draft.one_pass(call)), gap="\n\n")


def _helper(draft: Draft) -> str:
    body = draft.one_pass(draft.step)
    given = _variables(body) & _assigned(_join(draft.setup, draft.lines("after_attach")))
    arguments = ["run", *(["epoch"] if draft.stages.stages else []), *sorted(given)]
    call = f"train({', '.join(arguments)})"
    results = ", ".join(sorted(_assigned(body)))
    function = _block(f"def {call}:", body, results and f"return {results}")
    main = _main(draft.setup, draft.training(f"{results} = {call}" if results else call))
    return _join(function, main, gap="\n\n\n")


def _trainer(draft: Draft) -> str:
    arguments = draft.step_arguments
    methods = (
        _block("def __init__(self):", draft.setup),
        _block(f"def train_step(self, {arguments}):", draft.step),
        _block("def fit(self):", draft.training(draft.one_pass(f"self.train_step({arguments})"))),
    )
    trainer = _block("class Trainer:", _join(*methods, gap="\n\n")).replace("$", "self.")
    return _join(trainer, "Trainer().fit()", gap="\n\n\n")


LAYOUTS: dict[str, Callable[[Draft], str]] = {
    "in a function": _function,
    "at module level": _module,
    "in a function with globals": lambda draft: _with_step_function(draft, "global"),
    "in a closure": lambda draft: _main(_with_step_function(draft, "nonlocal")),
    "in a helper function": _helper,
    "on a trainer object": _trainer,
}


def write(draft: Draft, layout: str) -> str:
    model = _fill(_MODEL, "INIT", draft.lines("model_init"))
    model = _fill(model, "FORWARD", draft.lines("model_forward"))
    definitions = (part.definitions for part in draft.parts)
    code = LAYOUTS[layout](draft).replace("$", "")
    return _join(_HEAD, *definitions, model, code, gap="\n\n\n") + "\n"
