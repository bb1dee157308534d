"""Splits images by name, so that a new file moves few others and a patient stays in one split."""

import hashlib
import os
from collections import Counter

from tracker.training._config._folder_scan import Picture

_FEWEST_GROUPS = 4


def split_pictures(
    pictures: list[Picture], shares: dict[str, float], seed: int
) -> tuple[dict[str, list[Picture]], list[int]]:
    """Returns each split's pictures, and the labels of classes whose subfolders had to be divided."""
    by_class: dict[int, list[Picture]] = {}
    for picture in pictures:
        by_class.setdefault(picture.label, []).append(picture)

    group_of: dict[Picture, str] = {}
    goes_to: dict[str, str] = {}
    rankings, divided = [], []
    for label, members in by_class.items():
        # Without the class in its name, a patient who is in two classes is one group.
        groups = [f"{p.name.split('/')[0]}/" if "/" in p.name else _own_group(p) for p in members]
        if len(set(groups)) < min(_FEWEST_GROUPS, len(members)):
            groups = [_own_group(picture) for picture in members]
            divided.append(label)
        group_of |= zip(members, groups, strict=True)
        sizes = Counter(groups)
        ranked = sorted(sizes, key=lambda g: hashlib.sha256(os.fsencode(f"{seed} {g}")).digest())
        largest = max(ranked, key=sizes.__getitem__)
        goes_to[largest if 2 * sizes[largest] > len(members) else ranked[-1]] = "train"
        rankings.append(ranked)

    for ranked in sorted(rankings, key=len):  # the rarest class has the least choice
        free = [group for group in ranked if group not in goes_to]
        for split, share in shares.items():
            taken = sum(goes_to.get(group) == split for group in ranked)
            count = max(0, max(1, round(share * len(ranked))) - taken)
            goes_to |= dict.fromkeys(free[:count], split)
            free = free[count:]
        goes_to |= dict.fromkeys(free, "train")
    splits = {k: [p for p in pictures if goes_to[group_of[p]] == k] for k in ("train", *shares)}
    return splits, divided if shares else []


def _own_group(picture: Picture) -> str:
    return f"{picture.label}//{picture.name}"
