"""``config.yaml`` in the run folder: the resolved config, for people."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tracker._shared.files import read_small, write_atomically
from tracker.events import Parameters

_MARK = b"# Written by tracker. Editing this file does not change the run.\n"


def write_config(run_dir: Path, config: Mapping[str, Any], parameters: Parameters | None) -> None:
    from tracker._shared.yaml import dump_yaml  # here, because ruamel.yaml is slow to import

    counts = {"trainable_parameters": parameters.trainable} if parameters else {}
    text = dump_yaml({**config, **counts, **config}).encode()
    with suppress(OSError):  # the log has it all
        # A config.yaml without our mark is the user's own, kept in the run folder.
        for path in (run_dir / "config.yaml", run_dir / "config.resolved.yaml"):
            if not path.exists() or (path.is_file() and read_small(path, len(_MARK)) == _MARK):
                write_atomically(path, _MARK + text)
                return
