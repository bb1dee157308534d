"""Reading back the runs that the Lightning and Transformers trainers make."""

import tracker


def curves(run_dir):
    """``{name: [(step, value), ...]}``. A point recorded twice appears twice."""
    record = tracker.load(run_dir)
    series = [record.metric(name) for name in record.names]
    return {one.name: list(zip(one.steps, one.values, strict=True)) for one in series}


def steps(run_dir, name):
    return tracker.load(run_dir).metric(name).steps


def of_type(run_dir, kind):
    return [event for event in tracker.load(run_dir).events() if event.type == kind]


def all_bytes(run_dir):
    return b"".join(path.read_bytes() for path in run_dir.rglob("*") if path.is_file())
