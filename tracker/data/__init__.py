"""A ``DataLoader`` that resumes at once and exactly, and shares its data out among the ranks."""

from typing import TYPE_CHECKING

from tracker._lazy import load_lazily

if TYPE_CHECKING:
    from tracker.data._loader import DataLoader

__all__ = ["DataLoader"]

if not TYPE_CHECKING:
    __getattr__, __dir__ = load_lazily(__name__, {"DataLoader": "_loader"})
