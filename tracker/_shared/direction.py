"""What a metric's name says: whether it is a validation score, and which way is better."""

import re
from collections.abc import Iterable
from functools import lru_cache

from tracker.errors import UsageError
from tracker.events import Goal, Mode

_WORDS: dict[Mode, set[str]] = {
    "min": {"loss", "error", "err", "perplexity", "ppl", "mse", "rmse", "mae", "nll", "wer", "cer"},
    "max": {"accuracy", "acc", "auc", "auroc", "f1", "precision", "recall", "iou", "dice", "bleu"},
}
_VALIDATION = {"val", "valid", "validation", "eval", "dev"}


@lru_cache(4096)
def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _modes(name: str) -> list[Mode]:
    return [mode for mode, known in _WORDS.items() if known.intersection(_words(name))]


def is_validation(name: str, *, clear: bool = False) -> bool:
    """A name that does not say which way is better counts only if it begins with such a word."""
    words = _words(name)
    if _VALIDATION.isdisjoint(words) or "train" in words:
        return False
    return len(_modes(name)) == 1 or (not clear and words[0] in _VALIDATION)


def validation_goals(names: Iterable[str]) -> list[Goal]:
    """Returns the goals that a run with these metrics may mean. There is only one if it is plain.

    ``valid/loss`` comes first, then any validation loss, then scores that say which way is better.
    """
    scores = [name for name in names if is_validation(name)]
    clear = [name for name in scores if len(_modes(name)) == 1]
    losses = [name for name in clear if "loss" in _words(name)]
    chosen = ["valid/loss"] if "valid/loss" in scores else losses or clear or scores
    either: list[Mode] = ["min", "max"]
    return [
        Goal(name=name, mode=mode)
        for name in chosen
        for mode in (_modes(name) if clear else either)
    ]


def direction(name: str, mode: Mode | None) -> Mode:
    """A wrong guess would keep the worst weights, so an unclear name needs its ``mode``."""
    if mode is not None:
        if mode not in _WORDS:
            raise UsageError(f"mode is {mode!r}; choose from: 'min', 'max'")
        return mode
    modes = _modes(name)
    if len(modes) != 1:
        raise UsageError(f"is a lower or a higher {name!r} better? Give mode as 'min' or 'max'")
    return modes[0]
