"""Cuts costs that every test pays and none is about. The fork servers use it too."""

import contextlib
import ctypes
import gc
import os
import sys
import sysconfig
import tempfile
import traceback
from importlib.metadata import PathDistribution, entry_points
from pathlib import Path
from types import SimpleNamespace

_MADV_COLLAPSE = 25
_MEMORY, _LEAST_FREE_BYTES = "/dev/shm", 4 * 2**30


def keep_files_in_memory():
    """A test's runs call fsync many times, and only a power cut would show the difference."""
    with contextlib.suppress(OSError, AttributeError):
        space = os.statvfs(_MEMORY)
        if space.f_bavail * space.f_frsize > _LEAST_FREE_BYTES and not space.f_flag & os.ST_NOEXEC:
            os.environ.setdefault("TMPDIR", _MEMORY)
            tempfile.tempdir = None


def remember_entry_points():
    """Each run reads those of every package. What a test installs elsewhere is still read anew."""
    installed, read, known = sysconfig.get_path("purelib"), PathDistribution.entry_points.fget, {}

    def recall(package):
        if os.path.dirname(path := str(package._path)) != installed:
            return read(package)
        if path not in known:
            known[path] = read(package)
        return known[path]

    PathDistribution.entry_points = property(recall)
    entry_points()


def after_imports():
    """Makes collections, forks and seeding cheap in spite of the libraries that are loaded."""
    gc.freeze()
    # Seeding formats the whole stack for each kind of device, in case one fails to start later.
    for name in sys.modules.keys() & {"torch.cuda", "torch.xpu", "torch.mtia"}:
        sys.modules[name].traceback = SimpleNamespace(**vars(traceback) | {"format_stack": list})
    if sys.platform == "linux":
        _use_huge_pages()


def _use_huge_pages():
    """A fork copies an entry for each page. A kernel that is older than 6.1 just refuses."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access, _, _, _, *name = line.split()
        if access == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(each, 16) for each in span.split("-"))
            madvise(start, end - start, _MADV_COLLAPSE)
