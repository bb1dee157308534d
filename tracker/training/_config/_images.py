"""A folder with a subfolder of images for each class."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch.utils.data import Dataset

from tracker.errors import UsageError

EXTENSIONS = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"),
    *(".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
    *(".heic", ".heif"),  # Pillow needs a plugin for these: better named than silently left out
)
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# What file managers, archivers and file servers leave behind, besides dotfiles.
_STRAY = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information")
_MOST_NAMED = 5


class ImageFiles(Dataset[tuple[torch.Tensor, int]]):
    """Square pictures with values from 0 to 1, decoded when they are asked for."""

    def __init__(self, paths: list[str], targets: list[int], size: int, channels: int) -> None:
        self.paths, self.targets = paths, targets
        self._size, self._channels = size, channels

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path = self.paths[index]
        try:
            return _decode(path, self._size, self._channels), self.targets[index]
        except Exception as error:  # decoders raise all sorts
            raise UsageError(f"{_unreadable(path, error)}; replace or remove it") from None

    @staticmethod
    def check(paths: Sequence[str]) -> None:
        """Decodes every file, so that a bad one stops the run now and not in mid-epoch."""

        def fault(path: str) -> str | None:
            try:
                _decode(path, 1, 1)
            except Exception as error:
                return _unreadable(path, error)
            return None

        with ThreadPoolExecutor() as pool:
            faults = [found for found in pool.map(fault, paths) if found]
        if faults:
            more = f"; and {len(faults) - _MOST_NAMED} more" if len(faults) > _MOST_NAMED else ""
            them = "it" if len(faults) == 1 else "them"
            raise UsageError(f"{'; '.join(faults[:_MOST_NAMED])}{more}; replace or remove {them}")


def _unreadable(path: str, error: Exception) -> str:
    cause = "it is not in a known format" if isinstance(error, UnidentifiedImageError) else error
    return f"cannot read the image {path} ({cause})"


def _decode(path: str, size: int, channels: int) -> torch.Tensor:
    with Image.open(path) as opened:
        opened.draft(None, (2 * size, 2 * size))  # a JPEG decodes much faster at a lower scale
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion to 8 bits clips rather than scales.
        full = 1 if image.mode == "F" else 65535
        image = Image.fromarray(np.asarray(image, np.float32))
    else:
        full = 255
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB").convert("RGB" if channels == 3 else "L")
    image = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
    pixels = torch.from_numpy(np.atleast_3d(np.asarray(image, np.float32)) / np.float32(full))
    return pixels.clamp_(0, 1).permute(2, 0, 1).expand(channels, -1, -1).contiguous()


def scan(root: Path, given: list[str] | None) -> tuple[list[str], dict[str, list[tuple[str, int]]]]:
    """The class names, and each split's files with their labels, in an order that never varies."""
    if not root.is_dir():
        raise UsageError(f"{root} is not a folder; give one with a subfolder of images per class")
    found = {split: _by_class(folder) for split, folder in _splits(root).items()}
    classes = given or list(found["train"])
    if len(classes) < 2 or not found["train"]:
        raise UsageError(
            f"{root} has {'one class' if found['train'] else 'no subfolder with images'}; it needs "
            "a subfolder of images for each class, at least two"
        )
    labels = {name: label for label, name in enumerate(classes)}
    loosely = {name.casefold(): label for name, label in labels.items()}
    files: dict[str, list[tuple[str, int]]] = {}
    for split, by_class in found.items():
        for name, paths in by_class.items():
            if (label := labels.get(name, loosely.get(name.casefold()))) is None:
                cure = "add it to classes" if given else "give it training images"
                raise UsageError(f"{root} has {split} images of {name!r}; {cure} or remove them")
            files.setdefault(split, []).extend((path, label) for path in paths)
    return classes, files


def _splits(root: Path) -> dict[str, Path]:
    folders = _subfolders(root)
    named = [(SPLIT_NAMES.get(folder.name.lower()), folder) for folder in folders]
    # A folder called "train" that holds pictures and no subfolders is a class, beside "car".
    if not any(split == "train" and _subfolders(folder) for split, folder in named):
        return {"train": root}
    splits: dict[str, Path] = {}
    for split, folder in named:
        if split and splits.setdefault(split, folder) != folder:
            raise UsageError(f"{splits[split]} and {folder} are both the {split} split; keep one")
    return splits


def _by_class(folder: Path) -> dict[str, list[str]]:
    classes = {each.name: sorted(_images_in(each)) for each in _subfolders(folder)}
    return {name: paths for name, paths in classes.items() if paths}


def _subfolders(folder: Path) -> list[Path]:
    return sorted(each for each in folder.iterdir() if each.is_dir() and not _is_stray(each.name))


def _images_in(folder: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot list {error.filename}: {error.strerror}; check its permissions")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not _is_stray(name)]
        for name in names:
            if name.lower().endswith(EXTENSIONS) and not _is_stray(name):
                yield os.path.join(parent, name)


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name.lower() in _STRAY
