"""Describes a model's graph. A copy without storage is traced, so the model never runs."""

import copy
import itertools
import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn

from tracker.events import GraphNode

_MAX_CHARACTERS = 2**18
_MAX_NODES = 20_000


def describe_graph(
    name: str, model: nn.Module, example: Tensor | None
) -> tuple[str, list[GraphNode]]:
    """Returns the modules and, if the forward pass can be traced, its operations, in two forms."""
    text = repr(model)
    nodes = [
        GraphNode(name=_scoped(name, path), operation=type(module).__name__)
        for path, module in model.named_modules()
        if not any(True for _ in module.children())
    ]
    # Any model that branches on its data fails here, each in its own way.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        table, nodes = _operations(name, fx.symbolic_trace(_meta_copy(model)), example)
        text += "\n\n" + table
    return text[:_MAX_CHARACTERS], nodes[:_MAX_NODES]


def _scoped(*parts: str) -> str:
    return "/".join(filter(None, parts)).replace(".", "/")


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


def _operations(
    name: str, traced: fx.GraphModule, example: Tensor | None
) -> tuple[str, list[GraphNode]]:
    interpreter = fx.Interpreter(traced, garbage_collect_values=False)
    if example is not None:
        with suppress(Exception):  # the batch may not be what the model takes: then no shapes
            interpreter.run(torch.empty_like(example, device="meta"))
    rows = [("node", "operation", "inputs", "output", "parameters")]
    nodes: dict[fx.Node, GraphNode] = {}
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
        scope = next(reversed(node.meta.get("nn_module_stack") or []), "")
        nodes[node] = GraphNode(
            name=_scoped(name, scope.partition("@")[0], node.name),
            operation=str(operation),
            inputs=[nodes[each].name for each in node.all_input_nodes],
            shape=list(output.shape) if isinstance(output, Tensor) else None,
        )
        rows.append((node.name, operation, inputs, shape, f"{count:,}" if count else ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return table, list(nodes.values())
