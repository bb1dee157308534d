"""Turning samples into a WAV file and frames into a GIF, which need no codec and play anywhere."""

import io
import os
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from tracker._run.arguments import integer, number
from tracker._run.recording import images, media
from tracker._shared.foreign import is_picture
from tracker.errors import UsageError
from tracker.events import Audio, Video

_MOST_CHANNELS = 8
_MOST_VALUES = 2**28
_FULL_SCALE = 32767
#: A GIF counts in hundredths of a second, and browsers slow down any frame under two of them.
_SHORTEST_FRAME_MS = 20


def audio(
    run_dir: Path, name: str, samples: Any, rate: Any, warn: Callable[[str], object]
) -> Audio:
    if isinstance(samples, str | os.PathLike):
        return Audio(name=name, path=_copy(run_dir, name, samples, ".wav", ".mp3", ".flac", ".ogg"))
    rate = integer("rate", rate, 1)
    if hasattr(samples, "detach"):
        samples = samples.detach().cpu()
        samples = samples.float() if samples.is_floating_point() else samples
    try:
        array = np.atleast_2d(np.asarray(samples).squeeze())
    except (TypeError, ValueError) as error:
        raise UsageError(f"audio {name!r} is not an array ({error}); give its samples") from None
    array = array.T if array.ndim == 2 and len(array) < array.shape[1] else array
    usable = array.ndim == 2 and array.dtype.kind in "if" and array.shape[1] <= _MOST_CHANNELS
    if not usable or not 0 < array.size <= _MOST_VALUES or rate >= 2**24:
        raise UsageError(
            f"audio {name!r} has shape {array.shape}, type {array.dtype} and rate {rate}; give one "
            f"clip of floats from -1 to 1, with up to {_MOST_CHANNELS} channels and 2**28 samples"
        )
    if array.dtype != np.int16:
        array = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
        if (peak := np.abs(array).max()) > 1:
            warn(f"audio {name!r} reaches {peak:g}, so it is scaled down; give floats from -1 to 1")
        array = np.rint(array * (_FULL_SCALE / max(1, peak))).astype(np.int16)
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((array.shape[1], 2, rate, len(array), "NONE", ""))
        sound.writeframes(array.tobytes())
    path = media.store(run_dir, file.getvalue(), ".wav")
    return Audio(name=name, path=path, rate=rate, channels=array.shape[1], frames=len(array))


def video(run_dir: Path, name: str, frames: Any, fps: Any, warn: Callable[[str], object]) -> Video:
    if isinstance(frames, str | os.PathLike):
        return Video(name=name, path=_copy(run_dir, name, frames, ".gif", ".mp4", ".webm"))
    if not isinstance(fps := number("fps", fps), float) or not 0.01 <= fps <= 1000:
        raise UsageError(f"video {name!r} has fps {fps!r}; give a number from 0.01 to 1000")
    # All frames are scaled together, or the picture would flicker.
    stack = images.to_bytes(name, _stacked(name, frames, warn), warn)
    # Each frame starts at its true time, to the nearest that a GIF can hold.
    starts = np.rint(np.arange(len(stack) + 1) * 1000 / fps / _SHORTEST_FRAME_MS)
    lengths = np.diff(starts).astype(int) * _SHORTEST_FRAME_MS
    lengths[-1] = max(lengths[-1], _SHORTEST_FRAME_MS)
    first, *rest = (PIL.Image.fromarray(each).convert("RGB") for each in stack[lengths > 0])
    options = {"append_images": rest, "duration": lengths[lengths > 0].tolist(), "loop": 0}
    options["duration"] = options["duration"] if rest else int(lengths.sum())
    first.save(file := io.BytesIO(), "GIF", save_all=True, **options)
    path, (width, height) = media.store(run_dir, file.getvalue(), ".gif"), first.size
    return Video(name=name, path=path, width=width, height=height, frames=len(stack), fps=fps)


def _stacked(name: str, frames: Any, warn: Callable[[str], object]) -> Any:
    if getattr(frames, "ndim", 0) == 5 and len(frames) == 1:
        frames = frames[0]
    arrays: list[Any] = []
    for frame in frames if hasattr(frames, "__iter__") else ():
        drawn = is_picture(frame)
        arrays.append(images.pixels(name, images.to_pil(name, frame, warn) if drawn else frame))
        if len(arrays) * arrays[0].size > _MOST_VALUES:
            raise UsageError(f"video {name!r} has over 2**28 values; give the path of an MP4 file")
    if len({array.shape for array in arrays}) != 1:
        raise UsageError(f"video {name!r} needs one or more frames, all of the same size")
    return np.stack(arrays)


def _copy(run_dir: Path, name: str, source: Any, *suffixes: str) -> str:
    file = Path(source).expanduser()
    if file.suffix.lower() not in suffixes or not file.is_file():
        raise UsageError(f"{name!r} is {str(file)!r}; give an existing {', '.join(suffixes)} file")
    return media.artifact(run_dir, file, name).path
