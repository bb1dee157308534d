"""Large logs and event files for the readers, written directly: logging them would take minutes."""

import random
import struct
from pathlib import Path

from tracker.events import Config, End, EpochEnd, Metrics, Start


def write_run(
    folder: Path,
    lines: int,
    width: int,
    *,
    names: int = 0,
    attempts: int = 1,
    config: dict[str, float] | None = None,
    seed: int = 0,
) -> None:
    """A log as ``run.log`` writes it, with ``width`` of ``names`` names on each line.

    An epoch ends every 1,000 lines, with a mean. Each later attempt takes back the last ten steps
    of the one before, and logs them again.
    """
    (folder / "log").mkdir(parents=True)
    rng, now, each = random.Random(seed), 1.7e9, lines // attempts
    groups = [
        ",".join(f'"metric/{first + i}":%s' for i in range(width))
        for first in range(0, names or width, width)
    ]
    numbers = [repr(rng.random()) for _ in range(min(100_003, (lines + 2) * width))]
    for attempt in range(1, attempts + 1):
        resumed = max(0, (attempt - 1) * each - 10)
        opening = [
            Start(run_id="bench", attempt=attempt, time=now, from_step=resumed or None),
            Config(values=config or {"lr": 1e-3}, time=now),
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


def copy_to_event_file(run: Path, folder: Path) -> None:
    """Writes a run's points as ``add_scalar`` would. TensorBoard's own checksum is far too slow."""
    from google_crc32c import value as crc32c
    from tensorboard.compat.proto.event_pb2 import Event

    import tracker

    def masked(data: bytes) -> bytes:
        crc = crc32c(data)
        return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")

    heads = [(size := struct.pack("<Q", length)) + masked(size) for length in range(100)]
    record, event = tracker.load(run), Event()
    scalar = event.summary.value.add()
    folder.mkdir(parents=True)
    with (folder / "events.out.tfevents.1.bench").open("wb") as file:
        for scalar.tag in record.names:
            columns = map(memoryview, record.metric(scalar.tag).to_numpy())
            for event.step, event.wall_time, scalar.simple_value in zip(*columns, strict=True):
                data = event.SerializeToString()
                file.write(heads[len(data)] + data + masked(data))
