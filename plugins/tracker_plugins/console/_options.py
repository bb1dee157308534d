"""The options of the console plugin."""

from string import Formatter
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from tracker import plugin
from tracker.plugin import choices

_STATISTICS = ("value", "median", "avg", "max", "global_avg", "total", "count")


def _checked_format(template: str) -> str:
    for _, name, _, _ in Formatter().parse(template):
        if name is not None and name not in _STATISTICS:
            raise ValueError(f"{{{name}}} is not a statistic; {choices(name, _STATISTICS)}")
    try:
        template.format_map(dict.fromkeys(_STATISTICS, 1.0))
    except (LookupError, ValueError) as error:
        raise ValueError(f"{error}; write it like '{{median:.4f}} ({{avg:.4f}})'") from None
    return template


_Format = Annotated[str, AfterValidator(_checked_format)]
_Window = Annotated[int, Field(ge=1, le=10_000)]


class MeterOptions(plugin.Options):
    """Overrides the window and the format for one metric."""

    window: _Window | None = None
    format: _Format | None = None


class ConsoleOptions(plugin.Options):
    interval: float = Field(
        default=10.0, ge=0, description="Seconds between progress lines when output is piped."
    )
    every_steps: int | None = Field(
        default=None, ge=1, description="Print a line every so many steps, in place of interval."
    )
    stream: Literal["stdout", "stderr"] = Field(default="stdout", description="Where to print.")
    window: _Window = Field(default=20, description="Values behind median, avg and max.")
    format: _Format = Field(
        default="{median:.4g} ({global_avg:.4g})",
        description=f"How a meter is shown. Fields: {', '.join(_STATISTICS)}.",
    )
    meters: dict[str, MeterOptions] = Field(
        default={}, description="A window and a format by metric name."
    )
    perplexity: bool | str = Field(
        default=False, description="Show exp of the mean of this metric; true means loss."
    )
    psnr: bool | str = Field(
        default=False, description="Show PSNR from the mean of this squared error; true means loss."
    )
    peak: float = Field(default=1.0, gt=0, description="The largest signal value, for PSNR.")
