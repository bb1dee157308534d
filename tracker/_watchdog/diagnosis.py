"""Which ranks are not where the others are, and whether ending the job could be a mistake."""

import os
from collections import Counter
from collections.abc import Callable, Sequence

from tracker._watchdog.link import Message
from tracker._watchdog.stacks import Frame, is_standard, is_users

SILENT, GONE, STOPPED = "does not answer", "has exited", "is stopped"
_DEBUGGED = "is in a debugger"
#: A rank whose innermost call is in one of these files may be waiting for the others.
_COLLECTIVES = (
    "/torch/distributed/",
    "/torch/autograd/",
    "/torch/nn/parallel/",
    "/_run/distributed/",
)
_DEBUGGERS = ("/bdb.py", "/pdb.py", "/pydevd.py", "/debugpy/server/api.py")
#: Compiling and saving take as long as they take, wherever in the loop they happen.
_COMPILERS = (
    *("/torch/_dynamo/convert_frame.py", "/torch/_inductor/compile_fx.py", "/triton/compiler/"),
    *("/torch/_inductor/async_compile.py", "/triton/runtime/autotuner.py", "/cpp_extension.py"),
)
_SAVERS = (
    *("/torch/serialization.py", "/safetensors/", "/torch/distributed/checkpoint/"),
    *("/tracker/_checkpoints/", "/tracker/_state/"),
)
_MOST_NAMED = 8


def _own_frames(rank: Message) -> list[Frame]:
    return list(rank["stacks"][0]["frames"]) if rank["stacks"] else []


def _is_in(files: Sequence[str], frames: Sequence[Frame]) -> bool:
    return any(part in frame["file"] for frame in frames for part in files)


def _all_frames(rank: Message) -> list[Frame]:
    return [frame for stack in rank["stacks"] for frame in stack["frames"]]


def is_debugged(rank: Message) -> bool:
    return rank["condition"] == _DEBUGGED or _is_in(_DEBUGGERS, _own_frames(rank))


def _is_waiting(rank: Message) -> bool:
    frames = [frame for frame in _own_frames(rank) if not is_standard(frame["file"])]
    return _is_in(_COLLECTIVES, frames[:1]) and not _is_in(["/distributed/checkpoint/"], frames)


def is_unresponsive(rank: Message) -> bool:
    return rank["condition"] in (SILENT, GONE, STOPPED)


def is_at_routine_work(ranks: Sequence[Message]) -> bool:
    """Whether the job is held up in a step like those before, where no wait should be long."""
    if any(_is_in(_COMPILERS, _all_frames(each)) for each in ranks):
        return False  # a backward pass is compiled on another thread
    working = [
        each["is_routine"] and not _is_in(_SAVERS, _own_frames(each))
        for each in ranks
        if not _is_waiting(each)
    ]
    return all(working) if working else any(each["is_routine"] for each in ranks)


def suspects(ranks: Sequence[Message]) -> list[Message]:
    """Returns the ranks that the first telling sign picks out, or none if all are alike."""
    places = Counter(map(_where, ranks))
    signs: list[Callable[[Message], bool]] = [
        is_unresponsive,
        lambda rank: not _is_waiting(rank),
        lambda rank: rank["step"] == min(each["step"] for each in ranks),
        lambda rank: places[_where(rank)] < max(places.values()),
        lambda rank: bool(rank["condition"]),
    ]
    for sign in signs:
        if 0 < len(found := list(filter(sign, ranks))) < len(ranks):
            return found
    return list(ranks) if len(places) > 1 or len(ranks) == 1 else []


def _call(frame: Frame) -> str:
    return f"{frame['function']} ({frame['file']}:{frame['line']})"


def _where(rank: Message) -> str:
    """Names the innermost call of the user's own code, and the library's call that it led to."""
    if not (frames := _own_frames(rank)):
        return ""
    own = next((frame for frame in frames if is_users(frame["file"])), frames[0])
    last = next((frame for frame in frames if not is_standard(frame["file"])), own)
    inside = f", inside {last['function']} ({os.path.basename(last['file'])})"
    return f"in {_call(own)}" + (inside if last is not own else "")


def _workers(rank: Message) -> str:
    """Says where the rank's child processes are, unless it is busy in the user's code itself."""
    if any(is_users(frame["file"]) for frame in _own_frames(rank)[:1]):
        return ""
    calls = {}
    for stack in rank["stacks"]:
        own = [frame for frame in stack["frames"] if is_users(frame["file"])]
        if own and stack["name"].startswith("process "):
            calls[_call(own[0])] = stack["name"]
    return "".join(f"; its {name} is in {call}" for call, name in [*calls.items()][:3])


def _describe(rank: Message) -> str:
    name = f"rank {rank['rank']}" + (f" on {rank['host']}" if rank["host"] else "")
    if rank["condition"] in (SILENT, GONE):
        return f"{name} {rank['condition']}"
    where = ", ".join(filter(None, [_where(rank), f"{rank['place']} at step {rank['step']}"]))
    condition = f", and {rank['condition']}" if rank["condition"] else ""
    return f"{name} is {where}{condition}{_workers(rank)}"


def summary(ranks: Sequence[Message], found: Sequence[Message]) -> str:
    if not found:
        return f"all {len(ranks)} ranks are {_where(ranks[0]) or ranks[0]['place']}"
    text = "; ".join(map(_describe, found[:_MOST_NAMED]))
    text += f"; and {len(found) - _MOST_NAMED} more" if found[_MOST_NAMED:] else ""
    others = Counter(_where(each) for each in ranks if each not in found)
    for where, count in others.most_common(1):
        text += f". {count} other{' is' if count == 1 else 's are'} {where}" if where else ""
    return text
