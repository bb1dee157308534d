"""``wandb.plot``. A chart is recorded as the table that it is drawn from."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tracker_integrations._adapters.pictures import to_array
from tracker_integrations._adapters.unsupported import absent_attribute, tolerant
from tracker_integrations.wandb._media import Table


def line(table: Table, *args: Any, **kwargs: Any) -> Table:
    return table


bar = histogram = scatter = line


@tolerant("wandb.plot")
def confusion_matrix(
    probs: Any = None,
    y_true: Any = None,
    preds: Any = None,
    class_names: Sequence[str] | None = None,
    **kwargs: Any,
) -> Table:
    truth = to_array(y_true).tolist()
    guesses = (to_array(preds) if probs is None else to_array(probs).argmax(1)).tolist()
    counts = Counter(zip(truth, guesses, strict=True))
    names = dict(enumerate(class_names or ())) or {k: k for k in sorted({*truth, *guesses})}
    rows = [[names[a], names[b], counts[a, b]] for a in names for b in names]
    return Table(["Actual", "Predicted", "nPredictions"], rows)


def __getattr__(name: str) -> Any:
    return absent_attribute("wandb.plot", name)
