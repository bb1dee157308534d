"""Large logs and event files for the readers, written directly: logging them would take minutes."""

import random
from pathlib import Path

from tracker.events import Config, End, EpochEnd, Metrics, Start


def write_run(folder: Path, lines: int, width: int, *, names: int = 0, attempts: int = 1) -> None:
    """A log as ``run.log`` writes it, with ``width`` of ``names`` names on each line.

    An epoch ends every 1,000 lines, with a mean. Each later attempt takes back the last ten steps
    of the one before, and logs them again.
    """
    (folder / "log").mkdir(parents=True)
    rng, now, each = random.Random(0), 1.7e9, lines // attempts
    groups = [
        ",".join(f'"metric/{first + i}":%s' for i in range(width))
        for first in range(0, names or width, width)
    ]
    numbers = [repr(rng.random()) for _ in range(100_003)]
    for attempt in range(1, attempts + 1):
        resumed = max(0, (attempt - 1) * each - 10)
        opening = [
            Start(run_id="bench", attempt=attempt, time=now, from_step=resumed or None),
            Config(values={"lr": 1e-3}, time=now),
        ]
        with (folder / "log" / f"{attempt:04d}.jsonl").open("w") as file:
            file.write('{"type":"header","format":1}\n')
            file.writelines(event.model_dump_json() + "\n" for event in opening)
            for step in range(resumed + 1, attempt * each + 1):
                now += 0.0123457
                at = step * width % (len(numbers) - width)
                values = groups[step % len(groups)] % tuple(numbers[at : at + width])
                file.write(
                    f'{{"type":"metrics","step":{step},"time":{now!r},'
                    f'"values":{{{values}}},"n":1.0}}\n'
                )
                if step % 1000 == 0:
                    mean = Metrics(step=step, time=now, values={"train/loss": rng.random()})
                    end = EpochEnd(step=step, time=now, epoch=1, seconds=12, total_seconds=12)
                    file.writelines(event.model_dump_json() + "\n" for event in (mean, end))
            if attempt == attempts:
                file.write(End(status="finished", time=now).model_dump_json() + "\n")


def write_event_file(folder: Path, lines: int, width: int) -> None:
    """With as many values to an event as ours have to a line, which favours TensorBoard."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    with (folder / "events.out.tfevents.1.bench").open("wb") as file:
        writer = RecordWriter(file)
        for step in range(lines):
            event = Event(step=step, wall_time=1.7e9 + step)
            for index in range(width):
                event.summary.value.add(tag=f"metric/{index}", simple_value=random.random())
            writer.write(event.SerializeToString())
