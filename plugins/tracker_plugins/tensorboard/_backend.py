"""tensorboardX's protos, without the torch that its ``__init__`` imports."""

import sys
from importlib import import_module, util
from typing import Any

_PACKAGE = "tensorboardX"


def _defer_package_init() -> None:
    """Register the package, but run its ``__init__`` only when someone wants a name from it.

    Hiding torch for the import instead would break other threads, and would leave a crippled
    ``SummaryWriter`` behind for a user who has one of their own.
    """
    spec = None if _PACKAGE in sys.modules else util.find_spec(_PACKAGE)
    if spec is None or spec.loader is None:
        return
    loader, package = spec.loader, util.module_from_spec(spec)

    def finish_import(name: str) -> Any:
        if vars(package).pop("__getattr__", None):
            loader.exec_module(package)
        return getattr(package, name)

    vars(package)["__getattr__"] = finish_import
    sys.modules.setdefault(_PACKAGE, package)


_defer_package_init()
event_pb2: Any = import_module(f"{_PACKAGE}.proto.event_pb2")
hparams_pb2: Any = import_module(f"{_PACKAGE}.proto.plugin_hparams_pb2")
layout_pb2: Any = import_module(f"{_PACKAGE}.proto.layout_pb2")
types_pb2: Any = import_module(f"{_PACKAGE}.proto.types_pb2")
