"""``config.yaml`` in the run folder: the resolved config, for people."""

import io
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tracker._shared.files import read_small, write_atomically
from tracker.events import Parameters

_MARK = b"# Written by tracker. Editing this file does not change the run.\n"
_AMBIGUOUS = re.compile(r"y|n|yes|no|on|off|none|[-+]?[\d_:.]+", re.IGNORECASE)


def write_config(run_dir: Path, config: Mapping[str, Any], parameters: Parameters | None) -> None:
    from ruamel.yaml import YAML
    from ruamel.yaml.representer import SafeRepresenter

    class Representer(SafeRepresenter):
        """Writes what YAML 1.1 readers, such as PyYAML, and 1.2 readers take the same way."""

        def text(self, value: str) -> Any:
            style = '"' if _AMBIGUOUS.fullmatch(value) else None
            return self.represent_scalar("tag:yaml.org,2002:str", value, style)

        def number(self, value: float) -> Any:
            dotted = re.sub(r"^(-?\d+)e", r"\1.0e", repr(value))
            return self.represent_scalar("tag:yaml.org,2002:float", dotted)

    Representer.add_representer(str, Representer.text)
    Representer.add_representer(float, Representer.number)
    counts = {"trainable_parameters": parameters.trainable} if parameters else {}
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = Representer
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.BytesIO()
    yaml.dump({**config, **counts, **config}, text)
    with suppress(OSError):  # the log has it all
        # A config.yaml without our mark is the user's own, kept in the run folder.
        for path in (run_dir / "config.yaml", run_dir / "config.resolved.yaml"):
            if not path.exists() or (path.is_file() and read_small(path, len(_MARK)) == _MARK):
                write_atomically(path, _MARK + text.getvalue())
                return
