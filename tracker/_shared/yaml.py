"""The one YAML writer. YAML 1.1 readers, such as PyYAML, and 1.2 readers agree on its output."""

import io
import re
from typing import Any

from ruamel.yaml import YAML, ScalarNode
from ruamel.yaml.representer import SafeRepresenter

#: Text that some reader would take for a flag, a null or a number unless it is quoted.
_AMBIGUOUS = re.compile(
    r"y|n|yes|no|on|off|true|false|none|null|[-+]?([\d_:.]+|\.inf|\.nan)|[\u2018\u201c\u201e].*",
    re.IGNORECASE,
)


class Verbatim(str):
    """A scalar that is written exactly as it is spelt and without quotes, such as ``1.10``."""


class _Representer(SafeRepresenter):
    def text(self, value: str) -> Any:
        style = '"' if _AMBIGUOUS.fullmatch(value) else None
        return self.represent_scalar("tag:yaml.org,2002:str", value, style)

    def number(self, value: float) -> Any:
        dotted = re.sub(r"^(-?\d+)e", r"\1.0e", repr(value))  # YAML 1.1 reads 1e-05 as text
        return self.represent_scalar("tag:yaml.org,2002:float", dotted)

    def verbatim(self, value: Verbatim) -> Any:
        implied_tag = self.dumper.resolver.resolve(ScalarNode, value, (True, False))
        return self.represent_scalar(implied_tag, str(value))


_Representer.add_representer(str, _Representer.text)
_Representer.add_representer(float, _Representer.number)
_Representer.add_representer(Verbatim, _Representer.verbatim)


def dump_yaml(data: object) -> str:
    """Writes JSON-like data in block style, and keeps the order of its keys."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(data, text := io.StringIO())
    return text.getvalue()
