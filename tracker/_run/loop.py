"""``run.epochs`` and ``run.steps``: where the run is, and finding that place again on a resume.

A place is (epochs done, whether inside the next one, training passes done there). On a resume the
script runs from its top. Until the loops reach the saved place they skip training passes and record
nothing; on arrival the attached objects and the random state are restored once more.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any

from tracker._run import rng
from tracker._run.attached import Attached
from tracker._run.decisions import Decisions, Kind
from tracker._run.passes import Pass, summarise
from tracker._run.ranks import Ranks
from tracker._run.recorder import Recorder
from tracker._run.signals import Listener
from tracker._run.source import END, Source
from tracker.errors import UsageError
from tracker.events import EpochEnd, Horizon, Metrics, PassEnd
from tracker.plugin import Progress

if TYPE_CHECKING:
    from tracker._run.run import Run

_Place = tuple[int, bool, int]


@dataclass(frozen=True)
class PassPlan:
    phase: str
    accumulate: int
    limit: int | None
    until: int | None
    sync: bool


class Loop:
    def __init__(
        self,
        run: "Run",
        recorder: Recorder,
        decisions: Decisions,
        ranks: Ranks,
        attached: Attached,
        listener: Listener,
        doubt: Callable[[str], None],
        saved: dict[str, Any] | None,
    ) -> None:
        self.epoch: int = saved["epoch"] if saved else 0
        self.update_due = False
        self.last_pass = _last_pass(saved)
        #: ``load_best`` has replaced the weights, so evaluating them says nothing of the last step.
        self.holds_best = False
        self._run = run
        self._recorder = recorder
        self._decisions = decisions
        self._ranks = ranks
        self._attached = attached
        self._listener = listener
        self._doubt = doubt

        self._epochs_done = self._passes_done = 0
        self._epochs: int | None = None
        self._in_epoch = False
        self._epoch_began = self._epoch_left = self._total_seconds = 0.0
        self._epoch_rng: dict[str, Any] | None = None
        self._open: list[Pass] = []
        self._serial = 0
        self._unstepped = True
        self._horizon = Horizon()
        #: The latest training pass that is not nested, and whether a longer run could go on with it.
        self._training: tuple[Pass, Source] | None = None
        self._cut_short = False
        self._first_step = recorder.step
        #: Ranks have made different numbers of training steps, so their states may differ.
        self.uneven: bool = saved["uneven"] if saved else False
        #: There is something that the final checkpoint does not have yet.
        self._progressed = saved is None or saved["kind"] != "end"

        self._target, self._resumed = saved, saved is not None
        self._source_state = saved["source"] if saved else None
        self._generators = rng.Generators(saved["generators"] if saved else ())
        if saved:
            self._total_seconds = saved["total_seconds"]
            recorder.counts_calls, recorder.passes_count = saved["counting"]
            decisions.stopped = saved["stopped"]

    @property
    def running(self) -> bool:
        """Whether a boundary is on its way."""
        in_epoch = self._in_epoch and not self._epoch_left
        return in_epoch or any(each.training and not each.left for each in self._open)

    @property
    def left_open(self) -> bool:
        """Whether a ``break``, or an exit that we could not see, is the last that happened."""
        return self._in_epoch or any(each.training for each in self._open)

    @property
    def only_skipped(self) -> bool:
        """Whether training passes have gone by since a resume with no step in them."""
        return self._resumed and self._unstepped and self._passes_done > 0 and not self._open

    @property
    def batch(self) -> int:
        return self._training[1].done - 1 if self._training else -1

    @property
    def training_data(self) -> object:
        return self._training[1].data if self._training else None

    # Epochs

    def epochs(self, n: int, first: int, first_step: int | None) -> Iterator[int]:
        self._close_epoch()
        recorder = self._recorder
        if first > self._epochs_done + 1 and self._target is None:
            self._epochs_done, self._passes_done = first - 1, 0
            if first_step is not None:
                recorder.step = self._first_step = first_step - 1
        if target := self._target:
            if min(n, target["place"][0]) > self._epochs_done:
                self._epochs_done, self._passes_done = min(n, target["place"][0]), 0
            if self._place() >= target["place"] and target["kind"] != "step":
                self._arrive()
        self._enter()
        if self._epoch_rng is not None and 0 < n <= self._epochs_done:
            recorder.hints.no_epochs_left(n, self._epochs_done)
        while self._epochs_done < n and (self._target or not self._decisions.stopped):
            self._begin_epoch(n)
            epoch = self.epoch
            try:
                yield epoch
            except GeneratorExit:
                if self._in_epoch and self.epoch == epoch:
                    self._epoch_left = perf_counter()
                raise
            self._close_epoch()

    def _begin_epoch(self, n: int) -> None:
        self.epoch = self._epochs_done + 1
        self._epochs, self._in_epoch, self._passes_done = n, True, 0
        self._epoch_began, self._epoch_left = perf_counter(), 0.0
        if (target := self._target) and target["place"][:2] == self._place()[:2]:
            self._epoch_began -= target["epoch_seconds"]
            rng.restore(target["epoch_rng"])  # the top of the epoch may draw the order of the data
        elif target:
            self._arrive()
        self._epoch_rng = rng.capture()
        self._enter()

    def _close_epoch(self) -> None:
        self._close_passes(0)
        if not self._in_epoch:
            return
        if self._target:
            self._doubt("the epoch ended without reaching the pass that was saved")
            self._arrive()
        seconds = (self._epoch_left or perf_counter()) - self._epoch_began
        self._total_seconds += seconds
        self._recorder.emit(
            EpochEnd(epoch=self.epoch, seconds=seconds, total_seconds=self._total_seconds)
        )
        self._epochs_done, self._passes_done = self.epoch, 0
        self._epochs, self._cut_short, self._progressed = None, False, True
        try:
            self._decisions.decide(self, "epoch")
        finally:
            self._in_epoch = False  # only now, so that a signal waits for this checkpoint

    # Passes

    def steps(self, source: Source, plan: PassPlan) -> Iterator[Any]:
        training = plan.phase == "train"
        ended = [i for i, p in enumerate(self._open) if p.left or (training and p.training)]
        self._close_passes(ended[0] if ended else len(self._open))
        main = training and not self._open
        if training or self._in_epoch:
            self._enter()
        self._count_steps(training)
        self._generators.see(source.generators)
        if main and self._skip(plan):
            return
        if main and plan.sync and not self._target and self._decisions.due(None):
            self._cut_short = False
            self._decisions.decide(self, "step")
        current = self._open_pass(source, plan, main)
        try:
            yield from self._iterate(current, source, plan, decides=main and current.shared)
        finally:
            self._leave(current)
            source.release()
        # Other ranks may need this one in DDP's join before they can get here.
        if not (training and self._ranks.size > 1):
            self._close_passes(self._open.index(current))

    def _count_steps(self, training: bool) -> None:
        """Training passes take the step over. A loop of the user's own keeps it through validation."""
        recorder = self._recorder
        with recorder.lock:
            if training and not recorder.passes_count:
                recorder.step, recorder.passes_count = self._first_step, True
            if training or recorder.step == self._first_step:
                recorder.counts_calls = False

    def _skip(self, plan: PassPlan) -> bool:
        """Whether this training pass was done before the resume."""
        if not (target := self._target):
            return False
        spent = plan.until is not None and self._recorder.step >= plan.until
        if self._place() < target["place"] or (target["kind"] == "end" and spent):
            self._passes_done += 1
            self._enter()
            return True
        return False

    def _open_pass(self, source: Source, plan: PassPlan, main: bool) -> Pass:
        recorder = self._recorder
        shared = plan.sync or self._ranks.size == 1
        self._serial += shared
        progress = Progress(plan.phase, self._epochs)
        current = Pass(progress, plan.phase == "train", shared, self._serial, recorder.current)
        if main:
            self.holds_best = False
            self._resume_pass(current, source)
            self._training, self._cut_short, self._progressed = (current, source), True, True
        bounds = [
            plan.limit,
            None if source.length is None else -(-source.length // plan.accumulate),
        ]
        if plan.until is not None and current.training:
            bounds.append(max(0, plan.until - recorder.step) + progress.steps)
        progress.total = min((bound for bound in bounds if bound is not None), default=None)
        self._open.append(current)
        recorder.current = current
        if main:
            self._announce_horizon(progress, plan.until)
        return current

    def _announce_horizon(self, progress: Progress, until: int | None) -> None:
        ends = [] if until is None else [until]
        if progress.total is not None:
            passes = 1 if self._epochs is None else self._epochs - self.epoch + 1
            ends.append(self._recorder.step - progress.steps + progress.total * passes)
        horizon = Horizon(epochs=self._epochs, last_step=min(ends, default=None))
        if horizon != self._horizon:
            self._horizon = horizon
            self._recorder.emit(horizon)

    def _resume_pass(self, current: Pass, source: Source) -> None:
        target, saved = self._target, self._source_state
        self._source_state = None
        mid_pass = bool(target and target["pass"] and self._place() == target["place"])
        if target and not mid_pass:
            if target["pass"] and target["kind"] == "step":
                self._doubt("the loops are not the ones that were saved")
            self._arrive()
        if not mid_pass:
            source.mark_start()
        if saved and (mid_pass or not saved["done"]) and (doubt := source.seek(saved)):
            self._doubt(doubt)
        if target and mid_pass:
            current.load(target["pass"])
            self._arrive()

    def _iterate(
        self, current: Pass, source: Source, plan: PassPlan, decides: bool
    ) -> Iterator[Any]:
        recorder, decisions, progress = self._recorder, self._decisions, current.progress
        training, limit, until = current.training, plan.limit, plan.until
        while not (training and decisions.stopped) and (until is None or recorder.step < until):
            if limit is not None and progress.steps >= limit:
                break
            began = perf_counter()
            try:
                batch = source.next()
            except RuntimeError:
                # A signal killed workers that we could not shield, but the last step is whole.
                if decides and self._listener.received and self._ranks.size == 1:
                    decisions.decide(self, "step", current.serial)
                raise
            if batch is END:
                break
            current.step_began, progress.step_data_seconds = began, 0.0
            recorder.step += training
            wanted = plan.accumulate
            while batch is not END:
                wanted -= 1
                last = not wanted or not source.has_more()
                progress.step_data_seconds += perf_counter() - began
                progress.batch = batch
                if training:
                    self.update_due = last
                yield batch
                if current.closed:
                    raise UsageError(
                        f"this {plan.phase!r} pass was closed when an epoch, a training pass or "
                        "the pass around it moved on; nest passes as for-loops"
                    )
                if last:
                    break
                began, batch = perf_counter(), source.next()
            if self._open[-1] is not current:
                self._close_passes(self._open.index(current) + 1)
            current.end_step()
            if not recorder.repeats.muted:
                with recorder.lock:
                    recorder.callbacks.call("on_step", self._run, progress)
            if training and self._unstepped:
                self._unstepped = False
                decisions.expect_saves(self)
            if decides and decisions.due(recorder.step):
                decisions.decide(self, "step", current.serial)
        else:
            return
        if decides:
            self._cut_short = False

    def _leave(self, current: Pass) -> None:
        """Also what a generator's finalizer does, so it only takes note."""
        if current.left:
            return
        current.left = True
        current.end_step()
        current.progress.batch = None
        if self._recorder.current is current:
            self._recorder.current = current.outer
        if current.outer and current.outer.step_began is not None:
            current.outer.step_began += perf_counter() - current.began
        if current.training and current.shared:
            self._ranks.leave(current.serial)

    def _close_passes(self, keep: int) -> None:
        """Records the means of all but the ``keep`` outermost passes."""
        while len(self._open) > keep:
            self._leave(self._open[-1])
            self._close(self._open.pop())

    def _close(self, current: Pass) -> None:
        recorder, phase = self._recorder, current.progress.phase
        current.closed = True
        recorder.drain()
        with recorder.lock:
            report = current.state() | {"step": recorder.step}
        ranks = self._ranks if current.shared else Ranks()
        end = self.last_pass = ranks.meet(
            f"the end of a {phase!r} pass", report, lambda all: summarise(phase, self.epoch, all)
        )
        recorder.step = end.step
        self.uneven |= current.training and any(rank.steps != end.steps for rank in end.ranks)
        if self._training and self._training[0] is current:
            self._passes_done += 1
        if end.means:
            recorder.emit(Metrics(values={f"{phase}/{k}": mean for k, mean in end.means.items()}))
        if end.steps:
            recorder.emit(end)
        self._decisions.pass_closed |= current.shared and not recorder.repeats.muted

    # The place

    def _place(self) -> _Place:
        return (self._epochs_done, self._in_epoch, self._passes_done)

    def _enter(self) -> None:
        target = self._target
        behind = target is not None and (
            self._place() < target["place"] or target["kind"] == "step"
        )
        self._recorder.drain()
        self._recorder.repeats.enter_loops(muted=behind)

    def _arrive(self) -> None:
        assert self._target is not None
        target, self._target = self._target, None
        self._recorder.step, self.last_pass = target["step"], _last_pass(target)
        self._attached.settle()
        self._attached.gradients.restore(target["gradients"])
        self._generators.restore()
        rng.restore(target["rng"])
        self._enter()
        self._recorder.evaluated = self._decisions.pass_closed = False

    def complete(self) -> None:
        """Closes what is open and takes the last decision, unless nothing has happened since."""
        if self._recorder.closed:
            return
        self._close_epoch()
        self._recorder.drain()
        news = self._progressed or bool(self._recorder.evaluations and not self.holds_best)
        if self._ranks.meet("the end of the loops", news, any):
            self._decisions.decide(self, "end")
        self._progressed = False

    def state(self, kind: Kind) -> dict[str, Any]:
        if self._target:  # nothing was trained, so the place is still the one that was loaded
            return (
                self._target | {"kind": "end"} if self._target["kind"] == "epoch" else self._target
            )
        current, source = self._training or (None, None)
        place = (self._epochs_done, self._in_epoch and kind == "step", self._passes_done)
        mid_pass = current is not None and not current.closed
        pass_state = current.state() if current and mid_pass else None
        if current and kind == "end" and self._cut_short:
            # Ended by `until`, a stop or a break: a longer run goes on within this same pass.
            place, mid_pass = (place[0], False, place[2] - 1), True
            pass_state = current.state() | {"sums": None}
        in_epoch = place[1]
        return {
            "kind": kind,
            "place": place,
            "step": self._recorder.step,
            "epoch": self.epoch,
            "counting": (self._recorder.counts_calls, self._recorder.passes_count),
            "stopped": self._decisions.stopped and kind != "end",
            "uneven": self.uneven,
            "pass": pass_state,
            "last_pass": self.last_pass.model_dump() if self.last_pass else None,
            "source": source.state(mid_pass=mid_pass) if source else self._source_state,
            "gradients": {} if kind == "end" else self._attached.gradients.pending(),
            "rng": rng.capture(),
            "generators": self._generators.state(),
            "epoch_rng": self._epoch_rng if in_epoch else None,
            "epoch_seconds": perf_counter() - self._epoch_began if in_epoch else 0.0,
            "total_seconds": self._total_seconds,
        }


def _last_pass(saved: dict[str, Any] | None) -> PassEnd | None:
    return PassEnd.model_validate(saved["last_pass"]) if saved and saved["last_pass"] else None
