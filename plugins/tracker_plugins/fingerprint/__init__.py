"""Records digests of the batches, the random generators and the state, for ``tracker diff``."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pydantic import Field

from tracker import Run, hookimpl, plugin
from tracker.events import Alert, Fingerprint

if TYPE_CHECKING:
    from tracker_plugins.fingerprint._digests import StepDigests

#: It goes up whenever the same values get another digest.
_METHOD = 2


class Fingerprinter:
    """Records a digest of each training batch and, at an interval, of the generators and state."""

    class Options(plugin.Options):
        every_steps: int = Field(100, ge=1, description="Steps between digests of the state.")
        depth: int = Field(1, ge=1, description="How many levels down the model's blocks are.")

    def __init__(self, options: Options) -> None:
        """Owns the digests that wait on the device for a boundary, and what is known of replicas."""
        self._options = options
        self._pending: dict[int, StepDigests] = {}
        #: The step of the latest digest of the state.
        self._state_step: int | None = None
        #: The blocks that all ranks should have alike, by attached name.
        self._replicated: dict[str, list[str]] = {}
        self._drifted: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._state_step, "replicated": self._replicated}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state_step, self._replicated = state["step"], state["replicated"]

    def _at(self, step: int) -> "StepDigests":
        from tracker_plugins.fingerprint._digests import StepDigests

        return self._pending.get(step) or self._pending.setdefault(step, StepDigests())

    def _add_state(self, run: Run, step: int) -> None:
        self._state_step = step
        self._at(step).add_state(run.attached, self._options.depth)

    @hookimpl
    def on_batch(self, run: Run, progress: plugin.Progress) -> None:
        if progress.phase == "train":
            if self._state_step is None:
                self._add_state(run, run.step - 1)
            self._at(run.step).add_batch(progress.batch)

    @hookimpl
    def on_step(self, run: Run, progress: plugin.Progress) -> None:
        if progress.phase == "train" and run.step % self._options.every_steps == 0:
            self._add_state(run, run.step)

    @hookimpl
    def on_report(self, run: Run, kind: str, report: dict[str, Any]) -> None:
        if kind == "end" and self._state_step not in (None, run.step):
            self._add_state(run, run.step)
        if self._pending:
            report["fingerprint"] = self._read_pending()

    def _read_pending(self) -> dict[int, dict[str, Any]]:
        pending, self._pending = self._pending, {}
        return {step: digests.read() for step, digests in pending.items()}

    @hookimpl
    def on_boundary(self, run: Run, boundary: plugin.Boundary) -> None:
        by_step: dict[int, dict[int, Any]] = defaultdict(dict)
        for report in boundary.reports:
            for step, digests in report.get("fingerprint", {}).items():
                by_step[step][report["rank"]] = digests
        for step, ranks in sorted(by_step.items()):
            self._record(run, step, ranks)

    @hookimpl
    def on_run_end(self, run: Run) -> None:
        if run.world_size == 1:
            with suppress(RuntimeError):  # the device may be what ended the run
                for step, digests in self._read_pending().items():
                    self._record(run, step, {0: digests})

    def _record(self, run: Run, step: int, by_rank: Mapping[int, Mapping[str, Any]]) -> None:
        ranks = [by_rank[rank] for rank in sorted(by_rank)]
        with_state = [each for each in ranks if each["rng"]]
        state = {name: dict(blocks) for name, blocks in ranks[0]["state"].items()}
        for name, block in ranks[0]["sharded"]:
            state[name][block] = plugin.Digest(
                [each["state"][name][block] for each in with_state]
            ).hex()
        batches = [each["batch"] for each in ranks if each["batch"]]
        rng = [each["rng"] for each in with_state]
        run.emit(Fingerprint(step=step, batches=batches, rng=rng, state=state, method=_METHOD))
        if len(with_state) == run.world_size > 1:
            self._check_replicas(
                run, step, [each["weights"] for each in ranks], ranks[0]["wrapped"]
            )

    def _check_replicas(
        self, run: Run, step: int, ranks: list[Mapping[str, Mapping[str, str]]], wrapped: list[str]
    ) -> None:
        """A model counts as replicated if DDP wraps it, or if the ranks began with it alike."""
        for name, blocks in ranks[0].items():
            found = {block: [each.get(name, {}).get(block) for each in ranks] for block in blocks}
            if name not in self._replicated:
                alike = name in wrapped or all(len(set(each)) == 1 for each in found.values())
                self._replicated[name] = list(blocks) if alike else []
            apart = [
                block for block in self._replicated[name] if len(set(found.get(block, ()))) > 1
            ]
            if apart and name not in self._drifted:
                self._drifted.add(name)
                usual = Counter(found[apart[0]]).most_common(1)[0][0]
                odd = [str(rank) for rank, own in enumerate(found[apart[0]]) if own != usual]
                message = (
                    f"the replicas of {name!r} have drifted apart: rank {', '.join(odd[:20])} "
                    f"differs in block {apart[0]}. Look for an update that only some ranks make"
                )
                run.emit(Alert(step=step, kind="replica_drift", message=message, level="error"))
