"""Tells a run's story: how each attempt began, how it ended, and what it cost."""

from dataclasses import dataclass, field
from typing import Any

from tracker._log.history import UNLIMITED, History
from tracker._record.goodput import Goodput, Spell, spells_of, total_of
from tracker._record.resumes import resumes_of
from tracker._record.summary import Summary
from tracker._report.commands import redo_command
from tracker._report.overview import shown_status
from tracker._report.plain import line, paragraph
from tracker.events import Hang, RankState, Start

#: Each check reads a part of the log, so only the latest resumes get one.
_MOST_CHECKS = 20
_MOST_HANGS = 5
_MOST_STACKS = 20


@dataclass
class Chapter:
    """An attempt, a fork or a rewind."""

    #: It counts the job's starts, and is None for a fork or rewind that started nothing.
    number: int | None
    began: float
    ended: float
    spent: Goodput
    host: str = ""
    ranks: int = 1
    #: ``start``, ``resume``, ``rewind`` or ``fork``, and the same in words.
    kind: str = "start"
    opening: str = "never opened the run"
    first_step: int | None = None
    last_step: int | None = None
    verdict: str = ""
    check: str = ""
    status: str = ""
    cause: str = ""
    traceback: str = ""
    command: dict[str, Any] | None = None
    hangs: list[dict[str, Any]] = field(default_factory=list)


class Story:
    """Holds the chapters in order, and those that opened the run by their file's number."""

    def __init__(self, summary: Summary, history: History) -> None:
        spells = spells_of(history)
        self.goodput = total_of(spells)
        self.chapters: list[Chapter] = []
        self.by_attempt: dict[int, Chapter] = {}
        starts = safe_step = 0
        for spell in spells:
            starts += not spell.only_branches
            number = None if spell.only_branches else starts
            self.chapters.append(chapter := Chapter(number, spell.began, spell.latest, spell.spent))
            if start := spell.start:
                self.by_attempt[start.attempt] = chapter
                is_first = len(self.by_attempt) == 1
                _open(chapter, start, is_first, UNLIMITED if spell.only_branches else safe_step)
                ends = [spell.end] if spell.end and spell.finished else []
                safe_step = max(each.step for each in (start, *spell.saves, *ends))
            if spell is spells[-1] and summary.status == "running":
                chapter.status = "running"
            elif number:
                _close(chapter, spell, history)
            chapter.hangs = [_hang(each) for each in spell.hangs[-_MOST_HANGS:]]
        if self.chapters and shown_status(summary) == "pruned":
            self.chapters[-1].status = "pruned"
        for resume in resumes_of(history)[-_MOST_CHECKS:]:
            if checked := self.by_attempt.get(resume.attempt):
                checked.verdict, checked.check = resume.verdict, paragraph(resume.message)


def _open(chapter: Chapter, start: Start, is_first: bool, safe_step: int) -> None:
    """A start is a rewind if it goes back past ``safe_step``, which a resume would have kept."""
    chapter.host, chapter.ranks, chapter.first_step = line(start.host), start.world_size, start.step
    chapter.command = redo_command(start)
    goes_back = start.from_position is not None or start.from_step is not None
    step = start.step if start.from_step is None else start.from_step
    if start.parent:
        said = "fork", f"forked from {line(start.parent.name)} at step {start.parent.step:,}"
    elif is_first:
        said = "start", "started"
    elif goes_back and step < safe_step:
        said = "rewind", f"rewound to step {step:,}"
    else:
        said = "resume", f"resumed at step {step:,}" if step else "started again"
    chapter.kind, chapter.opening = said


def _close(chapter: Chapter, spell: Spell, history: History) -> None:
    # A process that gets SIGKILL or loses its machine writes nothing, so its log just stops.
    attempt = history.attempts.get(spell.start.attempt) if spell.start else None
    if end := spell.end or (attempt and attempt.missing_end()):
        chapter.status, chapter.last_step = end.status, end.step
        chapter.cause = paragraph(end.reason) if spell.end else "the process died without warning"
        chapter.cause += f" ({end.lost:,} events lost)" if end.lost else ""
        chapter.traceback = paragraph(end.traceback, 6000)
    if failure := spell.failure:
        chapter.status, chapter.host = "failed", chapter.host or line(failure.host)
        chapter.cause = paragraph("; ".join(filter(None, [failure.message, failure.gave_up])))
        # The end is rank 0's, whose traceback says nothing of why another rank failed.
        own = "" if failure.rank else chapter.traceback
        chapter.traceback = paragraph(failure.traceback, 6000) or own


def _hang(hang: Hang) -> dict[str, Any]:
    """Ranks that are at the same place share one entry, and the suspects come first."""
    alike: dict[tuple[bool, str, str], list[RankState]] = {}
    for rank in sorted(hang.ranks, key=lambda rank: (rank.rank not in hang.suspects, rank.rank)):
        where = ", ".join(filter(None, [f"at step {rank.step:,}", rank.place, rank.condition]))
        alike.setdefault((rank.rank in hang.suspects, where, _stacks(rank)), []).append(rank)
    places = [
        {
            "suspect": suspect,
            "ranks": [rank.rank for rank in ranks],
            "hosts": line(", ".join(dict.fromkeys(rank.host for rank in ranks))),
            "where": line(where),
            "stacks": paragraph(stacks, 20_000),
        }
        for (suspect, where, stacks), ranks in alike.items()
    ]
    shown = {"places": places[:_MOST_STACKS], "more": len(places[_MOST_STACKS:])}
    return hang.model_dump(include={"step", "time", "seconds"}) | shown


def _stacks(rank: RankState) -> str:
    lines = [rank.problem, *rank.collectives]
    for stack in rank.stacks:
        lines += [stack.name, *(f"  {f.function} ({f.file}:{f.line})" for f in stack.frames)]
    return "\n".join(filter(None, lines))
