"""Builds and runs what a checked config describes."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import tracker
from tracker._shared.urls import location_of, url_of
from tracker.errors import ResumeError, UsageError
from tracker.plugin import warn
from tracker.training._blocks import check_blocks
from tracker.training._config._augment import add_augmentation, augmentation_of
from tracker.training._config._calls import Call, SearchPath, reported_at
from tracker.training._config._datasets import (
    Data,
    as_data,
    digest_of,
    identity,
    input_shape,
    output_count,
    own_class_names,
    summary,
)
from tracker.training._config._guards import (
    check_freeze,
    has_begun,
    refuse_other_classes,
    try_a_batch,
    warn_if_diverged,
)
from tracker.training._config._steps import regression
from tracker.training._config._upgrade import seed_of_earlier_split
from tracker.training._config._yaml import Node
from tracker.training._data import check_dataset
from tracker.training._devices import choose_device, seed_all
from tracker.training._fit import fit
from tracker.training._recipe import Recipe
from tracker.training._transfer import load_what_fits, source_of
from tracker.training._unused import warn_of_unused
from tracker.training.federated._federate import in_process
from tracker.training.federated._rules import Rule
from tracker.training.federated._settings import Federation
from tracker.training.federated._splits import split_for_clients

#: These are worked out from the data, and passed to a model's function if it takes them.
SUPPLIED = ("input_shape", "classes", "num_classes")
#: What a client's folder of images takes from the top-level one, unless it has its own.
_INHERITED = ("size", "grayscale", "range", "classes")


@dataclass(frozen=True)
class Experiment:
    """Holds a checked config. ``train`` does everything, and the other methods are its steps."""

    #: The run's folder. For a URL it is the local one, which ``tracker.start`` takes for the URL.
    dir: Path
    recipe: Recipe
    federated: Federation | None
    #: The function that ``federated.aggregate`` names.
    aggregate: Rule | None
    _data: Call | None
    _sources: Mapping[str, Call]
    _model: Call
    _augment: Call | None
    _plugins: dict[str, dict[str, Any]]
    _search_path: SearchPath
    _tree: Node

    def train(self, say: Callable[[str], None] | None = None, **options: Any) -> None:
        """Trains in ``dir``, from where the run there left off.

        ``say`` is given a line that describes the data. The options go to ``start``.
        """
        data, clients, model = self._prepared()
        datasets = self._client_datasets(data, clients)
        with self.start(data, clients, **options) as run:
            if say and run.rank == 0:
                say(_one_line(summary, data, clients))
            if hasattr(augment := augmentation_of(model), "state_dict"):
                run.attach(augment=augment)  # where the summaries look for it
            recipe, valid, test, rule = self.recipe, data.valid, data.test, self.aggregate
            if (section := self.federated) is None:
                fit(run, model, data.train, valid, recipe, test=test)
            else:
                in_process(run, model, datasets, valid, recipe, section, test=test, rule=rule)
        if run.rank == 0:
            warn_if_diverged(self.dir)

    def check(self, *, quiet: bool = False) -> str:
        """Builds the data and the model, for the errors that only they can show.

        Returns what the data holds, in a line. ``quiet`` is for a launcher, whose ranks will give
        the warnings and need the devices: it tries no batch.
        """
        data, clients, model = self._prepared(quiet=quiet)
        datasets = self._client_datasets(data, clients)
        if not quiet:
            warn_of_unused(self.recipe)
            if (transfer := self.recipe.transfer) and not has_begun(self.dir):
                with self._reported_at("recipe", "transfer"):
                    load_what_fits(model, transfer)
            train = max(datasets.values(), key=len, default=data.train)
            with reported_at(self._tree.children().get("recipe", self._tree), "the first batch"):
                try_a_batch(model, train, data, self.recipe)
        return _one_line(summary, data, clients)

    def needed_from_data(self) -> list[str]:
        """Names the model's options that the config must give because it has no ``data``."""
        known = {} if self._data else self._model.parameters
        needed = [name for name in SUPPLIED if name in known and name not in self._model.options]
        return [name for name in needed if known[name].default is known[name].empty]

    def data(self, client: str | None = None, *, quiet: bool = False) -> Data:
        """Builds a client's data, or the ``data`` section. Without that, all datasets are None."""
        if (call := self._data if client is None else self._sources[client]) is None:
            return Data(None)
        supplied: dict[str, Any] = {}
        if call.built_in:
            if "path" in call.options:
                supplied["path"] = path = self._search_path.path(call.options["path"])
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
        earlier_seed = None if call.built_in else seed_of_earlier_split(self.dir)
        # A random split must be the same on every rank and for any seed.
        seed_all(earlier_seed or 0)
        made = call(**supplied)
        with reported_at(call.node, call.name):
            data = as_data(made, call.name, may_be_empty=client is not None)
            for dataset in data[:3] if self.federated else ():
                if isinstance(dataset, DataLoader | IterableDataset):
                    check_dataset("the data of a federated run", dataset)
        if not call.built_in and earlier_seed is None:
            data = data._replace(contents=digest_of(data))
        if client is None and not call.built_in:
            data = data._replace(class_names=own_class_names(data.train))
        if call.built_in and data.classes is None and self.recipe.step is None:
            raise call.node.error("these targets are not classes; set recipe.step to regression")
        by_name = call.built_in and "classes" in call.parameters and data.class_names
        if client is not None and by_name and not (call.options | supplied).get("classes"):
            raise call.node.error(
                "list the classes of all clients here, as classes: [a, b], so that each numbers "
                "them the same way"
            )
        if not quiet and os.environ.get("LOCAL_RANK", "0") == "0":
            for warning in data.warnings:
                warn(warning)
        return data

    def model_inputs(self, *data: Data) -> dict[str, Any]:
        """Works out from the data what the model's function takes and the config does not give."""
        call, supplied = self._model, {}
        for name in SUPPLIED:
            if name in call.parameters and name not in call.options:
                with reported_at(call.node, "reading an example"):
                    found = _shape(data) if name == "input_shape" else _outputs(data)
                if found is not None:
                    supplied[name] = found
                elif call.parameters[name].default is call.parameters[name].empty:
                    raise call.node.error(f"the data does not show {name}; set model.{name}")
        return supplied

    def bare_model(self, inputs: Mapping[str, Any]) -> nn.Module:
        model = self._model(**inputs)
        if not isinstance(model, nn.Module):
            kind = type(model).__name__
            raise self._model.node.error(f"{self._model.name} gave a {kind}; return an nn.Module")
        return model

    def model(self, *data: Data) -> nn.Module:
        """Builds the seeded model and its augmentation, with an output for each class in ``data``."""
        call, supplied = self._model, self.model_inputs(*data)
        if call.built_in and self.recipe.step is None and "classes" in call.options:
            needed = max((each.classes or 0 for each in data), default=0)
            if max(2, call.options["classes"]) < needed:  # one logit does for two
                raise call.node.value["classes"].error(
                    f"model.classes is {call.options['classes']} and the data has {needed}; "
                    "leave it out"
                )
        seed_all(self.recipe.seed)
        model = self.bare_model(supplied)
        if self._augment:
            if self._augment.built_in and len(shape := _shape(data) or (1, 1, 1)) != 3:
                raise self._augment.node.error(
                    f"augment takes pictures, but an example has the shape {shape}; remove it"
                )
            add_augmentation(model, self._augment())
        return model

    def start(
        self,
        data: Data,
        clients: Mapping[str, Data] | None = None,
        check_config: Callable[[dict[str, Any]], None] | None = None,
        **options: Any,
    ) -> tracker.Run:
        """Opens the run, with a config that ``load`` can read back from its config.yaml.

        ``check_config`` sees that config first, and may refuse it. The options are ``tracker.start``'s.
        """
        config: dict[str, Any] = {}
        if self._search_path.used:
            root = self._search_path.root.resolve()
            # The cache is in another place on each machine, so no path may be relative to it.
            at_url = url_of(self.dir)
            config["root"] = str(root) if at_url else os.path.relpath(root, self.dir.resolve())
        calls = {"data": self._data, "model": self._model, "augment": self._augment}
        config |= {key: call.record() for key, call in calls.items() if call}
        config["recipe"] = self.recipe
        if self.federated:
            config["federated"] = dict(self.federated)
            if self._sources:  # as given, since their defaults are not those of `data`
                sources = {k: {"name": c.name, **c.options} for k, c in self._sources.items()}
                config["federated"]["clients"] = sources
        config["plugins"] = self._plugins
        if data.classes:
            config["classes"] = data.classes
        for each in (data, *(clients or {}).values()):
            if each.class_names:
                config.setdefault("class_names", each.class_names)
        if found := _one_line(identity, data, clients or {}):
            config["data_found"] = found
        if options.get("resume") is not False:
            refuse_other_classes(location_of(self.dir), config)
        if check_config:
            check_config(config)
        run = tracker.start(self.dir, config=config, plugins=[self._plugins], **options)
        if loaded := [each for each in (data, *(clients or {}).values()) if each.train is not None]:
            # With these, `load_model` needs no data. They are no setting, so a resume ignores them.
            with suppress(ResumeError):
                run.update_config({"model_inputs": self.model_inputs(*loaded)})
        if data.standardization:
            run.attach(standardize=data.standardization)
        return run

    def _prepared(self, *, quiet: bool = False) -> tuple[Data, dict[str, Data], nn.Module]:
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
        model = self.model(*sources)
        with self._reported_at("recipe", "freeze"):
            check_freeze(model, self.recipe)
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        if ranks > 1 or self.recipe.device != "auto":  # else a launcher would take hold of a GPU
            with self._reported_at("recipe", "device"):
                choose_device(self.recipe, model, ranks)
        if transfer := self.recipe.transfer:
            with self._reported_at("recipe", "transfer"):
                check_blocks(model, transfer.blocks, "transfer.blocks")
                needed = os.environ.get("RANK", "0") == "0" and not has_begun(self.dir)
                if needed and not source_of(transfer).exists():
                    raise UsageError(f"there is no {transfer.source}; name a run or a weights file")
        return data, clients, model

    def _compare_shapes(self, data: Data, clients: dict[str, Data]) -> None:
        if not clients:
            return
        with reported_at(self._tree, "reading an example"):
            first, expected = "data", input_shape(data)
        for name, own in clients.items():
            node = self._sources[name].node
            with reported_at(node, "reading an example"):
                shape = input_shape(own)
            if expected is None:
                first, expected = name, shape
            elif shape not in (None, expected):
                raise node.error(
                    f"the examples of {name} have the shape {shape}, and those of {first} "
                    f"{expected}; make them the same (for images, the same size and grayscale)"
                )

    def _client_datasets(self, data: Data, clients: Mapping[str, Data]) -> dict[str, Any]:
        if self.federated is None or clients:
            return {name: own.train for name, own in clients.items()}
        with self._reported_at("federated", "clients"):
            return split_for_clients(self.federated, data.train, self.recipe.seed)

    def _reported_at(self, section: str, key: str) -> AbstractContextManager[None]:
        node = self._tree.children().get(section, self._tree)
        return reported_at(node.children().get(key, node), f"{section}.{key}")


def _shape(data: Sequence[Data]) -> tuple[int, ...] | None:
    return next((shape for shape in map(input_shape, data) if shape is not None), None)


def _outputs(data: Sequence[Data]) -> int | None:
    return max(filter(None, map(output_count, data)), default=None)


def _one_line(describe: Callable[[Data], str], data: Data, clients: Mapping[str, Data]) -> str:
    parts = [describe(data), *(f"{name}: {describe(own)}" for name, own in clients.items())]
    return " | ".join(filter(None, parts))
