"""Lays out a run's failures and hangs for ``tracker show``."""

from collections.abc import Iterator, Sequence

from tracker._view.terminal import date_and_time, duration, fit, heading
from tracker.events import Failure, Hang, RankState


def failure_line(failure: Failure) -> str:
    outcome = f"not restarted: {failure.gave_up}" if failure.gave_up else "restarted"
    return f"{date_and_time(failure.time)}, step {failure.step:,}: {failure.message} ({outcome})"


def stack_lines(hangs: Sequence[Hang]) -> list[str]:
    """Gives each rank's place and stacks for every hang, with the latest last."""
    lines = []
    for hang in hangs:
        title = (
            f"hang at {date_and_time(hang.time)}, after {duration(hang.seconds)} with no progress"
        )
        lines += ["", heading(title)]
        for rank in hang.ranks:
            lines += ["", *(fit(line, None) for line in _rank(rank, rank.rank in hang.suspects))]
    return lines[1:] or ["No hang was recorded in this run, so it has no stacks."]


def _rank(rank: RankState, is_suspect: bool) -> Iterator[str]:
    facts = [f"step {rank.step:,}", rank.place, rank.condition]
    facts += ["not where the others are"] if is_suspect else []
    process = f" (process {rank.pid} on {rank.host})" if rank.host else ""
    yield f"rank {rank.rank}{process}: {', '.join(filter(None, facts))}"
    if rank.problem:
        yield f"  no stacks: {rank.problem}"
    for collective in rank.collectives:
        yield f"  collective: {collective}"
    for stack in rank.stacks:
        yield f"  {stack.name}, innermost call first"
        yield from (f"    {each.function} ({each.file}:{each.line})" for each in stack.frames)
