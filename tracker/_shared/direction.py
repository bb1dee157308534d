"""What a metric's name says: whether it is a validation score, and which way is better."""

import re
from collections.abc import Iterable
from functools import lru_cache

from tracker.errors import UsageError
from tracker.events import Goal, Mode

#: The series over all ranks begin with this. They describe another series, and are never a score.
OVER_RANKS = "ranks/"
_LOWER = "loss error err perplexity ppl mse rmse mae nll wer cer bpb bpc"
_HIGHER = "accuracy acc auc auroc f1 precision recall iou dice bleu psnr ssim"
_WORDS: dict[Mode, set[str]] = {"min": set(_LOWER.split()), "max": set(_HIGHER.split())}
_VALIDATION = {"val", "valid", "validation", "eval", "dev"}
#: These mark a training score, and a running best, which is no score of the present weights.
_NOT_VALIDATION = {"train", "best", "lowest", "highest"}


@lru_cache(4096)
def _words(name: str) -> list[str]:
    """A word in mixed case counts both in its parts and whole, as in valLoss and IoU."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return list(dict.fromkeys(re.findall(r"[a-z0-9]+", f"{parted} {name}".lower())))


def _modes(name: str) -> list[Mode]:
    return [mode for mode, known in _WORDS.items() if known.intersection(_words(name))]


def is_validation(name: str, *, clear: bool = False) -> bool:
    """A name that does not say which way is better counts only if it begins with such a word."""
    words = _words(name)
    if name.startswith(OVER_RANKS):
        return False
    if _VALIDATION.isdisjoint(words) or _NOT_VALIDATION.intersection(words):
        return False
    return len(_modes(name)) == 1 or (not clear and words[0] in _VALIDATION)


def validation_goals(names: Iterable[str]) -> list[Goal]:
    """Returns the goals that a run with these metrics may mean. There is only one if it is plain.

    ``valid/loss`` comes first, then the likes of ``val_loss``, then other losses, and then other
    scores that say which way is better.
    """
    scores = [name for name in names if is_validation(name)]
    clear = [name for name in scores if len(_modes(name)) == 1]
    losses = [name for name in clear if "loss" in _words(name)]
    plain = [name for name in losses if len(re.findall("[A-Z]?[a-z0-9]+|[A-Z]+", name)) == 2]
    chosen = ["valid/loss"] if "valid/loss" in scores else plain or losses or clear or scores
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
