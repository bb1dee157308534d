"""The script's own state, which is built on first use because it imports torch."""

import sys
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tracker._bus import Dispatcher

if TYPE_CHECKING:
    from tracker._state.script import Script


class LazyScript:
    """Owns the attached objects by name."""

    def __init__(self, dispatcher: Dispatcher, build: Callable[[dict[str, Any]], "Script"]) -> None:
        self.objects: dict[str, Any] = {}
        self._dispatcher, self._build = dispatcher, build

    @cached_property
    def state(self) -> "Script":
        return self._build(self.objects)

    @property
    def is_followed(self) -> bool:
        """Whether a checkpoint may come, or one is being resumed from."""
        saves = self._dispatcher.saves_checkpoints and "torch" in sys.modules
        return saves or "state" in vars(self)

    @property
    def may_be_saved(self) -> bool:
        return self._dispatcher.saves_checkpoints

    @property
    def is_saved(self) -> bool:
        return bool(self.objects) and self.may_be_saved

    def close(self) -> None:
        if "state" in vars(self):
            self.state.variables.close()
            self.state.saved = {}
