"""Whether a lower or a higher value of a metric is better, where its name makes that clear."""

import re

from tracker.errors import UsageError
from tracker.events import Mode

_WORDS: dict[Mode, set[str]] = {
    "min": {"loss", "error", "err", "perplexity", "ppl", "mse", "rmse", "mae", "nll", "wer", "cer"},
    "max": {"accuracy", "acc", "auc", "auroc", "f1", "precision", "recall", "iou", "dice", "bleu"},
}


def direction(name: str, mode: Mode | None) -> Mode:
    """A wrong guess would keep the worst weights, so an unclear name needs its ``mode``."""
    if mode is not None:
        if mode not in _WORDS:
            raise UsageError(f"mode is {mode!r}; choose from: 'min', 'max'")
        return mode
    words = set(re.findall(r"[a-z0-9]+", name.lower()))
    modes = [each for each, known in _WORDS.items() if words & known]
    if len(modes) != 1:
        raise UsageError(f"is a lower or a higher {name!r} better? Give mode as 'min' or 'max'")
    return modes[0]
