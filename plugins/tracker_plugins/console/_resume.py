"""Waits until a resumed run has repeated the steps that it had lost, and then gives the verdict."""

import tracker


class ResumeCheck:
    """Owns the step after which the log is next worth reading."""

    def __init__(self, run: tracker.Run) -> None:
        self._dir, self._resumed_at = run.dir, run.step
        self._due: float = run.step if run.resumed and run.step else float("inf")

    def message(self, step: int, *, ending: bool = False) -> str | None:
        """Call it when the log has every value up to ``step``. It returns a message only once."""
        if step <= (self._resumed_at if ending and self._due < float("inf") else self._due):
            return None
        self._due = float("inf")
        try:
            resumes = tracker.load(self._dir).resumes
        except tracker.TrackerError:
            return None  # the folder has been moved
        if not resumes or (latest := resumes[-1]).step != self._resumed_at:
            return None
        if step < latest.last_repeated_step and not ending:
            self._due = latest.last_repeated_step - 1
            return None
        # The run itself warns of a resume that has gone wrong.
        checked = latest.last_repeated_step > latest.step and not latest.is_unintended
        return latest.message if checked else None
