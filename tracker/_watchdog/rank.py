"""What a watchdog knows of its own rank."""

import time
from collections import defaultdict, deque
from contextlib import suppress
from itertools import groupby
from typing import Any

from tracker._watchdog import position
from tracker._watchdog.link import Message

#: This much of a rank's last output is kept.
_TAIL_CHARACTERS = 2**14
#: A longer gap between two looks means that the whole job was suspended.
_LONGEST_TICK = 5.0
#: A child that cannot be read is at work if it has used this many seconds of processor time more.
_BUSY_SECONDS = 0.5


class Rank:
    """Owns the rank's waits so far, the states that it has had in this one, and its last lines."""

    def __init__(self, settings: Message, shared: position.Position) -> None:
        self.number: int = settings["rank"]
        #: The seconds since it last moved.
        self.still = 0.0
        #: The longest wait that has ended, by place. The one before the first move is left out.
        self.longest: dict[int, float] = defaultdict(float)
        #: What the rank's flight recorder said when it was last asked.
        self.collectives: list[str] = []
        self.moves, self.place = 0, position.NO_LOOPS
        self._settings, self._cells = settings, shared.cells
        self._looked = time.monotonic()
        self._states: set[tuple[int, int]] = set()
        self._has_changed = False
        self._lines: deque[Message] = deque()
        self._characters = 0

    def look(self) -> None:
        now, cells = time.monotonic(), self._cells
        self.still, self._looked = self.still + min(now - self._looked, _LONGEST_TICK), now
        if cells[position.MOVES] != self.moves:
            if self.moves:
                self.longest[self.place] = max(self.longest[self.place], self.still)
            self.moves, self.still, self.collectives = cells[position.MOVES], 0.0, []
            self._states.clear()
        self.place = cells[position.PLACE]

    def add_state(self, owner: int, fingerprint: int) -> None:
        """A loop that only waits soon comes back to a state that it has had, and work does not."""
        self._has_changed |= (owner, fingerprint) not in self._states
        self._states.add((owner, fingerprint))

    def keep_output(self, event: Message) -> None:
        event["text"] = event["text"][-_TAIL_CHARACTERS:]
        self._lines.append(event)
        self._characters += len(event["text"])
        while self._characters > _TAIL_CHARACTERS:
            self._characters -= len(self._lines.popleft()["text"])

    def take_output(self) -> list[Message]:
        groups = [list(group) for _, group in groupby(self._lines, lambda each: each["stream"])]
        self._lines, self._characters = deque(), 0
        return [group[-1] | {"text": "".join(each["text"] for each in group)} for group in groups]

    def inspect(self) -> Message:
        """Returns a ``RankState``'s fields, and what is needed to judge whether the rank hangs."""
        import psutil

        from tracker._watchdog import stacks

        pid = self._settings["pid"]
        self.look()
        report: dict[str, Any] = {
            "rank": self.number,
            "host": self._settings["host"],
            "pid": pid,
            "step": self._cells[position.STEP],
            "place": position.WORDS[self.place],
            "condition": "",
            "stacks": [],
            "collectives": self.collectives,
            "still": self.still,
            "is_routine": self._is_routine(),
        }
        try:
            threads = stacks.threads_of(pid)
        except stacks.Unreadable as error:
            threads, report["problem"] = [], str(error)
        threads.sort(key=lambda each: each["thread_id"] != self._settings["thread"])
        for thread in threads[:1] + [each for each in threads[1:] if not stacks.is_ours(each)]:
            name = thread["thread_name"] or f"thread {thread['os_thread_id']}"
            report["stacks"].append(stacks.as_stack(name, thread))
        if threads:
            self.add_state(pid, stacks.fingerprint(threads[0]))
            report["condition"] = "holds the GIL" if threads[0]["owns_gil"] else ""
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            conditions = {"stopped": "is stopped", "tracing-stop": "is in a debugger"}
            report["condition"] = conditions.get(process.status(), report["condition"])
            for child in stacks.children_of(process):
                report["stacks"] += self._inspect_child(child)
        has_changed, self._has_changed = self._has_changed or not threads, False
        return report | {"has_changed": has_changed}

    def _inspect_child(self, child: Any) -> list[Message]:
        import psutil

        from tracker._watchdog import stacks

        with suppress(psutil.Error):
            try:
                threads = stacks.threads_of(child.pid)
            except stacks.Unreadable:
                self.add_state(child.pid, int(sum(child.cpu_times()[:4]) / _BUSY_SECONDS))
            else:
                for main in sorted(threads, key=lambda each: each["os_thread_id"] != child.pid)[:1]:
                    self.add_state(child.pid, stacks.fingerprint(main))
                    return [stacks.as_stack(f"process {child.pid}", main)]
        return []

    def _is_routine(self) -> bool:
        """Whether the rank is doing what it has done before, so that its usual pace is known."""
        if self.place == position.NO_LOOPS:
            return self.moves >= 3
        return self.place in (position.TRAINING, position.EVALUATING)
