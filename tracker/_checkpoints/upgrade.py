"""Bringing a checkpoint of format 1 or 2 up to date. Nothing else knows those formats."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tracker._checkpoints.contents import FORMAT, Contents, RankState


def upgraded(old: Any) -> Contents:
    contents: Contents = old
    if old["format"] == FORMAT:
        return contents
    ranks = [_rank_state(old, rank) for rank in range(len(old["ranks"]))]
    step, epoch, objects = old["step"], old["epoch"], old["objects"]
    return Contents(format=FORMAT, step=step, epoch=epoch, objects=objects, ranks=ranks)


def _rank_state(old: Any, rank: int) -> RankState:
    loop, objects = old["ranks"][rank], dict(old["objects"])
    for name, buffers in old["buffers"][rank].items() if old.get("buffers") else ():
        objects[name] = objects[name].copy()
        objects[name].update(buffers)
    table: list[Any] = []
    changes = [*_optimizer_changes(loop, table), *_module_changes(loop, table)]
    gradients = list(
        _gradients(objects, loop.get("stages", {}), loop["gradients"] | old.get("gradients", {}))
    )
    rates = [
        (name, index, built, by_hand)
        for name, groups in loop.get("rates", {}).items()
        for index, (built, by_hand) in enumerate(groups)
    ]
    first = [((name, name, "param_groups", index, "lr"), built) for name, index, built, _ in rates]
    stages = loop.get("stages", {})
    replaced = [name for name, each in stages.items() if each["generation"] > 1 or each["groups"]]
    return {
        "objects": objects,
        "loop": loop | {"open_pass": loop["pass"], "pass_numbers": loop.get("pass_numbers", {})},
        "counter": loop["counting"],
        "attached": {"places": dict.fromkeys(replaced, (sys.maxsize, 0)), "layouts": {}},
        "variables": {
            "changes": [*changes, ("seeded", (), loop["generators"])],
            "table": table,
            "gradients": gradients,
        },
        "settings": {
            "first": [((0, 0), first)],
            "by_hand": [((name, i, "lr"), rate) for name, i, _, rate in rates if rate is not None],
        },
        "plugins": old["plugins"],
        "names": old["repeats"],
    }


def _module(name: str, dotted: str) -> tuple[str, ...]:
    levels = filter(None, dotted.split("."))
    return ("attached", name, *(key for level in levels for key in ("_modules", level)))


def _parameter(name: str, dotted: str) -> tuple[str, ...]:
    module, _, last = dotted.rpartition(".")
    return (*_module(name, module), "_parameters", last)


def _add(table: list[Any], cls: str, **entry: Any) -> list[Any]:
    table.append({"class": tuple(cls.split(".")), "fixed": False, **entry})
    return ["entry", len(table) - 1]


def _node(value: Any, table: list[Any]) -> Any:
    if isinstance(value, Tensor):
        return _add(table, "torch.Tensor", array=value, device="cpu", learns=False)
    if isinstance(value, list):
        return _add(table, "builtins.list", mapping=False, items=[_node(v, table) for v in value])
    return value


def _module_changes(loop: Any, table: list[Any]) -> Iterator[Any]:
    for name, settings in loop.get("settings", {}).items():
        for (dotted, key), value in settings.items():
            holder = _parameter if key == "requires_grad" else _module
            yield "set", (*holder(name, dotted), key), _node(value, table)


def _optimizer_changes(loop: Any, table: list[Any]) -> Iterator[Any]:
    for name, stage in loop.get("stages", {}).items():
        if stage["groups"]:
            known = [[["known", _parameter(*each)] for each in group] for group in stage["groups"]]
            lists = [_add(table, "builtins.list", mapping=False, items=each) for each in known]
            groups = [
                _add(table, "builtins.dict", mapping=True, items=["params", v]) for v in lists
            ]
            node = _add(table, "builtins.list", mapping=False, items=groups)
            yield "set", ("attached", name, "param_groups"), node
            yield "class", ("attached", name), stage["kind"]


def _gradients(objects: Any, stages: Any, by_optimizer: Any) -> Iterator[Any]:
    for name, gradients in by_optimizer.items():
        for index, group in enumerate(objects[name]["param_groups"]):
            for place, number in enumerate(group["params"]):
                if gradients[number] is not None:
                    path = ("attached", name, "param_groups", index, "params", place)
                    named = stages.get(name, {}).get("groups")
                    yield _parameter(*named[index][place]) if named else path, gradients[number]
