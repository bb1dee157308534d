"""A checked config, and building and running what it describes."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tracker
from tracker.errors import UsageError
from tracker.plugin import warn
from tracker.training._config._calls import Call, Places, blamed_on
from tracker.training._config._steps import regression

if TYPE_CHECKING:
    from torch import nn

    from tracker.training._config._data import Data
    from tracker.training._config._yaml import Node
    from tracker.training._recipe import Recipe
    from tracker.training.federated._settings import Federation

#: What a model's function is told about the data, if it has a parameter of that name.
SUPPLIED = ("input_shape", "classes", "num_classes")
#: What a client's folder of images takes from the top-level one, unless it has its own.
_INHERITED = ("size", "grayscale", "range", "classes")
_AUGMENT = "_tracker_augment"


@dataclass(frozen=True)
class Experiment:
    """What ``load`` gives. ``train`` does everything; the other methods are its steps."""

    #: The run's folder.
    dir: Path
    recipe: Recipe
    federated: Federation[dict[str, Any]] | None
    #: The function that ``federated.aggregate`` names.
    aggregate: Callable[..., Any] | None
    _data: Call | None
    _sources: Mapping[str, Call]
    _model: Call
    _augment: Call | None
    _plugins: dict[str, dict[str, Any]]
    _places: Places
    _tree: Node

    def train(self, say: Callable[[str], None] | None = None, **options: Any) -> None:
        """Trains in ``dir``, from where the run there left off.

        ``say`` is told what the data holds. The options are ``tracker.start``'s.
        """
        from tracker.training.federated._section import run_section

        data, clients, model = self._prepared()
        with self.start(data, clients, **options) as run:
            if say and run.rank == 0:
                say(_summary(data, clients))
            if hasattr(augment := getattr(model, _AUGMENT, None), "state_dict"):
                run.attach(augment=augment)  # where the summaries look for it
            common = (data.train, data.valid, self.recipe)
            if (section := self.federated) is None:
                tracker.training.fit(run, model, *common, test=data.test)
                return
            if clients:  # their sources are loaded already
                section = section.model_copy(update={"clients": clients})
            load, rule = attrgetter("train"), self.aggregate
            run_section(run, section, model, *common, load=load, aggregate=rule, test=data.test)

    def check(self, *, quiet: bool = False) -> str:
        """Builds the data and the model, for the errors that only they can show.

        Returns what the data holds, in a line. ``quiet`` leaves out the warnings.
        """
        data, clients, _ = self._prepared(quiet=quiet)
        return _summary(data, clients)

    def needed_from_data(self) -> list[str]:
        """The model's options that the config must give because it has no ``data`` section."""
        known = {} if self._data else self._model.parameters
        needed = [name for name in SUPPLIED if name in known and name not in self._model.options]
        return [name for name in needed if known[name].default is known[name].empty]

    def data(self, client: str | None = None, *, quiet: bool = False) -> Data:
        """The ``data`` section, whose datasets are all None without one, or a client's own data."""
        from tracker.training._config._data import Data
        from tracker.training._config._datasets import as_data
        from tracker.training._devices import seed_all

        if client is not None and client not in self._sources:
            raise UsageError(f"the config has no data for a client named {client!r}")
        if (call := self._data if client is None else self._sources[client]) is None:
            return Data(None)
        supplied: dict[str, Any] = {}
        if call.built_in:
            if "path" in call.options:
                supplied["path"] = path = self._places.path(call.options["path"])
                if not path.exists():
                    raise call.node.value["path"].error(
                        f"{path} is neither beside the config nor in the working folder; "
                        "correct the path"
                    )
            if client is not None and "valid" not in call.options:
                supplied["valid"] = 0.0  # a client trains on all that it has
            if self._data and call.name == self._data.name == "folder":
                shared = self._data.options.items()
                supplied |= {k: v for k, v in shared if k in _INHERITED and k not in call.options}
            if call.name == "npz" and self.recipe.step is regression:
                supplied["continuous"] = True
        seed_all(self.recipe.seed)  # so that a random split is the same on every rank and rerun
        made = call(**supplied)
        with blamed_on(call.node, call.name):
            data = as_data(made, call.name, may_be_empty=client is not None)
        if call.built_in and data.classes is None and self.recipe.step is None:
            raise call.node.error("these targets are not classes; set recipe.step to regression")
        by_name = call.built_in and "classes" in call.parameters and data.class_names
        if client is not None and by_name and not (call.options | supplied).get("classes"):
            raise call.node.error(
                "list the classes of all clients here, as classes: [a, b], so that each numbers "
                "them alike"
            )
        if not quiet and os.environ.get("LOCAL_RANK", "0") == "0":
            for warning in data.warnings:
                warn(warning)
        return data

    def model(self, data: Data) -> nn.Module:
        """The seeded model, with its augmentation. ``data`` gives its input's shape and classes."""
        from torch import nn

        from tracker.training._config._datasets import input_shape, output_count
        from tracker.training._devices import seed_all

        call, supplied = self._model, {}
        for name in SUPPLIED:
            if name in call.parameters and name not in call.options:
                with blamed_on(call.node, "reading an example"):
                    found = (input_shape if name == "input_shape" else output_count)(data)
                if found is not None:
                    supplied[name] = found
                elif call.parameters[name].default is call.parameters[name].empty:
                    raise call.node.error(f"the data does not show {name}; set model.{name}")
        seed_all(self.recipe.seed)
        model = call(**supplied)
        if not isinstance(model, nn.Module):
            raise call.node.error(f"{call.name} gave a {type(model).__name__}; return an nn.Module")
        if self._augment:
            if self._augment.built_in and len(shape := input_shape(data) or (1, 1, 1)) != 3:
                raise self._augment.node.error(
                    f"augment takes pictures, but an example has the shape {shape}; remove it"
                )
            # Past Module's own setattr: it is no part of the model's weights or blocks.
            vars(model)[_AUGMENT] = self._augment()
            model.register_forward_pre_hook(_augment_input)
        return model

    def start(
        self, data: Data, clients: Mapping[str, Data] | None = None, **options: Any
    ) -> tracker.Run:
        """Opens the run, with a config that ``load`` can read back from its config.yaml."""
        from tracker.training._config._datasets import identity

        config: dict[str, Any] = {}
        if self._places.used:
            config["root"] = os.path.relpath(self._places.root.resolve(), self.dir.resolve())
        calls = {"data": self._data, "model": self._model, "augment": self._augment}
        config |= {key: call.record() for key, call in calls.items() if call}
        config["recipe"] = self.recipe
        if self.federated:
            config["federated"] = dict(self.federated)
            if self._sources:  # as given, since their defaults are not those of `data`
                sources = {k: {"name": c.name, **c.options} for k, c in self._sources.items()}
                config["federated"]["clients"] = sources
        config["plugins"] = self._plugins
        config |= {
            key: getattr(data, key) for key in ("classes", "class_names") if getattr(data, key)
        }
        if found := _in_a_line(identity, data, clients or {}):
            config["data_found"] = found
        return tracker.start(self.dir, config=config, plugins=[self._plugins], **options)

    def _prepared(self, *, quiet: bool = False) -> tuple[Data, dict[str, Data], nn.Module]:
        from tracker.training._blocks import check_blocks
        from tracker.training._devices import choose_device

        data = self.data(quiet=quiet)
        clients = {name: self.data(name, quiet=quiet) for name in self._sources}
        sources = [each for each in (data, *clients.values()) if each.train is not None]
        for name, own in clients.items():
            if own.class_names != sources[0].class_names and own.class_names:
                raise self._sources[name].node.error(
                    f"these classes are not those of the other data ({sources[0].class_names}); "
                    "give all the same classes"
                )
        self._compare_shapes(data, clients)
        model = self.model(max(sources, key=lambda each: each.classes or 0))
        with self._blamed_on("freeze"):
            check_blocks(model, self.recipe.freeze, "freeze")
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        if ranks > 1 or self.recipe.device != "auto":  # else a launcher would take hold of a GPU
            with self._blamed_on("device"):
                choose_device(self.recipe, model, ranks)
        if transfer := self.recipe.transfer:
            with self._blamed_on("transfer"):
                check_blocks(model, transfer.blocks, "transfer.blocks")
                needed = not self.dir.exists() and os.environ.get("RANK", "0") == "0"
                if needed and not transfer.source.expanduser().exists():
                    raise UsageError(f"there is no {transfer.source}; name a run or a weights file")
        return data, clients, model

    def _compare_shapes(self, data: Data, clients: dict[str, Data]) -> None:
        from tracker.training._config._datasets import input_shape

        if not clients:
            return
        with blamed_on(self._tree, "reading an example"):
            first, expected = "data", input_shape(data)
        for name, own in clients.items():
            node = self._sources[name].node
            with blamed_on(node, "reading an example"):
                shape = input_shape(own)
            if expected is None:
                first, expected = name, shape
            elif shape not in (None, expected):
                raise node.error(
                    f"the examples of {name} have the shape {shape}, and those of {first} "
                    f"{expected}; make them alike (for images, the same size and grayscale)"
                )

    def _blamed_on(self, key: str) -> Any:
        recipe = self._tree.children().get("recipe", self._tree)
        return blamed_on(recipe.children().get(key, recipe), f"recipe.{key}")


def _summary(data: Data, clients: Mapping[str, Data]) -> str:
    from tracker.training._config._datasets import summary

    return _in_a_line(summary, data, clients)


def _in_a_line(describe: Callable[[Data], str], data: Data, clients: Mapping[str, Data]) -> str:
    parts = [describe(data), *(f"{name}: {describe(own)}" for name, own in clients.items())]
    return " | ".join(filter(None, parts))


def _augment_input(model: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """As a hook, it serves any step function and any loop, and leaves the weights' names alone."""
    if not model.training or not inputs:
        return inputs
    return (vars(model)[_AUGMENT](inputs[0]), *inputs[1:])
