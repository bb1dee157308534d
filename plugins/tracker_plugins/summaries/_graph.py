"""Describes a model's graph as text. A copy without storage is traced, so the model never runs."""

import copy
import itertools
import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn

_MAX_CHARACTERS = 2**18


def graph_text(model: nn.Module, example: Tensor | None) -> str:
    """Lists the modules, and then the operations in order if the forward pass can be traced."""
    text = repr(model)
    # Any model that branches on its data fails here, each in its own way.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        text += "\n\n" + _operations(fx.symbolic_trace(_meta_copy(model)), example)
    return text[:_MAX_CHARACTERS]


def _meta_copy(model: nn.Module) -> nn.Module:
    replacements: dict[int, Any] = {}
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        on_meta = torch.empty_like(tensor, device="meta")
        is_parameter = isinstance(tensor, nn.Parameter)
        replacements[id(tensor)] = nn.Parameter(on_meta, False) if is_parameter else on_meta
    for module in model.modules():  # the user's hooks must not fire for a made-up batch
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            replacements[id(hooks)] = type(hooks)()
    return copy.deepcopy(model, replacements).eval()


def _operations(traced: fx.GraphModule, example: Tensor | None) -> str:
    interpreter = fx.Interpreter(traced, garbage_collect_values=False)
    if example is not None:
        with suppress(Exception):  # the batch may not be what the model takes: then no shapes
            interpreter.run(torch.empty_like(example, device="meta"))
    rows = [("node", "operation", "inputs", "output", "parameters")]
    for node in traced.graph.nodes:
        operation, count = getattr(node.target, "__name__", node.target), 0
        if node.op == "call_module":
            module = traced.get_submodule(node.target)
            operation, count = type(module).__name__, sum(p.numel() for p in module.parameters())
        elif node.op == "placeholder":
            operation = "input"
        output = interpreter.env.get(node)
        shape = "x".join(map(str, output.shape)) if isinstance(output, Tensor) else ""
        inputs = ", ".join(each.name for each in node.all_input_nodes)
        rows.append((node.name, operation, inputs, shape, f"{count:,}" if count else ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
