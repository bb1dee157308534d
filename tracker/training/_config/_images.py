"""A folder with a subfolder of images for each class."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from torch.utils.data import Dataset

from tracker.errors import UsageError

EXTENSIONS = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"),
    *(".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
    *(".heic", ".heif"),  # Pillow needs a plugin for these: better named than silently left out
)
#: Images that Pillow does not read. They are left out, and the user is told.
_OTHER_FORMATS = (
    *(".dcm", ".dicom", ".ima", ".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".svs", ".ndpi"),
    *(".czi", ".nd2", ".npy", ".exr", ".fits", ".jxl", ".svg", ".dng", ".cr2", ".nef"),
)
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# What file managers, archivers and file servers leave behind, besides dotfiles.
_STRAY = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information")
_MOST_NAMED = 5
_PAGES = "only the first page is used; save each page as a file of its own"
_DARK = "16-bit values stay below 4096 and come out nearly black; for 12 bits set range: [0, 4095]"
_CLIPPED = "most values are outside the range, and are cut to it"

#: The values of a 16-bit, 32-bit or float image that become 0 and 1.
Range = tuple[float, float] | None


class Picture(NamedTuple):
    path: str
    label: int
    #: Its path inside its class's folder, spelt the same on every machine.
    name: str


class ImageFiles(Dataset[tuple[torch.Tensor, int]]):
    """Square pictures with values from 0 to 1, decoded when they are asked for."""

    def __init__(self, pictures: list[Picture], size: int, channels: int, span: Range) -> None:
        self.paths = [picture.path for picture in pictures]
        self.targets = [picture.label for picture in pictures]
        self._size, self._channels, self._span = size, channels, span

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path = self.paths[index]
        try:
            pixels, _ = _decode(path, self._size, self._channels, self._span)
        except Exception as error:  # decoders raise all sorts
            raise UsageError(f"{_unreadable(path, error)}; {_cure(error, 'it')}") from None
        return pixels, self.targets[index]


class _OutOfRangeError(ValueError):
    pass


def check_images(paths: Sequence[str], span: Range) -> list[str]:
    """Decodes every file, so that a bad one stops the run now and not in mid-epoch.

    Returns a warning for each kind of doubt.
    """

    def examine(path: str) -> list[str] | Exception:
        try:
            return _decode(path, 1, 1, span)[1]
        except Exception as error:
            return error.with_traceback(None)  # which would keep the pixels alive

    faults: list[tuple[str, Exception]] = []
    doubted: dict[str, list[str]] = {}
    with ThreadPoolExecutor() as pool:
        for path, found in zip(paths, pool.map(examine, paths), strict=True):
            if isinstance(found, Exception):
                faults.append((path, found))
            else:
                for doubt in found:
                    doubted.setdefault(doubt, []).append(path)
    if faults:
        named = [_unreadable(*fault) for fault in faults[:_MOST_NAMED]]
        more = f"; and {len(faults) - _MOST_NAMED} more" if len(faults) > _MOST_NAMED else ""
        them = "it" if len(faults) == 1 else "them"
        cures = dict.fromkeys(_cure(error, them) for _, error in faults)
        raise UsageError(f"{'; '.join(named)}{more}; {', or '.join(cures)}")
    return [
        f"in {first}{f' and {len(others)} more' if others else ''}, {doubt}"
        for doubt, (first, *others) in doubted.items()
    ]


def _cure(error: Exception, them: str) -> str:
    if isinstance(error, _OutOfRangeError):
        return "set range: [low, high] to the values that should be black and white"
    return f"replace or remove {them}"


def _unreadable(path: str, error: Exception) -> str:
    cause = "it is not in a known format" if isinstance(error, UnidentifiedImageError) else error
    return f"cannot read the image {path} ({cause})"


def _decode(path: str, size: int, channels: int, span: Range) -> tuple[torch.Tensor, list[str]]:
    """The pixels, and any doubts that they show what the file holds."""
    with Image.open(path) as opened:
        # A camera's MPO file is one photo with its previews.
        paged = opened.format != "MPO" and getattr(opened, "is_animated", False)
        opened.draft(None, (2 * size, 2 * size))  # a JPEG decodes much faster at a lower scale
        image = ImageOps.exif_transpose(opened)
    doubts = [_PAGES] if paged else []
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion to 8 bits clips rather than scales.
        full, values = 1, np.asarray(image, np.float32)
        low, high = span or (0, 1 if image.mode == "F" else 65535)
        doubts += _check_values(values, low, high, chosen=span is not None)
        image = Image.fromarray(((values - low) / (high - low)).clip(0, 1))
    else:
        full = 255
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB").convert("RGB" if channels == 3 else "L")
    image = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
    pixels = torch.from_numpy(np.atleast_3d(np.asarray(image, np.float32)) / np.float32(full))
    return pixels.clamp_(0, 1).permute(2, 0, 1).expand(channels, -1, -1).contiguous(), doubts


def _check_values(
    values: NDArray[np.float32], low: float, high: float, *, chosen: bool
) -> list[str]:
    if not np.isfinite(values).all():
        raise ValueError("it has NaN or inf pixels")
    outside = np.mean((values < low) | (values > high))
    # A chosen range may be a window, which in a CT slice rightly leaves out all the air.
    if outside == 1 or (outside > 0.5 and not chosen):
        raise _OutOfRangeError(
            f"its values run from {values.min():g} to {values.max():g}, "
            f"mostly outside {low:g} to {high:g}"
        )
    if outside > 0.5:
        return [_CLIPPED]
    return [_DARK] if not chosen and high > 1 and 0 < values.max() < 4096 else []


def scan(root: Path, given: list[str] | None) -> tuple[list[str], dict[str, list[Picture]], str]:
    """The class names; each split's pictures, in an order that never varies; what was left out."""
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
    loosely = {name.casefold(): label for name, label in labels.items()}
    files: dict[str, list[Picture]] = {}
    for split, by_class in found.items():
        for name, paths in by_class.items():
            if (label := labels.get(name, loosely.get(name.casefold()))) is None:
                cure = "add it to classes" if given else "give it training images"
                raise UsageError(f"{root} has {split} images of {name!r}; {cure} or remove them")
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
    return sorted(each for each in folder.iterdir() if each.is_dir() and not _is_stray(each.name))


def _images_in(folder: Path, others: Counter[str]) -> Iterator[tuple[str, str]]:
    """Each image's name and path. Images of other formats are counted in ``others``."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot list {error.filename}: {error.strerror}; check its permissions")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not _is_stray(name)]
        inside = Path(parent).relative_to(folder).parts
        for name in (name for name in names if not _is_stray(name)):
            if name.lower().endswith(EXTENSIONS):
                relative = unicodedata.normalize("NFC", "/".join([*inside, name]))
                yield relative, os.path.join(parent, name)
            else:
                others.update(filter(name.lower().endswith, _OTHER_FORMATS))


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name.lower() in _STRAY
