"""``tracker verify``: would this script survive an interruption?"""

import tempfile
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

from tracker._log.history import History
from tracker._record.resumes import ROUNDING, Difference, resumes_of
from tracker._rehearsal import comparison, take
from tracker._rehearsal.comparison import Steps
from tracker._rehearsal.take import DidNotTrain, Take
from tracker._shared.rehearsal import Rehearsal
from tracker.events import PassEnd

#: With this, Python iterates over a set of strings in the same order at each start.
_FIXED_HASHES = {"PYTHONHASHSEED": "0"}
_BY_HASHES = (
    "The script is not seeded: it depends on the hashes of strings, as the order of a set does, and "
    "those differ between starts. Sort the set, or start the script with PYTHONHASHSEED=0."
)


def verify(command: Sequence[str], steps: int, say: Callable[[str], object]) -> bool:
    with tempfile.TemporaryDirectory(prefix="tracker-verify-") as folder:

        def start(name: str, stop_step: int = 0, *, fixed_hashes: bool = False) -> Take:
            rehearsal = Rehearsal(str(Path(folder, name).resolve()), steps, stop_step)
            variables = _FIXED_HASHES if fixed_hashes else {}
            return take.run(
                command, rehearsal, quiet=True, may_fail=bool(stop_step), variables=variables
            )

        def straight(name: str, *, fixed_hashes: bool = False) -> Steps:
            return comparison.read(start(name, fixed_hashes=fixed_hashes).folder, 0, steps)

        say(f"Training {steps} steps straight through, twice.")
        first = start("first")
        if not first.opening["can_save"]:
            say("No checkpoint would be saved. Call run.attach, and keep the checkpoint plugin on.")
            return False
        one = comparison.read(first.folder, 0, steps)
        stop_step = _middle_of_an_epoch(first.folder, one.last)
        is_updated = any(note.get("updated", 0) > stop_step for note in first.notes)
        if not is_updated and comparison.weights_stand_still(one, stop_step):
            raise DidNotTrain(
                f"no weights change in steps {stop_step + 1:,}-{one.last:,}, so a resume there would "
                "prove nothing; raise --steps to over twice the step at which learning begins"
            )
        other = straight("second")
        unrepeatable, needs_hashes = _why_unrepeatable(one, other), False
        if unrepeatable and not comparison.missing_seeds(one, other):
            needs_hashes = not comparison.in_evidence(
                straight("third", fixed_hashes=True), straight("fourth", fixed_hashes=True)
            )
        say(_BY_HASHES if needs_hashes else unrepeatable or "The two agree.")

        say(f"Stopping it after step {stop_step}, and resuming it.")
        stopped = start("stopped", stop_step, fixed_hashes=needs_hashes)
        try:
            resumed = start("stopped", fixed_hashes=needs_hashes)
        except DidNotTrain as error:
            raise DidNotTrain(f"on its second start, {error}", error.output) from None
        lost = _why_not_resumed(stopped, resumed, stop_step)
        timings = comparison.in_values(one, other).keys()
        lost = lost or _why_inexact(resumed.folder, None if unrepeatable else one, set(timings))
        verdict = "loses no state" if unrepeatable else "equals the uninterrupted ones"
        say(lost or f"The resumed run {verdict}.")
        return not (unrepeatable or lost)


def _at(difference: Difference) -> str:
    return f"at step {difference.step}, {difference.text}"


def _why_unrepeatable(one: Steps, other: Steps) -> str:
    # Adam's first update has the same size whatever the gradient is, so the next two count too.
    if not (found := list(islice(comparison.differences(one, other), 3))):
        return ""
    (is_after, difference), size = found[0], max(each.size for _, each in found)
    if seeds := comparison.missing_seeds(one, other):
        cure = f"Call {' and '.join(seeds)} before the model and the data are made"
    elif not is_after and "the weights" in difference.text and size > ROUNDING:
        cure = "Call torch.manual_seed(0) before the model is made, and seed your own generators"
    elif size > ROUNDING:
        cure = (
            "Seed every generator, your own too, such as numpy.random.default_rng(0). The order "
            "of a folder's files may also differ between starts"
        )
    else:
        return (
            f"The script is not deterministic: {_at(difference)}, by rounding only. Call "
            "torch.use_deterministic_algorithms(True)."
        )
    return f"The script is not seeded: two starts differ {_at(difference)}. {cure}."


def _middle_of_an_epoch(run_dir: Path, last: int) -> int:
    if last < 2:
        raise DidNotTrain("the script trains for fewer than two steps, so it cannot be stopped")
    events = History(run_dir).events(metrics=False)
    ends = {each.step for each in events if isinstance(each, PassEnd) and each.phase == "train"}
    return min(range(1, last), key=lambda step: (step in ends, abs(step - last / 2)))


def _why_not_resumed(stopped: Take, resumed: Take, stop_step: int) -> str:
    if resumed.folder != stopped.folder:
        return (
            "The script does not resume, because it names another folder at each start. Give "
            "tracker.start the same one, or none under `tracker run`."
        )
    if resumed.opening["first_step"] <= stop_step:
        return (
            f"The script does not resume: its second start began at step "
            f'{resumed.opening["first_step"]}. Leave out resume="restart".'
        )
    return ""


def _why_inexact(run_dir: Path, straight: Steps | None, timings: set[str]) -> str:
    """The resume's own check serves even a script that is not seeded."""
    resumed = comparison.read(run_dir, 0, straight.last if straight else 2**62)
    found = [each.difference for each in resumes_of(History(run_dir))]
    if straight:
        found = [comparison.in_evidence(straight, resumed)]
        values = comparison.in_values(straight, resumed)
        found += [difference for name, difference in values.items() if name not in timings]
    difference = min(filter(None, found), key=lambda each: each.step, default=None)
    if not difference or (not straight and difference.size <= ROUNDING):
        return ""
    why = "".join(f" {cause}." for cause in resumed.causes)
    return (
        f"The script loses state in a resume: {_at(difference)}.{why} Give what cannot be saved a "
        "state_dict and pass it to run.attach, or make it anew in each step. And check that "
        "transient= names nothing that the loop needs."
    )
