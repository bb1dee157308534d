"""Makes a command's run a trial of the ``tracker sweep`` that started it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tracker import Run, hookimpl
from tracker._shared.plugins import TRIAL_VARIABLE
from tracker.errors import UsageError
from tracker.events import Event, Metrics
from tracker.plugin import flatten, warn


class SweepTrial:
    """Records a trial's parameters and tags, and prunes it. `tracker sweep` turns it on."""

    essential = True

    def __init__(self) -> None:
        """Owns what the sweep has said of this trial, and the callback that prunes it."""
        self._told: dict[str, Any] = json.loads(os.environ.get(TRIAL_VARIABLE, "{}"))
        self._pruning: Any = None
        self._saved: Mapping[str, int] = {"reports": 0}

    def state_dict(self) -> Mapping[str, int]:
        return dict(self._pruning.state_dict() if self._pruning else self._saved)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._saved = state

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        if not (told := self._told):
            return
        if run.dir != Path(told["dir"]):
            raise UsageError(
                f"this trial's run belongs in {told['dir']}; give tracker.start no folder, or pass "
                "it {dir} from the sweep's command"
            )
        run.tag(**told["tags"])
        if told["watch"]:
            run.set_goal(told["watch"], told["mode"])
        known = flatten(run.config)
        for key, value in told["config"].items():
            if value is False and known.get(key) is True:
                raise UsageError(
                    f"the sweep gave {key} as false, and the script has read it as true; "
                    "compare the flag's text, since bool('false') is true"
                )
        known |= run.config
        run.update_config({key: value for key, value in told["config"].items() if key not in known})
        if told["pruner"] != "none" and run.rank == 0:
            from tracker._sweep.trial import pruning_for

            try:
                self._pruning = pruning_for(
                    run.dir.parent, told["pruner"], told["watch"], *told["study"]
                )
                self._pruning.load_state_dict(self._saved)
            except Exception as error:
                warn(f"the study cannot be reached, so this trial is not pruned: {error}")

    @hookimpl
    def on_log(self, run: Run, event: Metrics, phase: str | None) -> None:
        if self._pruning:
            self._pruning.on_log(run, event, phase)

    @hookimpl
    def on_record(self, run: Run, event: Event) -> None:
        if self._pruning:
            self._pruning.on_record(run, event)
