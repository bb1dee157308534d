"""Finds the images in a folder that has a subfolder for each class."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tracker.errors import UsageError
from tracker.training._config._datasets import SPLIT_NAMES

_EXTENSIONS = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"),
    *(".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
    *(".heic", ".heif"),  # Pillow needs a plugin for these: better named than silently left out
)
#: Images that Pillow does not read. They are left out, and the user is told.
_OTHER_FORMATS = (
    *(".dcm", ".dicom", ".ima", ".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".svs", ".ndpi"),
    *(".czi", ".nd2", ".npy", ".exr", ".fits", ".jxl", ".svg", ".dng", ".cr2", ".nef"),
)
# What file managers, archivers and file servers leave behind, besides dotfiles.
_JUNK_NAMES = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information")


class Picture(NamedTuple):
    path: str
    label: int
    #: Its path inside its class's folder, spelt the same on every machine.
    name: str


def scan(root: Path, given: list[str] | None) -> tuple[list[str], dict[str, list[Picture]], str]:
    """Returns the class names, each split's pictures in a fixed order, and what was left out."""
    if not root.is_dir():
        raise UsageError(f"{root} is not a folder; give one with a subfolder of images per class")
    others: Counter[str] = Counter()
    found = {split: _by_class(folder, others) for split, folder in _splits(root).items()}
    left_out = ", ".join(f"{count} {extension}" for extension, count in sorted(others.items()))
    classes = given or list(found["train"])
    if len(classes) < 2 or not found["train"]:
        raise UsageError(
            f"{root} has {'one class' if found['train'] else 'no subfolder with images'}; it needs "
            "a subfolder of images for each class, at least two"
            + (f" ({left_out} cannot be read; convert to PNG or TIFF)" if others else "")
        )
    labels = {name: label for label, name in enumerate(classes)}
    casefolded = {name.casefold(): label for name, label in labels.items()}
    files: dict[str, list[Picture]] = {}
    for split, by_class in found.items():
        for name, paths in by_class.items():
            if (label := labels.get(name, casefolded.get(name.casefold()))) is None:
                advice = "add it to classes" if given else "give it training images"
                raise UsageError(f"{root} has {split} images of {name!r}; {advice} or remove them")
            files.setdefault(split, []).extend(Picture(p, label, n) for n, p in paths)
    return classes, files, left_out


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


def _by_class(folder: Path, others: Counter[str]) -> dict[str, list[tuple[str, str]]]:
    classes = {each.name: sorted(_images_in(each, others)) for each in _subfolders(folder)}
    return {name: paths for name, paths in classes.items() if paths}


def _subfolders(folder: Path) -> list[Path]:
    return sorted(each for each in folder.iterdir() if each.is_dir() and not _is_junk(each.name))


def _images_in(folder: Path, others: Counter[str]) -> Iterator[tuple[str, str]]:
    """Yields each image's name and path, and counts images of other formats in ``others``."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot list {error.filename}: {error.strerror}; check its permissions")

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [f for f in folders if not _is_junk(f) and not _is_link_loop(Path(parent, f))]
        inside = Path(parent).relative_to(folder).parts
        for name in (name for name in names if not _is_junk(name)):
            if name.lower().endswith(_EXTENSIONS):
                relative = unicodedata.normalize("NFC", "/".join([*inside, name]))
                yield relative, os.path.join(parent, name)
            else:
                others.update(filter(name.lower().endswith, _OTHER_FORMATS))


def _is_link_loop(link: Path) -> bool:
    """Tells whether it is a link to a folder above it, which would be walked for ever."""
    if not link.is_symlink():
        return False
    return any(link.samefile(above) for above in link.absolute().parents)


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in _JUNK_NAMES
